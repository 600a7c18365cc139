// The Fusion tab: what was joined in each kernel, and why each two neighbouring kernels stay apart.

const verdict = (step, reason) => span("verdict", reason, step ? span("faint short", ` ${step}`) : null);

// Equal layers make equal decisions, which share a row.
function fusionRows({ separations, fusions, graphs }) {
  const rows = new Map();
  function add(row, times = 1) {
    const identity = JSON.stringify(row);
    rows.set(identity, { ...row, times: (rows.get(identity)?.times ?? 0) + times });
  }
  for (const { graph, first, second, reasons, times } of separations) {
    add({ graph, kernels: [first, second], reasons, final: true, isFused: false }, times);
  }
  for (const { graph, step, first, second, refusal, kernels } of fusions.filter((fusion) => !fusion.final)) {
    add({ graph, kernels, reasons: [[step, `${first} and ${second}: ${refusal}`]], final: false, isFused: false });
  }
  for (const own of Map.groupBy(fusions.filter((fusion) => !fusion.refusal), (f) => `${f.graph} ${f.kernels[0]}`).values()) {
    const steps = new Map(own.map(({ step, first, second }) => [`${first} + ${second}`, step]));
    add({ graph: own[0].graph, kernels: own[0].kernels, reasons: [...steps].map(([what, step]) => [step, what]), final: true, isFused: true }, 0);
  }
  const launched = graphs.flatMap((graph) => graph.nodes.map((node) => `${graph.name} ${node.name}`));
  const order = new Map(launched.map((launch, n) => [launch, n]).reverse());
  const place = (row, side) => order.get(`${row.graph} ${row.kernels[side]}`);
  return [...rows.values()].sort((a, b) => place(a, 1) - place(b, 1) || place(a, 0) - place(b, 0));
}

class FusionView {
  constructor(page) {
    const outcomeOf = (row) => (!row.final ? "superseded" : row.isFused ? "fused" : "apart");
    const styles = { superseded: "faint", fused: "good", apart: "bad" };
    const show = (name) => choicesLink(page, name, name);
    this.table = new Table(page, fusionRows(page.data), [
      graphColumn(page),
      { title: "Kernel", value: (row) => row.kernels[0], show },
      { title: "Outcome", value: outcomeOf, show: (outcome) => span(styles[outcome], outcome) },
      { title: "From", value: (row) => (outcomeOf(row) !== "apart" && row.kernels[0] === row.kernels[1] ? null : row.kernels[1]), show },
      { title: "Why", value: (row) => row.reasons[0][1], show: (_, row) => row.reasons.map(([step, reason]) => verdict(step, reason)) },
      number("Times", (row) => row.times || null),
    ], { empty: "Fusion had nothing to decide." });
    this.all = html("input", { type: "checkbox", id: "superseded", onchange: () => page.change({ all: this.all.checked ? 1 : null }) });
    const hint = "Each pass's last word on each two kernels that are neighbours, or that it compared. Search for a kernel to see why it ends where it does.";
    this.element = [
      this.table.element,
      html("div", { class: "card status" }, html("output", { class: "faint" }, hint), html("label", {}, this.all, " superseded verdicts too")),
    ];
  }

  show(state) {
    this.all.checked = Boolean(state.all);
    return this.table.show(state, (row, matches) => matches && (row.final || this.all.checked));
  }
}
