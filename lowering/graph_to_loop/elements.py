"""Building nests, and the scalar code for one element of a graph value."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepwell.dialects.core.ancestry import lowering
from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, is_within, maximum, minimum, symbols_of
from stepwell.dialects.core.ir import Block, Value, Yield
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.types import DType, Shape, Tile
from stepwell.dialects.graph.algebra import Matmul, MatrixProduct
from stepwell.dialects.graph.movement import Concat, Gather, Indexing, Iota, Pad, View
from stepwell.dialects.loop.ops import Load, Read, Stage, Store
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Apply, Bind, Constant, Elementwise, IndexValue, Masked, ScalarBuilder


def axes_in(index: Sequence[Index]) -> tuple[Symbol, ...]:
    symbols = (symbol for position in index for symbol in sorted(symbols_of(position), key=str))
    return tuple(dict.fromkeys(axis for axis in symbols if axis.limit is not None))


_ON_INDICES: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": minimum,
    "max": maximum,
}
_LARGEST_CONSTANT = 2**32
"""Integers wrap around and indices do not, so these stay far from overflowing."""


def _as_index(value: Value) -> Index | None:
    """An integer that follows from the position alone, such as a clamped distance."""
    match value.op:
        case IndexValue(index):
            return index
        case Constant(int(number)) if abs(number) < _LARGEST_CONSTANT:
            return number
        case Apply((x, y), function) if function in _ON_INDICES:
            left, right = _as_index(x), _as_index(y)
            return None if left is None or right is None else _ON_INDICES[function](left, right)
    return None


class NestBuilder:
    def __init__(
        self,
        buffers: Mapping[Value, Value],
        taken_names: set[str],
        hint: Callable[[Index], int],
        on_gpu: bool,
    ) -> None:
        self.body = Block()
        self.buffers, self.hint, self.on_gpu = buffers, hint, on_gpu
        self.taken_names = set(taken_names)
        self.products: dict[tuple[Value, Shape], Value] = {}

    def axes(self, shape: Sequence[Index], stem: str = "i") -> Shape:
        """An index that runs over `shape`. A dimension of size 1 needs no axis."""
        return tuple(0 if size == 1 else self.axis(size, stem) for size in shape)

    def axis(self, size: Index, stem: str) -> Symbol:
        return fresh_symbol(stem, size, self.taken_names)

    def stage(
        self, parallel: Sequence[Index], compute: Callable[["Body"], Value | None], **attributes: Any
    ) -> Stage:
        body = Body(self)
        if (value := compute(body)) is not None:
            body.insert(Yield((value,)))
        return self.body.insert(Stage(body.block, axes_in(parallel), **attributes))

    def map(self, parallel: Sequence[Index], compute: Callable[["Body"], Value]) -> Value:
        return self.stage(parallel, compute).result

    def reduce(
        self,
        combiner: Combiner,
        parallel: Sequence[Index],
        over: Sequence[Index],
        compute: Callable[["Body"], Value],
        **attributes: Any,
    ) -> Value:
        if not (axes := axes_in(over)):
            return self.map(parallel, lambda b: b.combined_alone(combiner, compute(b)))
        return self.stage(parallel, compute, reduce=axes, combiner=combiner, **attributes).result

    def product(self, op: MatrixProduct, index: Shape, k: Sequence[Index] = (), **attributes: Any) -> Value:
        """The stage that has the product's element at `index`."""
        *batch, i, j = index
        (step,) = k or self.axes(op.a.shape[-1:], "k")

        def term(b: Body) -> Value:
            factors = b.element(op.a, (*batch, i, step)), b.element(op.b, (*batch, step, j))
            return b.apply("mul", *(b.cast(x, op.result.dtype) for x in factors))

        if (op.result, index) not in self.products:
            self.products[op.result, index] = self.reduce(Combiner.ADD, index, [step], term, **attributes)
        return self.products[op.result, index]

    def store(self, buffer: Value, index: Sequence[Index], result: Value) -> None:
        """Stores stand in stages of their own, so that fusion can read `result` and drop the store."""

        def sink(body: Body) -> None:
            body.insert(Store(buffer, tuple(index), body.read(result)))

        self.stage(index, sink)


