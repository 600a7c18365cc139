"""Joining two chains of products that sum one matrix along its two sides.

A block holds a strip of that matrix's rows. So it finishes the sums along them, and only has a share of
each sum down the columns, which it adds to a float32 buffer. That saves computing the matrix twice, and costs
atomics, and passes to clear the buffer and to read it.
"""

from collections.abc import Sequence

from stepwell.dialects.core.index import Index, Symbol, is_multiple, round_up
from stepwell.dialects.core.ir import Block, Builder, Value, Yield, substituted
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import Contraction, reusing_contractions, stages_behind
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.fusion.chains import WIDEST, Numbers, describe
from stepwell.dialects.loop.fusion.driver import fuse_with_readers
from stepwell.dialects.loop.fusion.moves import Summary, digits_in, flat_position, volume
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, nests_by_segment
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Bind, ScalarBuilder

FEWEST_TERMS = 2048
"""With fewer terms in a sum on average, the passes over the buffer cost more than is saved."""


def fuse_crossed_chains(program: Program) -> None:
    finishing = []
    for nests, _ in nests_by_segment(program):
        for guest in [nest for nest in nests if any(stage.unordered for stage in nest.body.find(Stage))]:
            if (summed := _worth_scattering(Summary(guest), program)) and _join_a_host(summed, nests):
                finishing.append(guest)
    if finishing:
        fuse_with_readers(program, finishing)


def _worth_scattering(nest: Summary, program: Program) -> Contraction | None:
    """Its columns become the rows of a tile, so they must fill two warpgroups. TMA adds the tile."""
    products = reusing_contractions(nest.stages)
    if len(products) < 2:
        return None
    if not (last := products[-1]).is_product or not last.stage.unordered or last.stage.stop:
        return None
    columns, terms = (volume(axes) for axes in (last.own_axes(1), last.stage.reduce))
    fills_a_tile = isinstance(columns, int) and round_up(columns, 32) == WIDEST
    is_long = program.hint(terms) >= FEWEST_TERMS * (2 if last.stage.mask else 1)
    is_aligned = is_multiple(last.own_axes(0)[-1].size * last.stage.result.dtype.bytes, 16)
    return last if fills_a_tile and is_long and is_aligned and not last.stage.body.find(Bind) else None


def _join_a_host(summed: Contraction, nests: list[Nest]) -> bool:
    guest = next(summed.stage.ancestors())
    assert isinstance(guest, Nest)
    reads, position = Summary(guest).reads, nests.index(guest)
    for n, nest in sorted(enumerate(nests), key=lambda pair: abs(pair[0] - position))[1:]:
        host = Summary(nest)
        if len(reads & host.reads) < 2 or not (match := _crossing(summed, host)):
            continue
        # The host runs first, at the earlier of their two places.
        passed = map(Summary, nests[min(n, position) : max(n, position) + 1])
        if any(
            other.writes & host.reads
            or (other.nest is not nest and host.writes & {*other.reads, *other.writes})
            for other in passed
        ):
            return False
        remark("fused", nest, guest)
        if position < n:
            nests.insert(position, Builder.ahead_of(guest).insert(nests.pop(n)))
        _scatter(summed, *match, nest)
        return True
    return False


def _crossing(
    summed: Contraction, host: Summary
) -> tuple[dict[Symbol, Index], dict[Value, Value], Stage] | None:
    """The host's axes and values that stand for the guest's, and its product that crosses the guest's."""
    products, guest = reusing_contractions(host.stages), summed.stage
    if len(products) < 3 or not products[-1].is_product or (stage := products[-1].stage).stop:
        return None
    ours = [summed.own_axes(0)[-1], *summed.own_axes(1), *guest.reduce]
    theirs = [*stage.reduce[-1:], *products[-1].own_axes(1), *products[-1].own_axes(0)]
    batch, their_batch = (
        [a for a in s.declared if a not in own] for s, own in ((guest, ours), (stage, theirs))
    )
    if [axis.size for axis in ours] != [axis.size for axis in theirs] or volume(batch) != volume(their_batch):
        return None
    axes = digits_in(flat_position(their_batch), batch) | dict(zip(ours, theirs, strict=True))
    numbers: Numbers = {}
    known = {describe(other, numbers, {}): other for other in host.stages}
    twins: dict[Value, Value] = {}
    for each in stages_behind(guest.body):
        alike = (other for other in host.stages if _extents(other.reduce) == _extents(each.reduce))
        guesses = (axes | dict(zip(each.reduce, other.reduce, strict=True)) for other in alike)
        found = next(filter(None, (known.get(describe(each, numbers, guess)) for guess in guesses)), None)
        if found and found.results:
            twins[each.result] = found.result
    is_known = all(read.source in twins for read in guest.body.find(Read))
    return (axes, twins, stage) if is_known and substituted(guest.mask, axes) == stage.mask else None


def _extents(axes: Sequence[Symbol]) -> list[Index]:
    return [axis.size for axis in axes]


def _scatter(
    summed: Contraction, axes: dict[Symbol, Index], values: dict[Value, Value], host: Stage, nest: Nest
) -> None:
    """The buffer's rows lie along the host's steps, where its threads hold neighbours."""
    stage, along, before = summed.stage, summed.own_axes(0)[-1], Builder.ahead_of(nest)
    index = (*(axis for axis in stage.parallel if axis is not along), along)
    buffer = before.emit(Alloc(Tensor(stage.result.dtype, tuple(_extents(index))).contiguous()))
    b = ScalarBuilder(Block())
    b.insert(Store(buffer, index, b.constant(0, buffer.dtype)))
    before.insert(Nest(Block())).body.insert(Stage(b.block, index))

    b = ScalarBuilder(Block())
    for op in stage.body:
        if not isinstance(op, Yield):
            b.insert(op.clone(values, axes))
    # The loaded factor comes first, and so supplies the rows.
    term = b.apply("mul", *(b.widen(values[factor.value]) for factor in reversed(summed.factors)))
    b.insert(Store(buffer, substituted(index, axes), term, Combiner.ADD, mask=host.mask))
    nest.body.insert(Stage(b.block, tuple(host.declared)))
    remove_dead_stages(nest.body)

    for op in reversed(list(stage.body)):
        op.erase()
    stage.body.insert(Yield((stage.body.insert(Load(buffer, index)).result,)))
    stage.update(reduce=(), combiner=None, mask=(), unordered=False)
    assert stage.parent is not None
    remove_dead_stages(stage.parent)
