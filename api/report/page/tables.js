// Tables that sort and filter. A column has a `title` and a `value`, and may say how to `show` the value.

class TableView {
  constructor(rows, columns, empty) {
    this.columns = columns.filter((column) => rows.some((row) => column.value(row) != null));
    for (const column of this.columns) column.largest = column.bars ? most(rows, column.value) : 0;
    this.rows = rows.map((row) => ({ row, element: html("tr", {}, this.columns.map((c) => this.cell(row, c))) }));
    this.heads = this.columns.map((column) =>
      html("th", { class: column.numeric && "numeric" },
        html("button", { title: column.help, onclick: () => this.sort(column) }, column.title)));
    this.body = html("tbody", {}, this.rows.map(({ element }) => element));
    const table = html("table", {}, html("thead", {}, html("tr", {}, this.heads)), this.body);
    this.element = html("div", { class: "card fill" }, rows.length ? table : notice(empty));
  }

  cell(row, column) {
    const value = column.value(row);
    const style = column.largest ? `--share: ${(100 * value) / column.largest}%` : null;
    const shown = value == null ? "" : (column.show?.(value, row) ?? String(value));
    return html("td", { class: column.numeric && "numeric", style }, shown);
  }

  sort(column) {
    const head = this.heads[this.columns.indexOf(column)];
    const descending = head.ariaSort ? head.ariaSort === "ascending" : Boolean(column.numeric);
    for (const each of this.heads) each.ariaSort = null;
    head.ariaSort = descending ? "descending" : "ascending";
    const order = column.numeric
      ? (a, b) => (a ?? -1) - (b ?? -1)
      : (a, b) => String(a ?? "").localeCompare(b ?? "", "en", { numeric: true });
    this.rows.sort((a, b) => order(column.value(a.row), column.value(b.row)) * (descending ? -1 : 1));
    for (const { element } of this.rows) this.body.append(element);
  }

  search(pattern) {
    for (const { element } of this.rows) {
      element.hidden = Boolean(pattern) && ![...element.cells].some((cell) => pattern.test(cell.textContent));
    }
  }
}

const number = (title, value, show, more) => ({ title, value, show, numeric: true, ...more });
const tileOf = (kernel) => Object.values(kernel.schedule.tile).join(" × ");
const scheduleOf = (kernel) => JSON.stringify(kernel.schedule).replace(/([:,])/g, "$1 ");
const graphColumn = (page) => ({ title: "Graph", value: (row) => (page.data.graphs.length > 1 ? row.graph : null) });
const sourceColumn = (page, value) => ({ title: "Source", value, show: (location) => page.sourceLink(location) });

function kernelTable(page) {
  const onGpu = (kernel, value) => (kernel.schedule.target === "cpu" ? null : value);
  const hasCache = page.data.steps.some((step) => step.level === "machine");
  const bars = { bars: true };
  return new TableView(page.data.kernels, [
    { title: "Kernel", value: (k) => k.name, show: (name) => link(name, () => page.openCode().selectKernel(name)) },
    number("Launches", (k) => k.launches),
    number("Time", (k) => k.seconds, asTime, { bars: true, help: "Of one launch" }),
    number("Of roofline", (k) => k.roofline_seconds && k.roofline_seconds / k.seconds, (x) => `${Math.round(100 * x)}%`),
    number("Bytes", (k) => k.bytes, asBytes, bars),
    number("FLOPs", (k) => k.flops, asCount, bars),
    number("FLOPs/byte", (k) => (k.bytes ? k.flops / k.bytes : null), asCount),
    number("Registers", (k) => k.registers),
    number("Spills", (k) => k.spills, (bytes) => span(bytes ? "bad" : "faint", asBytes(bytes))),
    number("Warps", (k) => onGpu(k, k.schedule.warps)),
    { title: "Tile", value: tileOf, show: (tile, k) => html("span", { class: "short", title: scheduleOf(k) }, tile) },
    { title: "Cache", value: (k) => (hasCache ? (k.cached ? "hit" : "miss") : null) },
    { title: "Computes", value: (k) => k.operators.join(", "), show: (text) => span("faint", text) },
    sourceColumn(page, (k) => k.sources[0]),
  ], "There are no kernels.");
}

function fusionTable(page) {
  return new TableView(page.data.fusions, [
    graphColumn(page),
    { title: "Pass", value: (f) => f.step, show: (step) => span("short", step) },
    { title: "First", value: (f) => f.first },
    { title: "Second", value: (f) => f.second },
    {
      title: "Outcome",
      value: (f) => f.refusal ?? "",
      show: (refusal) => (refusal ? [span("bad", "apart"), `: ${refusal}`] : span("good", "fused")),
    },
    sourceColumn(page, (f) => f.source),
  ], "Fusion had nothing to decide.");
}

function bufferTable(page) {
  return new TableView(page.data.buffers, [
    graphColumn(page),
    { title: "Buffer", value: (b) => b.type, show: (type) => span("mono", type) },
    number("Bytes", (b) => b.bytes, asBytes, { bars: true }),
    { title: "Place", value: (b) => (b.arena == null ? "a tensor" : `arena ${b.arena}`) },
    number("Offset", (b) => (b.arena == null ? null : b.offset), (offset) => offset.toLocaleString("en")),
    number("First launch", (b) => b.lifetime[0]),
    number("Last launch", (b) => b.lifetime[1]),
  ], "No buffer is allocated.");
}

function eventTable(page) {
  return new TableView(page.data.events, [
    { title: "What", value: (e) => e.kind, show: (kind) => span("short", kind) },
    sourceColumn(page, (e) => e.source),
    { title: "Why", value: (e) => e.reason },
  ], "No op fell back to ATen, no graph broke, nothing was compiled twice, and no frame was left in eager.");
}
