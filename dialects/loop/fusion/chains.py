"""Joining two chains of products that start alike, as the gradients of keys and of values do.

Their last products then run in one loop, and what they have in common is computed once.
"""

from collections import defaultdict
from collections.abc import Hashable

from stepwell.dialects.core.function import Function
from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, round_up
from stepwell.dialects.core.ir import Op, Value, substituted, symbols_in
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.analysis import axes_behind, reusing_contractions
from stepwell.dialects.loop.fusion.legality import check_independent
from stepwell.dialects.loop.fusion.moves import Move, Refusal, Summary
from stepwell.dialects.loop.ops import Load, Nest, Stage, stages_of
from stepwell.dialects.scalar.ops import Apply

WIDEST, WIDEST_WITH_LOADS = 128, 64
"""The columns of each result that fit in the registers, and that do if the scores need tiles of their own."""

Numbers = dict[object, Hashable]
"""Value numbers, of values and of the descriptions of ops."""


def describe(op: Op, numbers: Numbers, axes: dict[Symbol, Index]) -> Hashable:
    """Equal for two ops that compute the same, once the axes are renamed. It numbers the op's results."""
    attributes = tuple(
        frozenset(symbols_in(held)) if name == "parallel" else repr(held) if isinstance(held, float) else held
        for name in op.attribute_fields
        for held in [substituted(getattr(op, name), axes)]
    )
    operands = tuple(numbers.get(x, x) for x in op.operands)
    body = tuple(describe(inner, numbers, axes) for inner in op.region or ())
    description: tuple[object, ...] = type(op), attributes, operands, body
    # Interning keeps the descriptions flat, however long the chain of ops.
    number = numbers.setdefault(description, len(numbers))
    numbers.update({result: (number, n) for n, result in enumerate(op.results)})
    return number


def chains_with_a_common_factor(program: Program) -> set[Nest]:
    readers = defaultdict[Value, set[Nest]](set)
    for nest in program.body.find(Nest):
        reductions = [stage for stage in stages_of(nest.body) if stage.reduce]
        if len({stage.parallel for stage in reductions}) > 1:
            for load in (load for stage in reductions for load in stage.body.find(Load)):
                readers[load.buffer].add(nest)
    return {nest for nests in readers.values() if len(nests) > 1 for nest in nests}


def plan_chains(first: Summary, second: Summary, program: Function) -> Move:
    ours, theirs = ([found.stage for found in reusing_contractions(nest.stages)] for nest in (first, second))
    if min(len(ours), len(theirs)) < 2 or _sizes(ours[-1]) != _sizes(theirs[-1]):
        raise Refusal("their iteration spaces differ")
    if any(not found.factors[0].value.dtype.is_half for found in reusing_contractions(ours)) or not all(
        _fits(nest, products) for nest, products in ((first, ours), (second, theirs))
    ):
        raise Refusal("the accumulators would not fit in registers")
    axes: dict[Symbol, Index] = dict(zip(theirs[-1].declared, ours[-1].declared, strict=True))
    numbers: Numbers = {}
    known = {describe(stage, numbers, {}) for stage in first.stages}
    shares = False
    for stage in theirs[:-1]:
        alike = (other for other in ours[:-1] if _sizes(other) == _sizes(stage))
        guesses = (axes | dict(zip(stage.reduce, other.reduce, strict=True)) for other in alike)
        if same := next((guess for guess in guesses if describe(stage, numbers, guess) in known), None):
            axes, shares = same, True
    taken = {symbol.name for op in (*first.stages, *first.ops) for symbol in op.declared}
    axes |= {axis: fresh_symbol("k", axis.size, taken) for axis in second.axes if axis not in axes}
    for stage in second.stages:
        describe(stage, numbers, axes)
    if not shares or _points(ours[-1], numbers, {}) != _points(theirs[-1], numbers, axes):
        raise Refusal("they share no factor")
    move = Move(second, axes)
    check_independent(first, second, move)
    return move


def _sizes(stage: Stage) -> object:
    return [axis.size for axis in stage.parallel], [axis.size for axis in stage.reduce]


def _points(stage: Stage, numbers: Numbers, axes: dict[Symbol, Index]) -> object:
    return substituted((stage.mask, stage.position), axes), [numbers.get(end) for end in stage.ends]


def _fits(nest: Summary, products: list[Stage]) -> bool:
    scores = set(products[0].parallel)
    columns = [axis.size for axis in products[-1].parallel if axis not in scores]
    if len(columns) != 1 or not isinstance(columns[0], int):
        return False
    (similarity,) = reusing_contractions(products[:1])
    sides = {*similarity.own_axes(0), *similarity.own_axes(1)}
    has_tiles = any(
        sides <= axes_behind(stage, op)
        for stage in nest.stages
        for op in stage.body
        if isinstance(op, Load) or (isinstance(op, Apply) and op.function == "philox")
    )
    return round_up(columns[0], 32) <= (WIDEST_WITH_LOADS if has_tiles else WIDEST)


def share_stages(nest: Nest) -> None:
    """Compute once what two stages compute alike."""
    numbers: Numbers = {}
    seen: dict[Hashable, Stage] = {}
    for stage in stages_of(nest.body):
        twin = seen.setdefault(describe(stage, numbers, {}), stage)
        if twin is not stage and not stage.effects:
            stage.replace_with(*twin.results)
