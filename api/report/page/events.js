// The Events tab: what ATen or eager ran, and what Dynamo did before a graph reached us.

function eventTable(page) {
  return new Table(page, page.data.events, [
    { title: "What", value: (e) => e.kind, show: (kind) => span("short", kind) },
    sourceColumn(page, (e) => e.source),
    { title: "Why", value: (e) => e.reason },
  ], { empty: "No op fell back to ATen, no graph broke, nothing was compiled twice, and no frame was left in eager." });
}
