"""Graph ops that move elements and compute nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import Array, convert
from stepwell.dialects.core.index import Index, evaluate, linear_offset, total
from stepwell.dialects.core.ir import Value, op
from stepwell.dialects.core.types import DType, Shape, Tensor, row_major_strides, unflatten
from stepwell.dialects.graph.ops import Sizes, TensorOp, concrete
from stepwell.dialects.scalar.functions import Combiner, Fault


@op("", "$x")
class View(TensorOp):
    """An op that is only a map from the result's indices to those of `x`."""

    x: Value

    def source_index(self, index: Sequence[Index]) -> Shape:
        raise NotImplementedError


@op("graph.transpose")
class Transpose(View):
    perm: tuple[int, ...]

    def infer(self) -> Tensor:
        self.require(sorted(self.perm) == list(range(self.x.rank)), "perm must list each dimension once")
        return self.x.tensor.with_shape([self.x.shape[dim] for dim in self.perm])

    def source_index(self, index: Sequence[Index]) -> Shape:
        return tuple(index[self.perm.index(dim)] for dim in range(len(index)))

    def result_index(self, index: Sequence[Index]) -> Shape:
        return tuple(index[dim] for dim in self.perm)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return operands[0].transpose(self.perm)


def _reshaped(index: Sequence[Index], shape: Shape, wanted: Shape) -> Shape:
    """Runs of dimensions with equal products map on their own, which keeps divisions few."""
    strides, wanted_strides = row_major_strides(shape), row_major_strides(wanted)
    mapped: list[Index] = []
    start = 0
    for end in range(1, len(wanted) + 1):
        cuts = [
            cut for cut in range(start + 1, len(shape) + 1) if strides[cut - 1] == wanted_strides[end - 1]
        ]
        if cuts or end == len(wanted):
            stop = len(shape) if end == len(wanted) else cuts[0]
            offset = linear_offset(index[start:stop], row_major_strides(shape[start:stop]))
            mapped += unflatten(offset, wanted[len(mapped) : end])
            start = stop
    return tuple(mapped)


@op("graph.reshape")
class Reshape(View):
    """The same elements in row-major order."""

    type: Tensor

    def infer(self) -> Tensor:
        counts = self.x.tensor.numel, self.type.numel
        self.require(counts[0] == counts[1] or not all(isinstance(n, int) for n in counts), "loses elements")
        return self.x.tensor.with_shape(self.type.shape)

    def source_index(self, index: Sequence[Index]) -> Shape:
        return _reshaped(index, self.type.shape, self.x.shape)

    def result_index(self, index: Sequence[Index]) -> Shape:
        return _reshaped(index, self.x.shape, self.type.shape)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return operands[0].reshape(concrete(self.type.shape, sizes))


@op("graph.broadcast")
class Broadcast(View):
    """Repeats `x` along new leading dimensions, and along those of size 1."""

    type: Tensor

    def infer(self) -> Tensor:
        pairs = zip(reversed(self.x.shape), reversed(self.type.shape), strict=False)
        fits = self.x.rank <= len(self.type.shape) and all(size in (1, wanted) for size, wanted in pairs)
        self.require(fits, f"{self.x.type} does not broadcast to {self.type}")
        return self.x.tensor.with_shape(self.type.shape)

    def source_index(self, index: Sequence[Index]) -> Shape:
        trailing = index[len(index) - self.x.rank :]
        return tuple(0 if size == 1 else i for i, size in zip(trailing, self.x.shape, strict=True))

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], concrete(self.type.shape, sizes))


@op("graph.slice")
class Slice(View):
    """Replaces dimension `dim` with `shape`. That dimension is read at `start + sum(steps * index)`.

    One new dimension makes a slice, or with a negative step a flip. None selects, and two make windows.
    """

    dim: int
    start: Index
    shape: tuple[Index, ...]
    steps: tuple[Index, ...]

    def infer(self) -> Tensor:
        self.require_dims([self.dim], self.x.rank)
        self.require(len(self.shape) == len(self.steps), "needs a step for each size")
        return self.x.tensor.with_shape(self.x.shape[: self.dim] + self.shape + self.x.shape[self.dim + 1 :])

    def source_index(self, index: Sequence[Index]) -> Shape:
        end = self.dim + len(self.shape)
        moved = total(i * step for i, step in zip(index[self.dim : end], self.steps, strict=True))
        return (*index[: self.dim], self.start + moved, *index[end:])

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        positions = np.full((), evaluate(self.start, sizes))
        for size, step in zip(concrete(self.shape, sizes), concrete(self.steps, sizes), strict=True):
            positions = np.add.outer(positions, np.arange(size) * step)
        return np.asarray(operands[0].take(positions, self.dim))


