"""Computing a stored value again in its readers, where they load what it follows from anyway.

A gradient behind an activation is the usual case: the kernels of a norm's backward pass read the norm's
input, and so can mask the gradient themselves. What was stored before fusion could not know that.
"""

from collections.abc import Iterable
from typing import NamedTuple

from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Block, Builder, Value, Yield
from stepwell.dialects.core.remarks import Estimate, Unit, remark
from stepwell.dialects.host.ops import Program, storage_of
from stepwell.dialects.loop.analysis import stages_behind
from stepwell.dialects.loop.costs import Timing
from stepwell.dialects.loop.dead_code import remove_dead_stages, remove_dead_stores
from stepwell.dialects.loop.fusion.legality import MOST_BUFFERS, MOST_OPS, SMALL_KERNEL
from stepwell.dialects.loop.fusion.moves import Summary, digits_of, stage_of
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, is_private, nests_by_segment
from stepwell.dialects.scalar.ops import Bind, Check

NEGLIGIBLE = 8
"""A buffer with this many times fewer elements, such as a channel's mean, adds no traffic."""


class _Recipe(NamedTuple):
    """How the elements of a buffer come about."""

    store: Store
    stages: list[Stage]
    """The last gives the element."""
    start: Stage | None
    """A result that cannot be computed again, such as a product's. The buffer then holds that instead."""

    @property
    def loads(self) -> list[Load]:
        return [load for stage in self.stages for load in stage.body.find(Load)]


def recompute_in_readers(program: Program, timing: Timing) -> None:
    for nests, _ in list(nests_by_segment(program)):
        for nest in nests:
            for buffer in [store.buffer for store in nest.body.find(Store)]:
                if is_private(buffer) and program.hint(buffer.tensor.numel) > SMALL_KERNEL:
                    recipe = _recipe(nest, buffer)
                    if recipe and (readers := _readers(recipe, nests[nests.index(nest) :], program)):
                        _recompute_if_faster(nest, readers, buffer, timing)
    remove_dead_stores(program)


def _recipe(nest: Nest, buffer: Value) -> _Recipe | None:
    store, *others = (each for each in nest.body.find(Store) if each.buffer is buffer)
    read, domain = store.x.defined_by(Read), stage_of(store).parallel
    if others or not read or store.mask or store.combiner or not digits_of(store.offset, domain, buffer):
        return None
    behind = stages_behind([read])
    late = [s for s in behind if any(each.combiner for each in (s, *stages_behind(s.body)))]
    fitting = (s for s in late if s.result.dtype is buffer.dtype and set(s.kept) == set(domain))
    start = next(fitting, None)
    given = [start, *stages_behind(start.body)] if start else []
    stages = [stage for stage in behind if stage not in given]
    sources = {op.stage for stage in stages for op in stage.body.find(Read)}
    if not stages or not sources <= {start, *stages} or any(stage.combiner for stage in stages):
        return None
    checks = any(isinstance(op, Bind | Check) for stage in stages for op in stage.body)
    return None if checks else _Recipe(store, stages, start)


def _readers(recipe: _Recipe, nests: list[Nest], program: Program) -> list[Nest]:
    """The nests that read the buffer, if none would read more than it does. `nests` start with its writer."""
    buffer = recipe.store.buffer
    loads = [user for user in buffer.users if user is not recipe.store]
    owners = {next(stage_of(load).ancestors()) for load in loads if isinstance(load, Load | Store)}
    readers = [nest for nest in nests[1:] if nest in owners]
    if not readers or len(readers) < len(owners) or not all(map(_is_plain, loads)):
        return []

    def size(buffers: Iterable[Value]) -> int:
        return sum(program.hint(each.tensor.numel) * each.dtype.bytes for each in buffers)

    least = program.hint(buffer.tensor.numel) / NEGLIGIBLE
    large = [load for load in recipe.loads if program.hint(load.buffer.tensor.numel) >= least]
    if any(load.offset != recipe.store.offset for load in large) or (recipe.start and not large):
        return []
    sources = {storage_of(load.buffer) for load in recipe.loads}
    ops = sum(len(list(s.body)) for s in recipe.stages)
    for reader in map(Summary, readers):
        more = size({storage_of(load.buffer) for load in large} - reader.reads)
        is_long = len(reader.ops) + ops * len(loads) > MOST_OPS
        is_long |= len(sources | reader.reads | reader.writes) > MOST_BUFFERS
        if reader.contracts or is_long or more > (0 if recipe.start else size([buffer])):
            return []
    between = nests[: nests.index(readers[-1]) + 1]
    written = {storage_of(store.buffer) for nest in between for store in nest.body.find(Store)}
    return [] if written & sources else readers


def _is_plain(op: object) -> bool:
    """Whether it loads each element once."""
    return (
        isinstance(op, Load) and not op.mask and bool(digits_of(op.offset, stage_of(op).declared, op.buffer))
    )


def _recompute_if_faster(writer: Nest, readers: list[Nest], buffer: Value, timing: Timing) -> None:
    def cycles(nests: list[Nest]) -> float:
        """A long reduction has yet to be split."""
        return sum(timing(nest).cycles_if_spread for nest in nests if nest.body.first)

    nests = [writer, *readers]
    trials = [Builder.ahead_of(nest).insert(nest.clone({})) for nest in nests]
    _recompute(trials[0], trials[1:], buffer)
    stored, again = cycles(nests), cycles(trials)
    for trial in trials:
        trial.erase()
    estimates = {"stored": Estimate(stored, Unit.CYCLES), "computed again": Estimate(again, Unit.CYCLES)}
    remark("weighed", writer, reason="the readers of a result could compute it again", estimates=estimates)
    if again < stored:
        _recompute(writer, readers, buffer)


def _recompute(writer: Nest, readers: list[Nest], buffer: Value) -> None:
    recipe = _recipe(writer, buffer)
    assert recipe is not None
    store = recipe.store
    digits = digits_of(store.offset, stage_of(store).parallel, buffer) or {}
    for reader in readers:
        computed: dict[Index, Value] = {}
        for load in [each for each in reader.body.find(Load) if each.buffer is buffer]:
            if load.offset not in computed:
                axes = {axis: load.offset // stride % axis.size for axis, stride in digits.items()}
                stage = Stage(_computed_at(load, recipe, axes), tuple(stage_of(load).declared))
                computed[load.offset] = Builder.ahead_of(stage_of(load)).insert(stage).result
            load.replace_with(Builder.ahead_of(load).emit(Read(computed[load.offset])))
    if recipe.start:
        store.update(x=Builder.ahead_of(store).emit(Read(recipe.start.result)))
    else:
        store.erase()
    remove_dead_stages(writer.body)


def _computed_at(load: Load, recipe: _Recipe, axes: dict[Symbol, Index]) -> Block:
    b, values = Builder(Block()), dict[Value, Value]()
    if recipe.start:
        values[recipe.start.result] = b.emit(load.clone({}))
    for stage in recipe.stages:
        for op in stage.body:
            if isinstance(op, Read):
                values[op.result] = values[op.source]
            elif isinstance(op, Yield):
                values[stage.result] = values[stage.value]
            else:
                b.insert(op.clone(values, axes))
    b.insert(Yield((values[recipe.stages[-1].result],)))
    return b.block
