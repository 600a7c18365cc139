// The tabs, each built when it is first opened, and the search that serves whichever is open.

class Page {
  constructor(data) {
    this.data = data;
    this.input = document.getElementById("search");
    const code = () => (data.notice ? { element: notice(data.notice), search() {} } : new CodeView(data));
    this.tabs = [
      { name: "Code", build: code },
      { name: "Kernels", count: data.kernels.length, build: () => kernelTable(this) },
      data.graphs.length && { name: "Graph", build: () => new GraphView(this) },
      data.steps.length && { name: "Passes", build: () => new PassesView(data) },
      { name: "Fusion", count: data.fusions.length, build: () => fusionTable(this) },
      { name: "Memory", build: () => memoryView(this) },
      { name: "Events", count: data.events.length, build: () => eventTable(this) },
    ].filter(Boolean);
    for (const tab of this.tabs) {
      const count = tab.count ? html("small", {}, tab.count.toLocaleString("en")) : null;
      tab.button = html("button", { role: "tab", onclick: () => this.open(tab) }, tab.name, count);
      tab.section = html("section", { id: `tab-${tab.name.toLowerCase()}`, role: "tabpanel" });
      document.querySelector("nav").append(tab.button);
      document.querySelector("main").append(tab.section);
    }
    this.input.oninput = () => this.search();
    document.onkeydown = (event) => this.press(event);
    document.getElementById("theme").onclick = () => this.switchTheme();
    decorate(document.getElementById("facts"), {}, this.facts());
    this.open(this.tabs[0]);
  }

  facts() {
    const { targets, graphs, kernels, steps, scratch } = this.data;
    const total = (part) => sum(kernels, (kernel) => kernel.launches * kernel[part]);
    const counted = (count, one, several) => [count.toLocaleString("en"), count === 1 ? one : several];
    const facts = [
      [targets.join(", "), ""],
      counted(graphs.length, "graph", "graphs"),
      counted(kernels.length, "kernel", "kernels"),
      counted(sum(kernels, (kernel) => kernel.launches), "launch", "launches"),
      [asCount(total("flops")), "FLOPs"],
      [asBytes(total("bytes")), "moved"],
      [asBytes(scratch), "of scratch"],
      total("seconds") ? [asTime(total("seconds")), "in kernels"] : [],
      [asTime(sum(steps, (step) => step.seconds)), "in the compiler's steps"],
    ];
    return facts.filter(([value]) => value && graphs.length).map(([value, unit]) => span("", html("b", {}, value), ` ${unit}`));
  }

  open(tab) {
    for (const each of this.tabs) {
      each.section.hidden = each !== tab;
      each.button.ariaSelected = each === tab;
    }
    this.tab = tab;
    if (!tab.view) decorate(tab.section, {}, [(tab.view = tab.build()).element]);
    if (tab.query !== this.input.value) this.search();
  }

  openCode() {
    this.input.value = "";
    this.open(this.tabs[0]);
    return this.tab.view;
  }

  sourceLink(location) {
    if (!Object.hasOwn(this.data.locations, location)) return html("span", { class: "mono", title: location }, baseName(location));
    return link(baseName(location), () => this.openCode().selectLine(this.data.locations[location]), location);
  }

  search() {
    this.tab.query = this.input.value;
    this.tab.view.search(patternOf(this.input.value));
  }

  press(event) {
    if (event.key === "/" && event.target !== this.input) {
      event.preventDefault();
      this.input.select();
    } else if (event.key === "Enter" && event.target === this.input) {
      this.tab.view.next?.(event.shiftKey ? -1 : 1);
    } else if (event.key === "Escape" && !this.input.value) {
      this.tab.view.select?.([]);
    }
  }

  switchTheme() {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  }
}

new Page(await unpack("data"));
document.body.dataset.ready = "true";
