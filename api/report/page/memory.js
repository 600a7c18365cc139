// The Memory tab: every allocation, as a picture for each graph and as a table. The state's `buffer` selects one.

// A buffer without a holder is an allocation of its own. The arenas, which hold others, are added here.
function allocations(buffers) {
  const idOf = (graph, name) => `${graph} ${name}`;
  const rows = buffers.map((buffer) => ({ ...buffer, id: idOf(buffer.graph, buffer.name) }));
  const held = Map.groupBy(rows.filter((row) => row.holder), (row) => idOf(row.graph, row.holder));
  const arenas = [...held].filter(([, parts]) => parts[0].arena != null).map(([id, parts]) => {
    const { graph, holder: name } = parts[0];
    const bytes = most(parts, (part) => part.offset + part.bytes);
    const lifetime = [Math.min(...parts.map((part) => part.lifetime[0])), most(parts, (part) => part.lifetime[1])];
    return { id, graph, name, bytes, lifetime, type: `u8[${bytes}]`, isArena: true };
  });
  const all = [...arenas, ...rows].map((row) => ({ ...row, parts: held.get(row.id) ?? [] }));
  const allocated = new Set(all.map((row) => row.id));
  return all.map((row) => ({ ...row, isPassedIn: Boolean(row.holder) && !allocated.has(idOf(row.graph, row.holder)) }));
}

function placeOf(row) {
  if (row.holder) return `in ${row.arena != null ? "arena" : row.isPassedIn ? "argument" : "saved tensors"} ${row.holder}`;
  if (row.parts.length) return row.isArena ? `an arena of ${counted(row.parts.length, "buffer")}` : `${row.parts.length} saved tensors`;
  return "a tensor";
}

// torch chooses the addresses. For the picture, each allocation takes the lowest room that is free while it is in use.
function stack(rows) {
  const placed = [];
  for (const row of rows.toSorted((a, b) => b.lifetime[1] - a.lifetime[1] || a.lifetime[0] - b.lifetime[0])) {
    const beside = placed.filter(({ lifetime }) => lifetime[0] <= row.lifetime[1] && row.lifetime[0] <= lifetime[1]);
    let bottom = 0;
    for (const other of beside.sort((a, b) => a.bottom - b.bottom)) {
      if (other.bottom < bottom + row.bytes) bottom = Math.max(bottom, other.bottom + other.bytes);
    }
    placed.push({ ...row, bottom });
  }
  return placed;
}

class MemoryView {
  constructor(page) {
    Object.assign(this, { page, rows: allocations(page.data.buffers), boxes: new Map() });
    const showWriter = (name) => (page.kernels.has(name) ? kernelLink(page, name) : span("mono", name));
    const showName = (name, row) => page.link(name, { tab: "code", value: row.id }, "Show it in the host program");
    this.table = new Table(page, this.rows, [
      graphColumn(page),
      { title: "Buffer", value: (b) => b.name, show: showName },
      { title: "Type", value: (b) => b.type, show: (type) => html("span", { class: "mono short", title: type }, type.split("{")[0]) },
      number("Bytes", (b) => b.bytes, asBytes, BARS),
      { title: "Place", value: placeOf, show: (place) => span("short", place) },
      number("Offset", (b) => (b.holder ? b.offset : null), asInteger),
      number("Launches", (b) => b.lifetime[0], (_, b) => b.lifetime.join("–"), { help: "The first and the last that use it" }),
      { title: "Written by", value: (b) => b.writer || null, show: showWriter },
      sourceColumn(page, (b) => b.source || null),
    ], { empty: "No buffer is allocated.", sort: "-Bytes" });
    const plans = page.data.graphs.map((graph) => this.draw(graph)).filter(Boolean);
    const legend = [key("accent", "in an arena"), key("violet", "saved for the backward pass"), key("warm", "a tensor")];
    this.element = [plans.length ? html("div", { class: "card picture plans" }, html("div", {}, plans), html("div", { class: "legend" }, legend)) : null, this.table.element];
  }

  // Launches run from left to right, and bytes from bottom to top.
  draw(graph) {
    const blocks = stack(this.rows.filter((row) => row.graph === graph.name && !row.holder));
    if (!blocks.length) return null;
    const [width, height, left] = [this.page.data.graphs.length > 1 ? 600 : 1200, 180, 66];
    const top = most(blocks, (block) => block.bottom + block.bytes) || 1;
    const x = (launch) => left + (launch * (width - left)) / graph.nodes.length;
    const y = (bytes) => 8 + height * (1 - bytes / top);
    const label = (at, text, anchor) => svg("text", { class: "faint", ...at, "text-anchor": anchor }, text);
    const box = (row, bottom, style) => {
      const [first, last] = row.lifetime;
      const shape = { x: x(first), y: y(bottom + row.bytes), width: x(last + 1) - x(first), height: y(0) - y(row.bytes) };
      const onclick = () => this.page.change({ buffer: row.id, q: null }, true);
      const title = [`${row.name}: ${row.type}, ${asBytes(row.bytes)}`, row.writer, row.source && baseName(row.source)];
      return this.boxes.set(row.id, svg("rect", { class: `buffer ${style}`, ...shape, onclick }, svg("title", {}, title.filter(Boolean).join("\n")))).get(row.id);
    };
    const drawn = blocks.map((block) => {
      const kind = block.isArena ? "scratch" : block.parts.length ? "saved" : "tensor";
      return [box(block, block.bottom, block.parts.length ? `${kind} holder` : kind), block.parts.map((part) => box(part, block.bottom + part.offset, kind))];
    });
    return html("figure", {},
      html("h2", {}, `${graph.name} `, span("faint", `${asBytes(sum(blocks, (block) => block.bytes))} in ${counted(blocks.length, "allocation")}`)),
      svg("svg", { viewBox: `0 0 ${width} ${height + 26}` },
        [0, 0.5, 1].map((share) => [
          svg("path", { class: "axis", d: `M${left} ${y(share * top)}H${width}` }),
          label({ x: left - 8, y: y(share * top) + 4 }, asBytes(share * top), "end"),
        ]),
        label({ x: left, y: height + 24 }, "launch 0", "start"),
        label({ x: width, y: height + 24 }, `launch ${graph.nodes.length - 1}`, "end"),
        drawn));
  }

  show(state) {
    const summary = this.table.show(state);
    this.table.point(this.rows.find((row) => row.id === state.buffer));
    for (const { row, element } of this.table.rows) {
      this.boxes.get(row.id)?.classList.toggle("dim", element.hidden);
      this.boxes.get(row.id)?.classList.toggle("lit", row.id === state.buffer);
    }
    return summary;
  }
}
