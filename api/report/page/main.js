// The tabs, each built when it is first opened. A tab's view has an `element` and `show(state)`, which returns what
// the search box says. It may have `matches` for Enter to step through, and `clear()` for Escape.

async function unpack(id) {
  const packed = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(packed.length);
  for (let n = 0; n < packed.length; n++) bytes[n] = packed.charCodeAt(n);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

class Page {
  constructor(data) {
    this.data = data;
    this.kernels = new Map(data.kernels.map((kernel) => [kernel.name, kernel]));
    this.input = document.getElementById("search");
    this.found = document.getElementById("found");
    const code = () => (data.notice ? { element: notice(data.notice), show() {} } : new CodeView(this));
    this.tabs = [
      data.kernels.some((kernel) => kernel.seconds) && { name: "Speed", build: () => speedTable(this) },
      { name: "Code", build: code },
      { name: "Kernels", count: data.kernels.length, build: () => kernelTable(this) },
      data.kernels.length && { name: "Choices", build: () => new ChoicesView(this) },
      data.graphs.length && { name: "Graph", build: () => new GraphView(this) },
      data.steps.length && { name: "Passes", build: () => PassesView.build(this) },
      { name: "Fusion", build: () => new FusionView(this) },
      { name: "Memory", build: () => new MemoryView(this) },
      { name: "Events", count: data.events.length, build: () => eventTable(this) },
    ].filter(Boolean);
    this.tabs.forEach((tab, n) => this.addTab(tab, n));
    this.input.oninput = () => this.change({ q: this.input.value, match: null });
    this.input.onkeydown = keys({ Enter: (event) => this.change({ match: this.tab.view.matches?.after(event.shiftKey ? -1 : 1) }) });
    document.onkeydown = (event) => this.press(event);
    document.getElementById("theme").onclick = () => this.switchTheme();
    onpopstate = () => this.show(addressedState());
    fill(document.getElementById("facts"), this.facts());
  }

  addTab(tab, n) {
    const id = tab.name.toLowerCase();
    const open = (next) => {
      next.button.focus();
      this.go(next.state);
    };
    const beside = (by) => () => open(this.tabs.at((n + by) % this.tabs.length));
    const onkeydown = keys({ ArrowLeft: beside(-1), ArrowRight: beside(1) });
    const count = tab.count ? html("small", {}, asInteger(tab.count)) : null;
    tab.state = { tab: id };
    tab.button = html("button", { role: "tab", "aria-controls": `tab-${id}`, onclick: () => open(tab), onkeydown }, tab.name, count);
    tab.section = html("section", { id: `tab-${id}`, role: "tabpanel" });
    document.querySelector("nav").append(tab.button);
    document.querySelector("main").append(tab.section);
  }

  facts() {
    const { targets, graphs, kernels, steps, scratch } = this.data;
    const total = (part) => sum(kernels, (kernel) => kernel.launches * kernel[part]);
    const count = (number, ...nouns) => counted(number, ...nouns).split(" ");
    const facts = [
      [targets.join(", "), ""],
      count(graphs.length, "graph"),
      count(kernels.length, "kernel"),
      count(sum(kernels, (kernel) => kernel.launches), "launch", "launches"),
      [asCount(total("flops")), "FLOPs"],
      [asBytes(total("bytes")), "moved"],
      [asBytes(scratch), "of scratch"],
      total("seconds") ? [asTime(total("seconds")), "in kernels"] : [],
      total("seconds") ? [asTime(total("roofline_seconds")), "at their rooflines"] : [],
      [asTime(sum(steps, (step) => step.seconds)), "in the compiler's steps"],
    ];
    return facts.filter(([value]) => value && graphs.length).map(([value, unit]) => span("", html("b", {}, value), ` ${unit}`));
  }

  get state() {
    return this.tab.state;
  }

  tabOf(state) {
    return this.tabs.find((tab) => tab.state.tab === state.tab) ?? this.tabs[0];
  }

  async show(state) {
    const tab = (this.tab = this.tabOf(state));
    tab.state = { ...state, tab: tab.state.tab };
    for (const each of this.tabs) {
      each.section.hidden = each !== tab;
      Object.assign(each.button, { ariaSelected: each === tab, tabIndex: each === tab ? 0 : -1 });
    }
    if (this.input.value !== (state.q ?? "")) this.input.value = state.q ?? "";
    if (!tab.view) {
      tab.view = await (tab.building ??= tab.build());
      fill(tab.section, tab.view.element);
    }
    if (tab !== this.tab) return;
    const summary = tab.view.show(tab.state);
    this.found.textContent = patternOf(tab.state.q) ? summary : "";
    document.title = [tab.state.kernel, tab.name, "Stepwell report"].filter(Boolean).join(" · ");
    // A link that led here is now hidden, and the keyboard would be left without a place.
    if (document.activeElement.closest("section[hidden]")) tab.button.focus();
  }

  // Changes the open tab's state. With `isStep`, Back undoes it.
  change(changes, isStep = false) {
    record({ ...this.state, ...changes }, isStep);
    this.show(addressedState());
  }

  go(state) {
    const tab = this.tabOf(state);
    const kept = (tab.view?.kept ?? []).map((name) => [name, tab.state[name]]);
    record({ ...state, ...Object.fromEntries(kept) }, true);
    this.show(addressedState());
  }

  // To a state, or to the one that a function gives at the time.
  link(text, target, title) {
    const state = () => (target.call ? target() : target);
    return html("a", { class: "mono", href: addressOf(state()), title, onclick: onPlainClick(() => this.go(state())) }, text);
  }

  sourceLink(location) {
    if (!Object.hasOwn(this.data.locations, location)) return html("span", { class: "mono", title: location }, baseName(location));
    return this.link(baseName(location), { tab: "code", source: location }, location);
  }

  press(event) {
    if (event.key === "/" && event.target !== this.input) {
      event.preventDefault();
      this.input.select();
    } else if (event.key === "Escape" && !(event.target === this.input && this.input.value)) {
      this.tab.view?.clear?.();
    }
  }

  switchTheme() {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  }
}

await new Page(await unpack("data")).show(addressedState());
document.body.dataset.ready = "true";
