// Colouring a line of code, and marking what a search finds in it.

const LONGEST_LINE = 1000;

// The first group that matches gives a token its style.
const NUMBER = String.raw`(?<number>\b(?:0[fdx][0-9A-Fa-f]+|\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)\b)`;
const GRAMMARS = {
  ir: String.raw`(?<comment>#.*)|(?<string>"(?:[^"\\]|\\.)*")|(?<plain>%\w+)|(?<label>@\w+)
    |(?<op>(?<=^\s*(?:%[%\w, ]+= )?)[a-z][\w.]*)|(?<type>\b(?:(?:b?f|[iu])(?:16|32|64)|f8\w+|[iu]8|bool|shared|opaque)\b)
    |(?<word>\b(?:parallel|reduce|scan|with|if|else|to|as|in|at|from|carry|grid|sizes)\b)|${NUMBER}`,
  ptx: String.raw`(?<comment>//.*)|(?<plain>%[\w.]+)|(?<label>\$L\w+)|(?<word>@!?%\w+|(?<=^\s*)\.\w+)
    |(?<op>(?<=^\s*(?:\{\s*)?(?:@!?%\w+\s+)?)[a-z]\w*)|(?<type>\.[\w:]+)|${NUMBER}`,
  llvm: String.raw`(?<comment>;.*)|(?<plain>%"[^"]*"|%[\w.]+)|(?<label>@"[^"]*")
    |(?<op>(?<=^\s*(?:%\S+ = )?)[a-z]\w*)|(?<type>\b(?:i\d+|float|double|half|ptr|void|label)\b)|${NUMBER}`,
};
for (const name in GRAMMARS) GRAMMARS[name] = new RegExp(GRAMMARS[name].replace(/\n\s*/g, ""), "g");

// The end of a very long line stays plain.
function tokenise(text, language) {
  const tokens = [];
  let end = 0;
  for (const match of text.slice(0, LONGEST_LINE).matchAll(GRAMMARS[language])) {
    const style = Object.keys(match.groups).find((name) => match.groups[name]);
    tokens.push(["", text.slice(end, match.index)], [style, match[0]]);
    end = match.index + match[0].length;
  }
  return [...tokens, ["", text.slice(end)]];
}

const patternOf = (query) => (query?.trim() ? new RegExp(query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i") : null);

// A match may run across tokens, so it is marked character by character.
function highlighted(tokens, pattern) {
  const marked = [];
  const text = tokens.map(([, part]) => part).join("");
  for (const match of pattern ? text.matchAll(new RegExp(pattern, "gi")) : []) {
    for (let n = 0; n < match[0].length; n++) marked[match.index + n] = true;
  }
  let offset = 0;
  return tokens.map(([style, part]) => {
    const pieces = [];
    for (let start = 0, end = 1; start < part.length; end++) {
      if (end < part.length && marked[offset + end] === marked[offset + start]) continue;
      pieces.push(marked[offset + start] ? html("mark", {}, part.slice(start, end)) : part.slice(start, end));
      start = end;
    }
    offset += part.length;
    return style ? span(style, pieces) : pieces;
  });
}
