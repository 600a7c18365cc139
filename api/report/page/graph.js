// The Graph tab: each launch, and the buffers between launches. The state's `launch` selects one, as "forward:3".

const KINDS = [["blue", "products"], ["warm", "reductions"], ["accent", "maps"], ["bad", "ATen"]];
const LANE_COLOURS = ["blue", "good", "violet", "bad", "warm", "accent"];
const NOTES_WIDTH = 330;

function hueOf(node) {
  if (node.kind !== "kernel") return "bad";
  if (node.name.startsWith("map")) return "accent";
  return /matmul|convolution|attention|contract/.test(node.name) ? "blue" : "warm";
}

// A marker cannot take its line's colour in every browser, so each colour has its own.
const arrowheads = () =>
  svg("svg", { width: 0, height: 0, style: "position: absolute" }, [...LANE_COLOURS, "faint"].map((colour) =>
    svg("marker", { id: `arrow-${colour}`, viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0 0L8 4L0 8z", fill: `var(--${colour})` }))));

class GraphView {
  constructor(page) {
    Object.assign(this, { page, nodes: [], edges: [], matches: new Matches() });
    this.details = html("div", { class: "card scrolls details" });
    const onkeydown = keys({ ArrowUp: () => this.moveFocus(-1), ArrowDown: () => this.moveFocus(1) });
    this.picture = html("div", { class: "card scrolls picture", onkeydown }, arrowheads(), page.data.graphs.map((graph) => this.draw(graph)));
    this.element = sideBySide([this.picture, this.details]);
  }

  draw(graph) {
    const nodes = graph.nodes.map((node, row) => ({ ...node, row, id: `${graph.name}:${row}` }));
    const edges = graph.edges.map(([from, to, buffers]) => ({ from, to, buffers, writer: nodes[from], reader: nodes[to] }));
    const left = routeEdges(edges);
    for (const edge of edges) {
      const colour = edge.lane == null ? "faint" : LANE_COLOURS[edge.lane % LANE_COLOURS.length];
      edge.element = svg("path", { class: "edge", d: edge.path, stroke: `var(--${colour})`, "marker-end": `url(#arrow-${colour})` },
        svg("title", {}, [`${edge.writer.name} → ${edge.reader.name}`, ...edge.buffers].join("\n")));
    }
    for (const node of nodes) node.element = this.box(node);
    this.nodes = this.nodes.concat(nodes);
    this.edges = this.edges.concat(edges);
    const [width, height] = [left + BOX.width + NOTES_WIDTH, nodes.length * BOX.row];
    const drawn = [...edges, ...nodes].map((each) => each.element);
    return [html("h2", {}, graph.name), svg("svg", { class: "launches", width, height, viewBox: `${-left} 0 ${width} ${height}` }, drawn)];
  }

  box(node) {
    const kernel = this.page.kernels.get(node.name);
    const y = node.row * BOX.row;
    const choose = () => this.page.change({ launch: this.selected === node ? null : node.id, match: null }, true);
    const notes = [kernel?.seconds && asTime(kernel.seconds), baseName(node.source), node.inside && `in ${node.inside}`].filter(Boolean).join("  ");
    const attributes = { class: "node", role: "button", tabindex: -1, style: `--hue: var(--${hueOf(node)})` };
    return svg("g", { ...attributes, onclick: choose, onkeydown: keys({ Enter: choose, " ": choose }) },
      svg("rect", { y, width: BOX.width, height: BOX.height, rx: 6 }),
      svg("text", { x: 10, y: y + 17 }, node.name.length > 34 ? `${node.name.slice(0, 24)}…${node.name.slice(-9)}` : node.name),
      svg("text", { x: BOX.width + 10, y: y + 17, class: "faint" }, `${String(node.row).padStart(3)}  ${notes}`));
  }

  moveFocus(by) {
    const at = this.nodes.findIndex((node) => node.element === document.activeElement);
    this.nodes[clamp(at + by, 0, this.nodes.length - 1)]?.element.focus();
  }

  clear() {
    this.page.change({ launch: null }, true);
  }

  show(state) {
    const pattern = patternOf(state.q);
    const selected = this.nodes.find((node) => node.id === state.launch);
    const [wasSelected, wasCurrent] = [this.selected, this.matches.current];
    this.selected = selected;
    this.matches = new Matches(this.nodes.filter((node) => pattern?.test(`${node.name} ${baseName(node.source)}`)));
    this.matches.show(state);
    const own = this.edges.filter((edge) => edge.writer === selected || edge.reader === selected);
    const [near, found] = [new Set(own.flatMap((edge) => [edge.writer, edge.reader])), new Set(this.matches.items)];
    for (const { element, writer, reader } of this.edges) {
      element.classList.toggle("lit", writer === selected || reader === selected);
    }
    for (const node of this.nodes) {
      node.element.classList.toggle("lit", node === selected);
      node.element.classList.toggle("current", node === this.matches.current);
      node.element.classList.toggle("dim", Boolean(pattern || selected) && node !== selected && !near.has(node) && !found.has(node));
      node.element.tabIndex = node === (selected ?? this.matches.current ?? this.nodes[0]) ? 0 : -1;
    }
    this.picture.classList.toggle("has-selection", Boolean(selected));
    if (this.matches.current !== wasCurrent) this.matches.current?.element.scrollIntoView({ block: "center" });
    if (selected !== wasSelected) selected?.element.scrollIntoView({ block: "nearest" });
    if (selected !== wasSelected || !selected) fill(this.details, selected ? this.describe(selected, own) : this.legend());
    return this.matches.summary;
  }

  legend() {
    const text = "Each box is a launch, in the order in which they run. An arrow leads from the launch that writes a buffer to each that reads it. Select a box to follow its arrows.";
    return [html("p", { class: "faint" }, text), KINDS.map(([colour, kind]) => key(colour, kind))];
  }

  describe(node, edges) {
    const { page } = this;
    const kernel = page.kernels.get(node.name);
    const list = (title, end) => {
      const others = edges.filter((edge) => edge[end] !== node);
      return others.length ? [html("h3", {}, title), others.map((edge) => html("p", {},
        page.link(`${edge[end].row} ${edge[end].name}`, () => ({ ...page.state, launch: edge[end].id })),
        edge.buffers.map((buffer) => span("verdict mono faint", buffer))))] : null;
    };
    const about = kernel
      ? [html("h2", {}, span("named", kernelLink(page, node.name), " ", choicesLink(page, node.name))), kernelFacts(page, kernel)]
      : [html("h2", {}, node.name), html("p", {}, "ATen runs this. ", page.sourceLink(node.source))];
    return [about, list("Reads from", "writer"), list("Is read by", "reader")];
  }
}
