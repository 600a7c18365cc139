// The graph of launches, and the plan of memory.

const NODE = { height: 24, row: 44, gap: 14, letter: 6.7, inRow: 5 };
const KINDS = [["blue", "products"], ["warm", "reductions"], ["accent", "maps"], ["bad", "ATen"]];
const stem = (node) => (node.kind === "kernel" ? node.name.replace(/_[0-9a-f]{8}$/, "") : node.name);

function hueOf(node, kernel) {
  if (!kernel) return "bad";
  if (node.name.startsWith("map")) return "accent";
  return /matmul|convolution|attention|contract/.test(node.name) ? "blue" : "warm";
}

// Rows by rank, each centred. A long row wraps.
function layOut(nodes) {
  const ranks = [];
  for (const node of nodes) (ranks[node.rank] ??= []).push(node);
  let y = 0;
  for (const rank of ranks.filter(Boolean)) {
    for (let first = 0; first < rank.length; first += NODE.inRow, y += NODE.row) {
      const row = rank.slice(first, first + NODE.inRow);
      for (const node of row) node.width = stem(node).length * NODE.letter + 20;
      let x = -(sum(row, (node) => node.width + NODE.gap) - NODE.gap) / 2;
      for (const node of row) {
        Object.assign(node, { x: x + node.width / 2, y });
        x += node.width + NODE.gap;
      }
    }
  }
  return y;
}

// An edge that skips rows swings out to the side, the further the longer it is.
function route(from, to) {
  const rows = (to.y - from.y) / NODE.row;
  if (rows <= 1) {
    const [top, middle] = [from.y + NODE.height, (from.y + NODE.height + to.y) / 2];
    return { reach: 0, d: `M${from.x} ${top}C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y}` };
  }
  const side = from.x + to.x > 0 ? 1 : -1;
  const [[x0, y0], [x1, y1]] = [from, to].map((n) => [n.x + (side * n.width) / 2, n.y + NODE.height / 2]);
  const reach = Math.max(side * x0, side * x1) + 42 * Math.log2(rows) + 20;
  return { reach, d: `M${x0} ${y0}C${side * reach} ${y0} ${side * reach} ${y1} ${x1} ${y1}` };
}

class GraphView {
  constructor(page) {
    this.page = page;
    this.kernels = new Map(page.data.kernels.map((kernel) => [kernel.name, kernel]));
    this.nodes = page.data.graphs.flatMap((graph) => graph.nodes);
    this.lit = [];
    this.details = html("div", { class: "card details" },
      html("p", { class: "faint" }, "Each box is a launch, and each line a buffer. Click a box for its kernel."),
      KINDS.map(([colour, text]) => key(colour, text)));
    this.element = [html("div", { class: "card fill picture" }, page.data.graphs.map((g) => this.draw(g))), this.details];
  }

  draw({ name, nodes, edges }) {
    const height = layOut(nodes);
    let reach = most(nodes, (node) => Math.abs(node.x) + node.width / 2);
    for (const node of nodes) node.edges = [];
    const paths = edges.map(([from, to, type]) => {
      const edge = route(nodes[from], nodes[to]);
      const path = svg("path", { class: "edge", d: edge.d }, svg("title", {}, type));
      for (const end of [from, to]) nodes[end].edges.push(path);
      reach = Math.max(reach, edge.reach);
      return path;
    });
    for (const node of nodes) {
      const { x, y, width } = node;
      const style = `--hue: var(--${hueOf(node, this.kernels.get(node.name))})`;
      node.element = svg("g", { class: "node", style, onclick: () => this.show(node) },
        svg("rect", { x: x - width / 2, y, width, height: NODE.height, rx: 6 }),
        svg("text", { x, y: y + 16, "text-anchor": "middle" }, stem(node)));
    }
    const box = { width: 2 * reach, height, viewBox: `${-reach} 0 ${2 * reach} ${height}` };
    return [html("h2", {}, name), svg("svg", box, paths, nodes.map((node) => node.element))];
  }