@op("graph.iota")
class Iota(TensorOp):
    """Each element's position along `dim`."""

    dim: int
    type: Tensor

    def infer(self) -> Tensor:
        self.require_dims([self.dim], len(self.type.shape))
        self.require(self.type.dtype is DType.I64, "gives i64")
        return self.type

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return np.indices(concrete(self.type.shape, sizes), sparse=True)[self.dim]


@op("graph.pad")
class Pad(TensorOp):
    """Element `i` of `x` lands at `start + step*i` along `dim`, whose new size is `size`.

    The rest is `fill`. Elements that land outside are dropped.
    """

    x: Value
    dim: int
    start: Index
    size: Index
    step: int = 1
    fill: int | float = 0

    def infer(self) -> Tensor:
        self.require_dims([self.dim], self.x.rank)
        self.require(self.step > 0, "its step must be positive")
        return self.x.tensor.with_shape((*self.x.shape[: self.dim], self.size, *self.x.shape[self.dim + 1 :]))

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        (x,) = operands
        padded = np.full(concrete(self.result.shape, sizes), convert(self.fill, self.x.dtype))
        positions = evaluate(self.start, sizes) + self.step * np.arange(x.shape[self.dim])
        inside = (positions >= 0) & (positions < padded.shape[self.dim])
        np.moveaxis(padded, self.dim, 0)[positions[inside]] = np.moveaxis(x, self.dim, 0)[inside]
        return padded


@op("graph.concat")
class Concat(TensorOp):
    parts: tuple[Value, ...]
    dim: int

    def infer(self) -> Tensor:
        self.require(self.parts, "needs a part")
        self.require_dims([self.dim], self.parts[0].rank)
        others = {(part.dtype, part.shape[: self.dim], part.shape[self.dim + 1 :]) for part in self.parts}
        self.require(len(others) == 1, "its parts may differ only along dim")
        ((_, before, after),) = others
        return self.parts[0].tensor.with_shape(
            (*before, total(p.shape[self.dim] for p in self.parts), *after)
        )

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return np.concatenate(operands, self.dim)


@op("")
class Indexing(TensorOp):
    """Picks one element of `x` for each point of a domain, which is the shape of the `indices`.

    `dims` has an entry for each dimension of `x`: the dimension of the domain that it follows, or none
    if the next of `indices` says where. An index that is negative or too large is a fault.
    """

    x: Value
    indices: tuple[Value, ...]
    dims: tuple[int | None, ...]

    @property
    def domain(self) -> Shape:
        self.require(
            self.indices and self.dims.count(None) == len(self.indices), "needs an index for each none"
        )
        self.require(len(self.dims) == self.x.rank, "dims needs an entry for each dimension")
        shape = self.indices[0].shape
        self.require(
            all(i.shape == shape and i.dtype is DType.I64 for i in self.indices),
            "needs i64 indices of one shape",
        )
        self.require_dims([dim for dim in self.dims if dim is not None], len(shape))
        return shape

    def picked(self, x: Array, indices: Sequence[Array]) -> tuple[Any, ...]:
        positions, remaining = np.indices(indices[0].shape), iter(indices)
        picked = tuple(next(remaining) if dim is None else positions[dim] for dim in self.dims)
        if any(np.any((index < 0) | (index >= size)) for index, size in zip(picked, x.shape, strict=True)):
            raise Fault.INDEX.error()
        return picked


@op("graph.gather", "$x[$indices]")
class Gather(Indexing):
    def infer(self) -> Tensor:
        return self.x.tensor.with_shape(self.domain)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        x, *indices = operands
        return np.asarray(x[self.picked(x, indices)])


@op("graph.scatter", "$x[$indices], $updates")
class Scatter(Indexing):
    """`x` with the picked elements replaced by `updates`, or combined with them.

    If one element is replaced twice, either update may stay.
    """

    updates: Value
    combiner: Combiner | None = None

    def infer(self) -> Tensor:
        self.require((self.updates.dtype, self.updates.shape) == (self.x.dtype, self.domain), "bad updates")
        self.require(
            not (self.combiner and self.x.dtype.is_narrow), "combines narrow floats only once widened"
        )
        return self.x.tensor.with_shape(self.x.shape)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        x, *indices, updates = operands
        scattered = x.copy()
        if self.combiner:
            self.combiner.ufunc.at(scattered, self.picked(x, indices), updates)
        else:
            scattered[self.picked(x, indices)] = updates
        return scattered
