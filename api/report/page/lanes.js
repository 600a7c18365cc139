// Where the graph's arrows run. Launches stand in one column, in their order. An arrow to the next one goes straight
// down. The others run in lanes beside the column, so none passes behind a box.

const BOX = { height: 26, row: 42, width: 250 };
const LANE_WIDTH = 12;
const TURN = 5;

// Takes spans of rows, and gives each the nearest lane that is free. Short ones choose first, so fewer cross.
function assignLanes(spans) {
  const lanes = [];
  for (const own of spans.toSorted((a, b) => a.last - a.first - (b.last - b.first))) {
    // A lane may end at the top of a box where the next one starts at its bottom.
    const free = lanes.findIndex((taken) => taken.every((other) => other.last <= own.first || own.last <= other.first));
    own.lane = free < 0 ? lanes.push([]) - 1 : free;
    lanes[own.lane].push(own);
  }
  return lanes.length;
}

// Gives each edge its `path`, where the boxes' left sides are at x = 0, and returns the width that the lanes take.
// All edges from one launch share a lane.
function routeEdges(edges) {
  const long = edges.filter((edge) => edge.to > edge.from + 1);
  const spans = new Map([...Map.groupBy(long, (edge) => edge.from)].map(([first, own]) => [first, { first, last: most(own, (edge) => edge.to) }]));
  const count = assignLanes([...spans.values()]);
  for (const edge of edges) edge.path = `M24 ${edge.from * BOX.row + BOX.height}V${edge.to * BOX.row - 1}`;
  for (const [to, arriving] of Map.groupBy(long, (edge) => edge.to)) {
    arriving.sort((a, b) => spans.get(a.from).lane - spans.get(b.from).lane);
    arriving.forEach((edge, k) => {
      const { lane } = spans.get(edge.from);
      const [x, top] = [-(lane + 2) * LANE_WIDTH, edge.from * BOX.row + BOX.height - 3];
      const bottom = to * BOX.row + 4 + k * Math.min(7, (BOX.height - 11) / (arriving.length - 1 || 1));
      edge.lane = lane;
      edge.path = `M0 ${top}H${x + TURN}q${-TURN} 0 ${-TURN} ${TURN}V${bottom - TURN}q0 ${TURN} ${TURN} ${TURN}H-1`;
    });
  }
  return (count + 2) * LANE_WIDTH;
}