class Body(ScalarBuilder):
    """Builds the body of one stage."""

    def __init__(self, nest: NestBuilder) -> None:
        super().__init__(Block())
        self.nest = nest
        self.known: dict[tuple[Value, Shape, Mask], Value] = {}

    def read(self, result: Value) -> Value:
        return self.emit(Read(result))

    def index(self, index: Index) -> Value:
        return self.emit(IndexValue(index, Tile(DType.I64)))

    def times(self, left: Value, right: Value) -> Value:
        return self.apply("mul", self.widen(left), self.widen(right))

    def element(self, value: Value, index: Sequence[Index], mask: Mask = ()) -> Value:
        """`value[index]`. Where `mask` fails the index may be out of range, and the result is anything."""
        key = (value, tuple(index), mask)
        if key not in self.known:
            with lowering(None if value in self.nest.buffers else value.op):
                self.known[key] = self._compute(*key)
        return self.known[key]

    def _compute(self, value: Value, index: Shape, mask: Mask) -> Value:
        if 0 in value.shape:
            return self.constant(0, value.dtype)
        if value in self.nest.buffers:
            return self.emit(Load(self.nest.buffers[value], index, mask=mask))
        match op := value.op:
            case View(x):
                return self.element(x, op.source_index(index), mask)
            case Constant(number):
                return self.constant(number, value.dtype)
            case IndexValue(size):
                return self.emit(IndexValue(size, Tile(value.dtype)))
            case Iota(dim):
                return self.index(index[dim])
            case Elementwise():
                operands = {
                    x: self.element(x, index if x.rank else (), mask if x.rank else ()) for x in op.operands
                }
                return self.emit(op.clone(operands))
            case Pad(x, dim, start, _, step, fill):
                otherwise = self.constant(fill, x.dtype)
                return self._placed(x, dim, index[dim] - start, step, index, mask, otherwise)
            case Concat(parts, dim):
                joined, position = self.constant(0, value.dtype), index[dim]
                if dim == value.rank - 1 and all(part.shape[dim] == 1 for part in parts):
                    return self._interleaved(parts, index, mask)
                for part in parts:
                    joined = self._placed(part, dim, position, 1, index, mask, joined)
                    position -= part.shape[dim]
                return joined
            case Gather(x):
                return self.element(x, self.picked(op, index, mask), mask)
            case Matmul():
                return self.read(self.nest.product(op, index))
        raise AssertionError(f"{value} has no buffer")

    def _placed(
        self, x: Value, dim: int, distance: Index, step: int, index: Shape, mask: Mask, otherwise: Value
    ) -> Value:
        """The element of `x` that lies `distance` from its start along `dim`, if there is one."""
        inside = needed([Bound(distance // step, x.shape[dim]), Bound(distance % step, 1)])
        element = self.element(x, (*index[:dim], distance // step, *index[dim + 1 :]), needed(mask + inside))
        return self.emit(Masked(element, otherwise, Tile(x.dtype), inside))

    def _interleaved(self, parts: Sequence[Value], index: Shape, mask: Mask) -> Value:
        """Neighbours read every part anyway. Without masks of their own, the parts share their loads."""
        *row, position = index
        if isinstance(position, int) and 0 <= position < len(parts):
            return self.element(parts[position], (*row, 0), mask)
        *others, joined = (self.element(part, (*row, 0), mask) for part in parts)
        for n, element in reversed(list(enumerate(others))):
            joined = self.emit(Masked(element, joined, Tile(joined.dtype), needed([Bound(position, n + 1)])))
        return joined

    def picked(self, op: Indexing, index: Shape, mask: Mask = ()) -> Shape:
        """The index into `op.x` for one point of the op's domain."""
        indices = iter(op.indices)
        picked: list[Index] = []
        for dim, size in zip(op.dims, op.x.shape, strict=True):
            if dim is None:
                position = self.element(next(indices), index, mask)
                # A scatter keeps its bind, by which schedulers know that its stores may collide.
                known = _as_index(position) if isinstance(op, Gather) else None
                if known is None or not is_within(known, size):
                    known = self.insert(Bind(position, self.nest.axis(size, "t"), mask)).symbol
                picked.append(known)
            else:
                picked.append(index[dim])
        return tuple(picked)
