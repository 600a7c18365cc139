// The Kernels tab, and the Speed tab for kernels that were timed.

const BARS = { bars: true };

const kernelLink = (page, name) => page.link(name, { tab: "code", kernel: name }, "Show its code");
const choicesLink = (page, name, text = "choices") => page.link(text, { tab: "choices", kernel: name }, "Show the choices that made it");
const chosenFor = (kernel) => kernel.candidates.find((candidate) => candidate.chosen);
const isOnGpu = (kernel) => kernel.schedule.target !== "cpu";

const graphColumn = (page) => ({ title: "Graph", value: (row) => (page.data.graphs.length > 1 ? row.graph : null) });
const sourceColumn = (page, value) => ({ title: "Source", value, show: (location) => page.sourceLink(location) });
const kernelColumn = (page) => ({
  title: "Kernel",
  value: (kernel) => kernel.name,
  show: (name) => span("named", kernelLink(page, name), " ", choicesLink(page, name)),
});

// What else is known to cost a kernel time.
function suspects(kernel) {
  const blocks = chosenFor(kernel)?.blocks;
  const [block, cores] = isOnGpu(kernel) ? ["block", "multiprocessors"] : ["task", "cores"];
  return [
    kernel.spills ? `spills ${asBytes(kernel.spills)} in each thread` : null,
    blocks < 0.75 * kernel.cores ? `${counted(blocks, block)} for ${kernel.cores} ${cores}` : null,
  ].filter(Boolean);
}

function kernelTable(page) {
  const hasCache = page.data.steps.some((step) => step.level === "machine");
  return new Table(page, page.data.kernels, [
    kernelColumn(page),
    number("Launches", (k) => k.launches),
    number("Time", (k) => k.seconds, asTime, { bars: true, help: "Of one launch" }),
    number("Bytes", (k) => k.bytes, asBytes, BARS),
    number("FLOPs", (k) => k.flops, asCount, BARS),
    number("Registers", (k) => k.registers),
    number("Spills", (k) => k.spills, (bytes) => span(bytes ? "bad" : "faint", asBytes(bytes))),
    number("Warps", (k) => (isOnGpu(k) ? k.schedule.warps : null)),
    { title: "Tile", value: (k) => asTile(k.tile), show: (tile) => span("tile", tile) },
    { title: "Cache", value: (k) => (hasCache ? (k.cached ? "hit" : "miss") : null) },
    { title: "Computes", value: (k) => k.operators.join(", "), show: (text) => span("faint computes", text) },
    sourceColumn(page, (k) => k.sources[0]),
  ], { empty: "There are no kernels." });
}

function speedTable(page) {
  return new Table(page, page.data.kernels, [
    kernelColumn(page),
    number("Lost", (k) => k.lost_seconds, asTime, { bars: true, help: "The time above the roofline, over all launches" }),
    number("Launches", (k) => k.launches),
    number("Time", (k) => k.seconds, asTime, { help: "Of one launch, timed alone" }),
    number("Roofline", (k) => k.roofline_seconds, asTime, { help: "The floor: its bytes or its FLOPs at the device's peak" }),
    number("Estimate", (k) => k.estimated_seconds, asTime, { help: "By the scheduler's cost model, where it has one" }),
    number("Of roofline", (k) => k.roofline_seconds && k.roofline_seconds / k.seconds, asPercent),
    { title: "Bound", value: (k) => k.bound, help: "What sets the roofline" },
    { title: "Also", value: (k) => suspects(k).join("; ") || null, show: (text) => span("faint", text) },
    sourceColumn(page, (k) => k.sources[0]),
  ], { sort: "-Lost" });
}
