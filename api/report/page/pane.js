// One column of the Code tab. `n` counts its own lines, of which the list may show only some.

const TICKS = 400;
const SUFFIXES = { ir: "sw", ptx: "ptx", llvm: "ll" };

// Each run of consecutive numbers, as its first and its length.
function runsOf(numbers) {
  const runs = [];
  numbers.forEach((n, k) => (numbers[k - 1] === n - 1 ? runs.at(-1).length++ : runs.push({ first: n, length: 1 })));
  return runs;
}

class Pane {
  constructor(view, data) {
    Object.assign(this, data, { view, shown: null, related: [], matches: [], runs: [] });
    const own = (position) => this.shown?.[position] ?? position;
    this.list = new Lines(this.title, {
      text: (position) => this.lines[own(position)],
      content: (position) => this.content(own(position)),
      style: (position) => this.style(own(position)),
      gutter: (position) => this.numbers[own(position)],
      choose: (position) => view.choose(this, own(position)),
      all: () => (this.shown ? undefined : [this.extent(this.named)[0], this.extent(this.named)[1] - 1]),
      scrolled: () => this.name(own(this.list.isInView(this.list.cursor) ? this.list.cursor : this.list.top)),
    });
    this.section = span("section");
    this.count = span("count");
    this.ticks = html("canvas", { width: 1, height: TICKS });
    const button = (style, text, title, onclick) => html("button", { class: style, title, onclick }, text);
    this.steppers = [button("step", "‹", "Previous", () => this.step(-1)), button("step", "›", "Next", () => this.step(1))];
    this.copier = button("action", "Copy", "Copy all of this function", () => this.copy());
    const actions = this.numbers.length ? null : [this.copier, button("action", "Save", "Save all of this function", () => this.save())];
    const title = button("title", this.title, "Fold or unfold", () => view.fold(this));
    const head = html("div", { class: "head" }, html("div", {}, title, this.count, this.steppers, span("actions", actions)), this.section);
    this.element = html("div", { class: "card pane", "data-pane": this.title }, head, this.list.element, this.ticks);
  }

  content(n) {
    return highlighted(this.tokens[n] ?? tokenise(this.lines[n], this.language), this.view.pattern);
  }

  style(n) {
    const isCurrent = this.view.matches.current === this.start + n;
    return `${RELATIONS[this.view.relations[this.start + n]]} ${isCurrent ? "current" : ""}`;
  }

  sectionAt(n) {
    return this.sections.findLast(([start]) => start <= n)?.[1] ?? "";
  }

  // The name of the file or the function that starts at this line, if one does.
  headingAt(n) {
    return this.sections.find(([start]) => start === n)?.[1];
  }

  // The header names the line that was last gone to, or once that is out of view the one at the top.
  name(n) {
    this.named = this.sectionAt(n);
    const text = [this.scopes[n], baseName(this.named)].filter(Boolean).join(" · ");
    Object.assign(this.section, { textContent: text, title: this.named });
  }

  // Where a file or a function starts and ends.
  extent(label) {
    const k = this.sections.findIndex(([, name]) => name === label);
    return k < 0 ? [0, 0] : [this.sections[k][0], this.sections[k + 1]?.[0] ?? this.lines.length];
  }

  // A click on the first line of a function takes the whole of it.
  linesTakenBy(n) {
    const heading = this.headingAt(n);
    return range(...(heading ? this.extent(heading) : (this.spans[n] ?? [n, n + 1]))).map((line) => this.start + line);
  }

  text() {
    const preamble = this.language === "ir" ? this.view.page.data.preamble : "";
    return `${preamble}${this.lines.slice(...this.extent(this.named)).join("\n").trimEnd()}\n`;
  }

  async copy() {
    await navigator.clipboard.writeText(this.text());
    this.copier.textContent = "Copied";
    setTimeout(() => (this.copier.textContent = "Copy"), 1500);
  }

  save() {
    const href = URL.createObjectURL(new Blob([this.text()], { type: "text/plain" }));
    const level = this.language === "ir" ? `.${this.title.toLowerCase()}` : "";
    html("a", { href, download: `${this.named}${level}.${SUFFIXES[this.language]}` }).click();
    URL.revokeObjectURL(href);
  }

  // The count, the ticks and the arrows follow the selection, or without one the search.
  update() {
    const { pattern, relations, isNarrowed, selection } = this.view;
    const every = range(0, this.lines.length);
    this.related = selection.length ? every.filter((n) => relations[this.start + n]) : [];
    this.matches = pattern ? (isNarrowed && selection.length ? this.related : every).filter((n) => pattern.test(this.lines[n])) : [];
    const found = selection.length ? this.related : pattern ? this.matches : null;
    this.shown = isNarrowed ? found : null;
    this.runs = runsOf(found ?? []);
    this.count.textContent = found ? asInteger(found.length) : "";
    for (const button of this.steppers) button.hidden = this.runs.length < 2;
    this.list.reset((this.shown ?? this.lines).length);
    this.drawTicks(this.shown ? [] : (found ?? []));
  }

  drawTicks(lines) {
    const room = Math.max(this.lines.length, this.list.height);
    const ticks = this.ticks.getContext("2d");
    ticks.clearRect(0, 0, 1, TICKS);
    ticks.fillStyle = "#9370d8";
    for (const y of new Set(lines.map((n) => Math.floor((TICKS * n) / room)))) ticks.fillRect(0, y, 1, 2);
  }

  reveal(n, toMark) {
    if (n == null) return;
    const position = this.shown ? Math.max(this.shown.findIndex((line) => line >= n), 0) : n;
    if (this.headingAt(n) && !toMark) this.list.element.scrollTop = position * LINE_HEIGHT;
    this.list.reveal(position, toMark);
  }

  // Goes to the first long run of related lines, inside the function `label` if that has any. Callers come last.
  revealRelated(label) {
    const [start, end] = this.extent(label);
    const own = this.related.filter((n) => this.view.relations[this.start + n] !== CALLER);
    const inside = own.filter((n) => n >= start && n < end);
    const runs = runsOf(inside.length ? inside : own);
    const longest = most(runs, (run) => run.length);
    this.reveal(runs.find((run) => 3 * run.length >= longest)?.first ?? this.related[0]);
  }

  step(by) {
    const at = this.shown?.[this.list.cursor] ?? this.list.cursor;
    const firsts = this.runs.map((run) => run.first);
    const next = by > 0 ? (firsts.find((n) => n > at) ?? firsts[0]) : (firsts.findLast((n) => n < at) ?? firsts.at(-1));
    if (this.view.selection.length) this.reveal(next);
    else this.view.goToMatch(this.start + next);
  }
}
