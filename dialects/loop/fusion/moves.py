"""Lining the axes of two nests up, and joining them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    constant_part,
    fresh_symbol,
    highest,
    is_less,
    lowest,
    product,
    recombine,
    stride_along,
    substitute,
)
from stepwell.dialects.core.ir import Builder, Value, substituted
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.host.ops import storage_of
from stepwell.dialects.loop.analysis import (
    Contraction,
    reusing_contractions,
    symbols_used,
)
from stepwell.dialects.loop.ops import Access, Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.scalar.ops import Bind, Check

MOST_PRODUCTS = 3


class Refusal(Exception):
    """Says why two nests stay apart."""


def _has_windows(contraction: Contraction) -> bool:
    """Whether the factor that has all the axes still reads its elements several times."""
    stage = contraction.stage
    points = product(axis.size for axis in stage.declared)
    loads = [load for load in stage.body.find(Load) if set(stage.declared) <= symbols_used(load)]
    wholes = [parts * points for parts in range(1, MOST_PRODUCTS + 1)]  # A gate reads a matrix in parts.
    return any(load.buffer.tensor.numel not in wholes for load in loads)


class Summary:
    """What fusion needs to know of a nest, as it is now."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.stages = stages_of(nest.body)
        self.ops = [op for stage in self.stages for op in stage.body]
        self.loads = [op for op in self.ops if isinstance(op, Load)]
        self.stores = [op for op in self.ops if isinstance(op, Store)]
        self.reads = dict.fromkeys(storage_of(load.buffer) for load in self.loads).keys()
        self.writes = dict.fromkeys(storage_of(store.buffer) for store in self.stores).keys()
        self.axes = tuple(dict.fromkeys(axis for stage in self.stages for axis in stage.declared))
        self.is_pointwise = all(not s.combiner and len(s.parallel) == len(self.axes) for s in self.stages)

    @property
    def is_total(self) -> bool:
        """Whether it reduces, and all that it stores are single numbers."""
        return bool(self.axes) and not any(stage.parallel for stage in self.stages)

    @property
    def scans(self) -> bool:
        return any(stage.scan for stage in self.stages)

    @cached_property
    def contracts(self) -> bool:
        return bool(reusing_contractions(self.stages))

    @cached_property
    def streams(self) -> bool:
        """Whether no contraction reuses more than a vector, so that all its sums are ordinary reductions."""
        return not any(found.is_product or _has_windows(found) for found in reusing_contractions(self.stages))

    @property
    def multiplies_a_vector(self) -> bool:
        return self.contracts and self.streams


@dataclass(frozen=True)
class Move:
    """One nest's axes in terms of the other's."""

    nest: Summary
    axes: Mapping[Symbol, Index]
    domain: tuple[Symbol, ...] | None = None
    """If given, the axes that every stage of the nest runs over afterwards, beside the `inner` ones."""
    inner: tuple[Symbol, ...] = ()
    """The nest's axes that stay axes all the same."""
    mask: Mask = ()
    """Which points of the domain are the nest's."""

    def offset(self, access: Access) -> Index:
        moved = stage_of(access).parent is self.nest.nest.body
        return recombine(substitute(access.offset, self.axes)) if moved else access.offset

    def axes_of(self, stage: Stage) -> tuple[tuple[Symbol, ...], tuple[Symbol, ...]]:
        """The stage's parallel and reduce axes after the move."""
        if stage.parent is not self.nest.nest.body:
            return stage.parallel, stage.reduce
        if self.domain is not None:
            kept = tuple(axis for axis in stage.parallel if axis in self.inner)
            return self.domain + substituted(kept, self.axes), substituted(stage.reduce, self.axes)
        return substituted(stage.parallel, self.axes), substituted(stage.reduce, self.axes)


def stage_of(access: Access) -> Stage:
    stage = next(access.ancestors())
    assert isinstance(stage, Stage)
    return stage


def digits_of(offset: Index, axes: Sequence[Symbol], buffer: Value) -> dict[Symbol, Index] | None:
    """Each axis's stride, if `offset` is a mixed-radix number in the axes that reaches every element once."""
    strides = {axis: stride_along(offset, axis) for axis in axes}
    digits: dict[Symbol, Index] = {}
    reached: Index = 1
    while axis := next((a for a in axes if a not in digits and strides[a] == reached), None):
        digits[axis] = reached
        reached *= axis.size
    exact = sum(axis * stride for axis, stride in digits.items()) == offset
    return digits if exact and len(digits) == len(axes) and reached == buffer.tensor.numel else None


def moves_between(first: Summary, second: Summary, links: list[tuple[Store, Load]]) -> list[Move]:
    """The ways to line the nests up, best first. Across a reshape, one adopts the other's axes."""
    moves = [matching_axes(first, second, links)]
    for store, load in links[:1]:
        moves += [adopting(second, load, store), adopting(first, store, load)]
        if first.multiplies_a_vector:
            moves.append(_adopting_a_slice(second, load, store))
    return [move for move in moves if move]


