// The Code tab: the levels side by side. Its state selects a `kernel`, a `source` line or a `line` of a pane.

const NO_SELECTION = { kernel: null, source: null, line: null, value: null, match: null };
const HINT = "Click a line to see where it comes from and what it becomes. Click a pane's title to fold it.";

class CodeView {
  // These hold when a link leads here.
  kept = ["widths", "folded", "only"];

  constructor(page) {
    Object.assign(this, { page, selection: [], pattern: null, matches: new Matches(), state: {} });
    this.lineage = new Lineage(page.data.panes);
    this.relations = this.lineage.relationsTo([]);
    this.panes = page.data.panes.map((pane) => new Pane(this, pane));
    this.status = html("output");
    this.links = span("links");
    const onchange = () => page.change({ only: this.narrow.checked ? 1 : null, match: null });
    this.narrow = html("input", { type: "checkbox", id: "narrow", onchange });
    this.element = [
      sideBySide(this.panes.map((pane) => pane.element), (widths) => page.change({ widths: widths.join() })),
      html("div", { class: "card status" }, this.status, this.links,
        key("warm", "comes from"), key("violet", "selected"), key("accent", "becomes"),
        html("label", {}, this.narrow, " only these lines")),
    ];
  }

  paneOf(line) {
    return this.panes.findLast((pane) => pane.start <= line);
  }

  choose(pane, n) {
    const source = pane.numbers[n] ? `${pane.sectionAt(n)}:${pane.numbers[n]}` : null;
    const chosen = source ? { source } : { line: `${pane.title}:${n + 1}` };
    const isRepeated = Object.entries(chosen).every(([name, value]) => this.state[name] === value);
    // Enter goes on from a match that was clicked. Among only the related lines, the matches are counted anew.
    const match = (!this.isNarrowed && this.matches.items.indexOf(pane.start + n) + 1) || null;
    this.clicked = pane;
    this.page.change({ ...NO_SELECTION, ...(isRepeated ? {} : chosen), match }, true);
    this.clicked = null;
  }

  clear() {
    this.page.change(NO_SELECTION, true);
  }

  fold({ title }) {
    const folded = this.state.folded?.split(",") ?? [];
    const next = folded.includes(title) ? folded.filter((each) => each !== title) : [...folded, title];
    this.page.change({ folded: next.join(), match: null });
  }

  goToMatch(line) {
    this.page.change({ match: this.matches.items.indexOf(line) + 1 });
  }

  // The pane and its line that the state selects. A `value` is one of a host program, as in "forward %12".
  place({ kernel, source, line, value }) {
    const loop = this.panes.find((pane) => pane.title === "Loop");
    if (Object.hasOwn(this.page.data.locations, source)) return [this.panes[0], this.page.data.locations[source]];
    if (kernel) {
      const pane = this.panes.find((each) => each.title !== "Graph" && each.extent(kernel)[1]);
      return [pane, pane?.extent(kernel)[0]];
    }
    if (value && loop) {
      const [program, name] = value.split(" ");
      return [loop, range(...loop.extent(program)).find((n) => loop.lines[n].split(" = ")[0].trim().split(", ").includes(name))];
    }
    const [title, number] = line?.split(":") ?? [];
    return [this.panes.find((pane) => pane.title === title), number - 1];
  }

  show(state) {
    const differs = (...names) => !this.state.tab || names.some((name) => state[name] !== this.state[name]);
    const [moves, searches] = [differs("kernel", "source", "line", "value"), differs("q")];
    const [changes, steps] = [moves || searches || differs("only", "folded"), differs("match")];
    const [pane, n] = this.place(state);
    const isThere = pane?.lines[n] != null;
    Object.assign(this, { state, pattern: patternOf(state.q), isNarrowed: Boolean(state.only) });
    this.arrange(state);
    if (moves) this.select(isThere ? pane : null, n);
    if (changes) {
      for (const each of this.panes) each.update();
      const open = this.panes.filter((each) => !each.element.classList.contains("folded"));
      this.matches = new Matches(open.flatMap((each) => each.matches.map((line) => each.start + line)));
    }
    this.matches.show(state);
    if (changes && isThere && (moves || !searches)) this.revealSelection(pane, n);
    else if (changes) for (const each of this.panes) each.reveal(each.matches[0], true);
    const seeks = state.match ? steps || changes : searches && !moves;
    if (this.matches.items.length && seeks && !this.clicked) this.revealMatch();
    for (const each of this.panes) each.list.draw();
    return this.matches.summary;
  }

  arrange({ widths = "", folded = "", only }) {
    this.narrow.checked = Boolean(only);
    this.panes.forEach(({ element, title }, k) => {
      element.classList.toggle("folded", folded.split(",").includes(title));
      element.style.flexGrow = Number(widths.split(",")[k]) || "";
    });
  }

  select(pane, n) {
    const { kernel, source, line, value } = this.state;
    const missing = kernel ?? source ?? line ?? value;
    this.selection = pane?.linesTakenBy(n) ?? [];
    const lower = this.panes.filter((each) => each.start > pane?.start && each.extent(pane.headingAt(n))[1]);
    const lowered = lower.flatMap((each) => each.linesTakenBy(each.extent(pane.headingAt(n))[0]));
    this.relations = this.lineage.relationsTo(this.selection, lowered);
    this.status.className = pane ? "mono" : "faint";
    this.status.textContent = pane ? (kernel ?? pane.lines[n].trim()) : missing ? `This page has no ${missing}.` : HINT;
    const name = pane && (pane.lines[n].match(/host\.launch @(\w+)/)?.[1] ?? pane.sectionAt(n));
    fill(this.links, this.page.kernels.has(name) ? choicesLink(this.page, name) : null);
  }

  // Each pane goes to the start of a selected kernel, or else to its related lines. A clicked one stays still.
  revealSelection(selected, n) {
    const label = selected.headingAt(n);
    const source = this.page.data.locations[this.page.kernels.get(label)?.sources[0]];
    this.panes.forEach((pane, k) => {
      if (pane === selected) {
        if (pane !== this.clicked || pane.shown) pane.reveal(n);
      } else if (pane.extent(label)[1]) pane.reveal(pane.extent(label)[0]);
      else if (pane.numbers.length && source != null) pane.reveal(source);
      else pane.revealRelated(this.panes[k - 1]?.named);
    });
  }

  revealMatch() {
    const pane = this.paneOf(this.matches.current);
    pane.reveal(this.matches.current - pane.start, true);
  }
}
