"""Following each nest through fusions and splits to its launch, so that every decision names its kernels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from networkx.utils import UnionFind

from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.remarks import Remark
from stepwell.dialects.host.ops import Call, Launch, Program
from stepwell.dialects.loop.ops import Nest
from stepwell.report.plans import Plan
from stepwell.report.records import Fusion, Separation, Split
from stepwell.report.work import described, location, work_in

Pair = tuple[Launch, Launch]


class _Event(NamedTuple):
    step: str
    remark: Remark
    fusion: Fusion | None
    """Without its kernels, which are not known yet."""


class Decisions:
    def __init__(self, graph: str) -> None:
        self.graph = graph
        self.fusions: list[Fusion] = []
        self.separations: list[Separation] = []
        self.splits: dict[str, list[Split]] = defaultdict(list)
        """By the name of the kernel."""
        self._events: list[_Event] = []
        self._fused: UnionFind[Op] = UnionFind()
        self._made_by: dict[Op, str] = {}
        self._nests: dict[Op, Op] = {}
        """By the launches that they became."""
        self._copies: dict[Op, tuple[Op, tuple[Op, ...]]] = {}
        """For each inlined nest and its launch, the region's own nest and the calls that led to it."""

    def note(self, step: str, remark: Remark) -> None:
        fusion = None
        if remark.topic == "inlined":
            old, new = ([op, *(op.region.find(Nest) if op.region else ())] for op in remark.ops[:2])
            for nest, copy in zip(old, new, strict=True):
                original, calls = self._copies.get(nest, (nest, ()))
                self._copies[copy] = original, (*calls, remark.ops[2])
            return
        if remark.topic == "outlined":
            nest, launch = remark.ops
            self._nests[launch], _ = self._copies[launch] = self._copies.get(nest, (nest, ()))
            return
        if remark.topic in ("fused", "refused"):
            first, second = remark.ops
            source, refusal = location(work_in(second)), remark.reason or None
            fusion = Fusion(self.graph, step, described(first), described(second), source, refusal)
        if remark.topic == "fused":
            self._fused.union(*remark.ops)
        self._events.append(_Event(step, remark, fusion))

    def note_new_nests(self, step: str, module: Module) -> None:
        for program in (op for op in module if isinstance(op, Program)):
            for nest in program.body.find(Nest):
                self._made_by.setdefault(nest, step)

    def conclude(self, plan: Plan) -> None:
        actions, feeds = plan.actions, set(plan.feeds)
        launches = {
            self._fused[self._nests[op]]: op for op in actions if isinstance(op, Launch) and op in self._nests
        }
        position: dict[Op, int] = {op: n for n, op in enumerate(actions)}
        reasons = self._replay(launches, feeds)
        neighbours = {*reasons, *feeds, *pairwise(actions)}
        found = Counter[tuple[str, str, bool, tuple[tuple[str, str], ...]]]()
        for first, second in sorted(neighbours, key=lambda pair: (position[pair[1]], position[pair[0]])):
            if not isinstance(first, Launch) or not isinstance(second, Launch):
                continue
            is_a_repeat = second in self._nests and launches[self._fused[self._nests[second]]] is not second
            if is_a_repeat and self._calls(first) == self._calls(second):
                continue  # The last call of a region speaks for all.
            between = actions[position[first] : position[second]]
            given = reasons.get((first, second))
            # Nests are compared in their old order, which fusion may have reversed.
            if given or (second, first) not in reasons:
                why = given or {"": self._why_not_compared((first, second), between, plan)}
                found[first.kernel, second.kernel, (first, second) in feeds, tuple(why.items())] += 1
        self.separations += (Separation(self.graph, *key, times) for key, times in found.items())
        self._events, self._made_by, self._nests, self._fused = [], {}, {}, UnionFind()
        self._copies = {}

    def _calls(self, launch: Op) -> tuple[Op, ...]:
        return self._copies.get(launch, (launch, ()))[1]

    def _replay(self, launches: dict[Op, Launch], feeds: set[tuple[Op, Op]]) -> dict[Pair, dict[str, str]]:
        """For each pair of launches, the last word of each pass. It goes from the last event to the first."""
        reasons: dict[Pair, dict[str, str]] = defaultdict(dict)
        # Until it was split, a nest held the work of several launches. The one with most of it comes first.
        held: dict[Op, list[Launch]] = defaultdict(
            list, {nest: [launch] for nest, launch in launches.items()}
        )
        for step, remark, fusion in reversed(self._events):
            parts = [held[self._fused[nest]] for nest in remark.ops]
            if remark.topic == "weighed":
                self._note_split(parts[0], Split(step, remark.reason, remark.estimates))
                continue
            pairs = [(first, second) for first in parts[0] for second in parts[1]]
            if remark.topic == "split":
                self._note_split([*parts[0], *parts[1]], Split(step, remark.reason, {}))
                for pair in (pair for pair in pairs if pair in feeds):
                    reasons[pair] = {step: remark.reason} | reasons[pair]
                parts[1][:0] = parts[0]
            elif fusion and pairs:
                if fusion.refusal is None or parts[0] is parts[1]:
                    pair, is_final = (parts[1][-1], parts[1][-1]), fusion.refusal is None
                else:
                    pair = next((pair for pair in pairs if pair in feeds), pairs[0])
                    # A verdict on work that was then split off no longer tells why what remains is apart.
                    is_outdated = pair != pairs[0] and bool(reasons[pair])
                    if is_final := step not in reasons[pair] and not is_outdated:
                        reasons[pair] = {step: fusion.refusal} | reasons[pair]
                self.fusions.append(replace(fusion, kernels=(pair[0].kernel, pair[1].kernel), final=is_final))
        self.fusions.reverse()
        return dict(reasons)

    def _note_split(self, launches: Sequence[Launch], split: Split) -> None:
        for launch in launches:
            if split not in self.splits[launch.kernel]:
                self.splits[launch.kernel].insert(0, split)

    def _why_not_compared(self, pair: Pair, between: Sequence[Op], plan: Plan) -> str:
        if call := next((op for op in between if isinstance(op, Call)), None):
            return f"never compared, as ATen runs {call.target} between them"
        if any(self._calls(op) != self._calls(pair[1]) for op in between):
            return "never compared, as the edge of a region lies between them"
        if pair not in plan.feeds:
            return "never compared, as neither reads what the other writes"
        if set(plan.feeds[pair]) <= set(plan.written(pair[1])):
            return "never compared, as both write one buffer"
        for which, launch in zip(("first", "second"), pair, strict=True):
            if (step := self._made_by.get(self._nests.get(launch, launch), "lower")) != "lower":
                return f"never compared, as {step} made the {which} after fusion"
        return "never compared"
