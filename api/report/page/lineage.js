// How lines are related. They are numbered through all panes, and a line's parents and callers have lower numbers.

const RELATIONS = ["", "selected", "ancestor", "descendant", "caller"];
const [SELECTED, ANCESTOR, DESCENDANT, CALLER] = [1, 2, 3, 4];

class Lineage {
  constructor(panes) {
    this.parents = panes.reduce((all, pane) => all.concat(pane.parents), []);
    this.callers = Object.assign({}, ...panes.map((pane) => pane.callers));
  }

  // Each line's relation to the `selected` ones, which ascend. Those in `lowered` descend from them in any case.
  relationsTo(selected, lowered = []) {
    const relations = new Uint8Array(this.parents.length);
    for (const line of lowered) relations[line] = DESCENDANT;
    for (const line of selected) relations[line] = SELECTED;
    const reached = [...selected];
    for (const line of reached) {
      for (const parent of [this.parents[line]].flat()) {
        if (parent < 0 || relations[parent]) continue;
        relations[parent] = ANCESTOR;
        reached.push(parent);
      }
    }
    for (const line of reached) for (const caller of this.callers[line] ?? []) relations[caller] ||= CALLER;
    const passesOn = (line) => relations[line] === SELECTED || relations[line] === DESCENDANT;
    for (let line = selected[0]; line < relations.length; line++) {
      const parents = this.parents[line];
      const descends = typeof parents === "number" ? passesOn(parents) : parents.some(passesOn);
      if (descends || this.callers[line]?.some(passesOn)) relations[line] ||= DESCENDANT;
    }
    return relations;
  }
}