  show(node) {
    for (const element of this.lit) element.classList.remove("lit");
    for (const element of (this.lit = [node.element, ...node.edges])) element.classList.add("lit");
    const kernel = this.kernels.get(node.name);
    if (!kernel) return this.details.replaceChildren(html("h2", {}, node.name), html("p", {}, "ATen runs this."));
    const text = (value) => (typeof value === "object" ? JSON.stringify(value).replace(/"/g, "").replace(/([:,])/g, "$1 ") : value);
    const isSet = ([, value]) => value && (typeof value !== "object" || Object.keys(value).length);
    const facts = [
      ["computes", kernel.operators.join(", ")],
      ["source", kernel.sources.map((location) => this.page.sourceLink(location))],
      ["launches", kernel.launches],
      ["bytes", asBytes(kernel.bytes)],
      ["FLOPs", asCount(kernel.flops)],
      ["time", kernel.seconds && asTime(kernel.seconds)],
      ["registers", kernel.registers],
      ["spills", kernel.spills && asBytes(kernel.spills)],
      ...Object.entries(kernel.schedule).filter(isSet).map(([name, value]) => [name, text(value)]),
    ];
    this.details.replaceChildren(
      html("h2", {}, link(kernel.name, () => this.page.openCode().selectKernel(kernel.name), "Show its code")),
      html("dl", {}, facts.filter(isSet).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])));
  }

  search(pattern) {
    this.found = this.nodes.filter((node) => pattern?.test(node.name));
    for (const node of this.nodes) node.element.classList.toggle("dim", Boolean(pattern) && !pattern.test(node.name));
    this.match = -1;
    this.next(1);
  }

  next(by) {
    this.match = (this.match + by + this.found.length) % this.found.length;
    this.found[this.match]?.element.scrollIntoView({ block: "center", inline: "center" });
  }
}

// Launches run from left to right, and an arena's bytes from bottom to top.
function drawPlan(graph, buffers) {
  const [width, height, left] = [1200, 240, 70];
  const top = most(buffers, (buffer) => buffer.offset + buffer.bytes) || 1;
  const x = (launch) => left + (launch * (width - left)) / graph.nodes.length;
  const y = (bytes) => 8 + height * (1 - bytes / top);
  const label = (at, text, anchor) => svg("text", { class: "faint", ...at, "text-anchor": anchor }, text);
  return [
    html("h2", {}, `${graph.name} `, span("faint", `${asBytes(top)} of scratch hold ${asBytes(sum(buffers, (b) => b.bytes))} of buffers`)),
    svg("svg", { viewBox: `0 0 ${width} ${height + 28}`, style: "max-height: 300px" },
      [0, 0.5, 1].map((share) => [
        svg("path", { class: "axis", d: `M${left} ${y(share * top)}H${width}` }),
        label({ x: left - 8, y: y(share * top) + 4 }, asBytes(share * top), "end"),
      ]),
      label({ x: left, y: height + 26 }, "first launch", "start"),
      label({ x: width, y: height + 26 }, `launch ${graph.nodes.length - 1}`, "end"),
      buffers.map(({ offset, bytes, type, lifetime: [first, last] }) =>
        svg("rect", { class: "buffer", x: x(first), y: y(offset + bytes), width: x(last + 1) - x(first), height: y(0) - y(bytes) },
          svg("title", {}, `${type}, ${asBytes(bytes)}`)))),
  ];
}

function memoryView(page) {
  const table = bufferTable(page);
  const plans = page.data.graphs.flatMap((graph) => {
    const buffers = page.data.buffers.filter((buffer) => buffer.graph === graph.name && buffer.arena != null);
    return buffers.length ? drawPlan(graph, buffers) : [];
  });
  const picture = plans.length ? html("div", { class: "card fill picture" }, plans) : null;
  return { element: [picture, table.element], search: (pattern) => table.search(pattern) };
}