def matching_axes(first: Summary, second: Summary, links: Sequence[tuple[Access, Load]]) -> Move | None:
    matched: dict[Symbol, Index] = {}
    for store, load in links:
        for theirs in stage_of(store).declared:
            size_and_stride = (theirs.size, stride_along(store.offset, theirs))
            matched |= {
                a: theirs for a in second.axes if (a.size, stride_along(load.offset, a)) == size_and_stride
            }
    for axis in second.axes:
        spare = (a for a in first.axes if a.size == axis.size and a not in matched.values() and first.streams)
        if axis not in matched:
            if (theirs_too := next(spare, None)) is None:
                return None
            matched[axis] = theirs_too
    return Move(second, matched) if len(set(matched.values())) == len(matched) else None


def adopting(mover: Summary, own: Access, other: Access) -> Move | None:
    domain = tuple(stage_of(other).declared)
    digits = digits_of(own.offset, mover.axes, own.buffer)
    if not mover.is_pointwise or digits is None or digits_of(other.offset, domain, other.buffer) is None:
        return None
    return Move(mover, {axis: other.offset // stride % axis.size for axis, stride in digits.items()}, domain)


def _adopting_a_slice(mover: Summary, load: Load, store: Store) -> Move | None:
    """As the keys' part of a projection to queries, keys and values goes to its cache."""
    start = constant_part(load.offset)
    axes = sorted(mover.axes, key=lambda axis: -lowest(stride_along(load.offset, axis) or 0))
    if not mover.is_pointwise or mover.nest.body.find(Check):
        return None
    return within(mover, axes, store.offset - start, stage_of(store).parallel)


def adopting_a_box(mover: Summary, load: Load, store: Store) -> Move | None:
    """The mover reads the start of each of the buffer's rows, forwards or backwards."""
    mirrored = {a: a.size - 1 - a for a in mover.axes if highest(stride_along(load.offset, a) or 0) < 0}
    strides = {axis: stride_along(substitute(load.offset, mirrored), axis) or 0 for axis in mover.axes}
    axes, rest, digits = sorted(mover.axes, key=lambda axis: -lowest(strides[axis])), store.offset, {}
    are_apart = all(is_less(b.size * strides[b], strides[a] + 1) for a, b in pairwise(axes))
    if mover.nest.body.find(Check) or not are_apart or min(map(lowest, strides.values()), default=0) < 1:
        return None
    for axis in axes:
        digits[axis], rest = rest // strides[axis], rest % strides[axis]
    mask = needed(Bound(digit, axis.size) for axis, digit in digits.items())
    moved = {axis: substitute(mirrored.get(axis, axis), digits) for axis in axes}
    return Move(mover, moved, stage_of(store).parallel, mask=mask)


def within(mover: Summary, axes: Sequence[Symbol], position: Index, domain: tuple[Symbol, ...]) -> Move:
    """The axes become the digits of a position in the domain, wherever they reach that."""
    return Move(mover, digits_in(position, axes), domain, mask=needed([Bound(position, volume(axes))]))


def volume(axes: Iterable[Symbol]) -> Index:
    return product(axis.size for axis in axes)


def flat_position(axes: Sequence[Symbol]) -> Index:
    return sum(axis * volume(axes[n + 1 :]) for n, axis in enumerate(axes))


def digits_in(position: Index, axes: Sequence[Symbol]) -> dict[Symbol, Index]:
    """The first axis is the slowest, and takes all that is left."""
    digits = {axis: position // volume(axes[n + 1 :]) for n, axis in enumerate(axes)}
    return {axis: digit if axis is axes[0] else digit % axis.size for axis, digit in digits.items()}


def merge(first: Summary, second: Summary, move: Move) -> None:
    """Move the stages of `second` into `first`, where they read its results and not its buffers."""
    staying = first if move.nest is second else second
    taken = {symbol.name for op in (*staying.stages, *staying.ops) for symbol in op.declared}
    symbols = dict(move.axes) | {
        s: fresh_symbol("t", s.limit, taken) for op in move.nest.ops for s in op.declared
    }
    values: dict[Value, Value] = {}
    for stage in move.nest.stages:
        stage.parallel, parallel = (), move.axes_of(stage)[0]
        moved = move.nest.nest.body.insert(stage.clone(values, symbols))
        moved.run_over(parallel)
        for op in moved.body:
            if isinstance(op, Access | Bind):
                op.mask += move.mask
    for stage in move.nest.stages:
        stage.erase()
    produced = {store.buffer: store.x.defined_by(Read) for store in first.nest.body.find(Store)}
    for load in second.nest.body.find(Load):
        if load.buffer in produced:
            read = produced[load.buffer]
            assert read is not None, "a whole buffer is always stored from a stage's result"
            load.replace_with(Builder.ahead_of(load).emit(Read(read.source)))
    for stage in stages_of(second.nest.body):
        first.nest.body.insert(stage)
    second.nest.erase()
