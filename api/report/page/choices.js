// The Choices tab: for the state's `kernel`, each decision that made it, with the costs that were compared.

const asEstimate = ([amount, unit]) => `${asCount(amount)} ${unit}`;
const asSetting = (value) => (typeof value === "object" ? JSON.stringify(value).replace(/"/g, "").replace(/([:,])/g, "$1 ") : String(value));
const isSet = (value) => value && (typeof value !== "object" || Object.keys(value).length);

function kernelFacts(page, kernel) {
  const { seconds, roofline_seconds: roofline, estimated_seconds: estimate } = kernel;
  return definitions([
    ["computes", kernel.operators.join(", ")],
    ["source", kernel.sources.length && kernel.sources.map((location) => [page.sourceLink(location), " "])],
    ["work", `${asBytes(kernel.bytes)} and ${asCount(kernel.flops)} FLOPs${kernel.launches > 1 ? `, in each of ${asInteger(kernel.launches)} launches` : ""}`],
    ["intensity", kernel.bytes && `${asCount(kernel.flops / kernel.bytes)} FLOPs for each byte`],
    ["time", seconds && asTime(seconds)],
    ["roofline", roofline && `${asTime(roofline)}, bound by ${kernel.bound}`],
    ["estimate", estimate && asTime(estimate)],
    ["tile", asTile(kernel.tile)],
    ["registers", kernel.registers],
    ["beware", suspects(kernel).join("; ")],
  ]);
}

// Options in rows, under `heads`. Each has its `cells`, perhaps an `estimate`, and whether it was `chosen`.
function comparison(heads, options) {
  const costs = options.filter((option) => option.estimate).map((option) => option.estimate[0]);
  const [least, greatest] = [Math.min(...costs), Math.max(...costs)];
  const cost = (estimate) => [
    html("td", { class: "numeric", style: estimate && `--share: ${(100 * estimate[0]) / greatest}%` }, estimate && asEstimate(estimate)),
    html("td", { class: "numeric" }, estimate && estimate[0] > least ? `+${(100 * (estimate[0] / least - 1)).toFixed(1)}%` : ""),
  ];
  const costHeads = costs.length ? ["Estimate", "Over best"].map((head) => html("th", { class: "numeric" }, head)) : null;
  return html("table", { class: "comparison" },
    html("thead", {}, html("tr", {}, html("th"), heads.map((head) => html("th", {}, head)), costHeads)),
    html("tbody", {}, options.map(({ cells, estimate, chosen }) =>
      html("tr", { "aria-current": chosen ? "true" : null },
        html("td", {}, chosen ? "chosen" : ""), cells.map((cell) => html("td", { class: "mono" }, cell)), costs.length ? cost(estimate) : null))));
}

// Only the fields in which the candidates differ get a column.
function scheduleChoice(kernel) {
  const { candidates, schedule } = kernel;
  const varies = (field) => field !== "tile" && new Set(candidates.map((each) => asSetting(each.schedule[field]))).size > 1;
  const fields = Object.keys(schedule).filter(varies);
  const unit = candidates[0]?.estimate?.[1];
  const how = !unit
    ? "This scheduler orders its candidates by rules, and has no cost model."
    : `The cost model counts time in ${unit === "FLOPs" ? "the FLOPs that the whole machine could do meanwhile" : unit}.`;
  const overruled = candidates[0]?.chosen ? "" : " Its first choice was overruled by tuning, by a pin or by a file.";
  const options = candidates.map((each) => ({
    ...each, cells: [asTile(each.tile), asInteger(each.blocks), ...fields.map((field) => asSetting(each.schedule[field] ?? "none"))],
  }));
  const settings = Object.entries(schedule).filter(([, value]) => isSet(value) && value !== 1);
  return [
    candidates.length ? [html("p", { class: "faint" }, how, overruled), comparison(["Tile", isOnGpu(kernel) ? "Blocks" : "Tasks", ...fields], options)] : null,
    html("p", { class: "mono schedule" }, settings.map(([field, value]) => `${field} = ${asSetting(value)}`).join(", ")),
    kernel.declined.map((reason) => html("p", {}, span("warm", "declined"), ` ${reason}`)),
  ];
}

function splitChoice({ step, reason, estimates }) {
  const least = Math.min(...Object.values(estimates).map(([amount]) => amount));
  const options = Object.entries(estimates).map(([name, estimate]) => ({ cells: [name], estimate, chosen: estimate[0] === least }));
  return [html("p", {}, verdict(step, reason)), options.length > 1 ? comparison(["K"], options) : null];
}

function fusionChoices(page, name) {
  const other = (row) => (row.kernels[0] === name ? ["before ", row.kernels[1]] : ["after ", row.kernels[0]]);
  const rows = fusionRows(page.data).filter((row) => row.final && row.kernels.includes(name));
  return rows.length ? html("table", {}, html("tbody", {}, rows.map((row) =>
    html("tr", {},
      html("td", { class: "short" }, row.isFused ? span("good", "fused") : [other(row)[0], choicesLink(page, other(row)[1], other(row)[1])]),
      html("td", {}, row.reasons.map(([step, reason]) => verdict(step, reason))))))) : html("p", { class: "faint" }, "It has no neighbours.");
}

class ChoicesView {
  constructor(page) {
    this.page = page;
    const show = (name) => page.link(name, () => ({ ...page.state, kernel: name }));
    this.table = new Table(page, page.data.kernels, [{ title: "Kernel", value: (k) => k.name, show }], { style: "aside" });
    this.details = html("div", { class: "card scrolls details wide", tabindex: 0 });
    this.element = sideBySide([this.table.element, this.details]);
  }

  show(state) {
    const { page } = this;
    const summary = this.table.show(state);
    const kernel = state.kernel ? page.kernels.get(state.kernel) : page.data.kernels[0];
    if (!kernel) fill(this.details, notice(`This page has no ${state.kernel}.`));
    else if (kernel !== this.table.current) {
      fill(this.details,
        html("h2", {}, kernelLink(page, kernel.name)), kernelFacts(page, kernel),
        html("h3", {}, "Schedule"), scheduleChoice(kernel),
        kernel.splits.length ? [html("h3", {}, "Splitting"), kernel.splits.map(splitChoice)] : null,
        html("h3", {}, "Fusion"), fusionChoices(page, kernel.name));
      this.details.scrollTop = 0;
    }
    this.table.point(kernel);
    return summary;
  }
}
