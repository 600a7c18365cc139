// The Passes tab: each step's time, and the diff of the state's `step`. A search goes through the changes of all steps.

class PassesView {
  static async build(page) {
    return new PassesView(page, await unpack("diffs"));
  }

  constructor(page, diffs) {
    Object.assign(this, { page, lines: [], pattern: null, matches: new Matches() });
    this.steps = page.data.steps.map((step, n) => ({ ...step, n, lines: diffs[n].split("\n").slice(0, -1) }));
    const showName = (name, { n, lines }) =>
      span(lines.length ? "" : "idle", page.link(name, () => ({ ...page.state, step: n + 1, match: null })));
    const showChanges = (count, step) => (count ? [span("good", `+${step.added}`), " ", span("bad", `−${step.removed}`)] : "");
    this.table = new Table(page, this.steps, [
      graphColumn(page),
      { title: "Pass", value: (step) => `${step.level}/${step.name}`, show: showName },
      number("Lines", (step) => step.added + step.removed, showChanges),
      number("Time", (step) => step.seconds, asTime, BARS),
    ], { style: "steps" });
    this.list = new Lines("Diff", { text: (n) => this.lines[n], content: (n) => this.content(this.lines[n]), style: (n) => this.style(n) });
    this.title = span("title");
    this.section = span("section");
    const diff = html("div", { class: "card diff" }, html("div", { class: "head" }, html("div", {}, this.title, this.section)), this.list.element);
    this.element = sideBySide([this.table.element, diff]);
  }

  content(text) {
    return highlighted(text.startsWith("@@") ? [["comment", text]] : [["comment", text[0]], ...tokenise(text.slice(1), "ir")], this.pattern);
  }

  style(n) {
    const [step, line] = this.matches.current ?? [];
    const isCurrent = step === this.table.current && line === n;
    return `${{ "+": "added", "-": "removed", "@": "hunk" }[this.lines[n][0]] ?? ""} ${isCurrent ? "current" : ""}`;
  }

  show(state) {
    const pattern = (this.pattern = patternOf(state.q));
    const isFound = (text) => "+-".includes(text[0]) && pattern.test(text);
    if (state.q !== this.query) {
      this.matches = new Matches(pattern ? this.steps.flatMap((step) => step.lines.flatMap((text, n) => (isFound(text) ? [[step, n]] : []))) : []);
    }
    const changing = new Set(this.matches.items.map(([step]) => step));
    const rows = this.table.show(state, (step, matches) => matches || changing.has(step));
    // A step that was chosen holds until the search hides it, or Enter goes to another match.
    const chosen = state.match || this.table.rows[state.step - 1]?.element.hidden ? null : this.steps[state.step - 1];
    const first = this.matches.items.findIndex(([step]) => step === chosen);
    this.matches.show(first < 0 ? state : { match: first + 1 });
    const usual = this.steps.find((step) => (pattern ? pattern.test(step.name) : step.removed && step.name !== "lower"));
    this.open(chosen ?? this.matches.current?.[0] ?? usual ?? this.steps[0]);
    this.query = state.q;
    return this.matches.current?.[0] === this.table.current ? this.matches.summary : rows;
  }

  open(step) {
    if (step !== this.table.current) this.list.element.scrollTop = 0;
    this.table.point(step);
    this.lines = step.lines;
    this.title.textContent = `${step.level}/${step.name}`;
    this.section.textContent = step.lines.length ? step.graph : "changes nothing in the IR";
    this.list.reset(step.lines.length);
    if (this.matches.current?.[0] === step) this.list.reveal(this.matches.current[1], true);
  }
}
