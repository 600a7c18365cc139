"""Builds graph ops, leaving out those that would change nothing."""

from collections.abc import Iterable, Sequence

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Shape
from stepwell.dialects.graph.algebra import Matmul, Reduce
from stepwell.dialects.graph.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import ScalarBuilder


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape` behind as many ones as it takes."""
    return (1,) * (rank - len(shape)) + shape


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    """What the shapes broadcast to. Sizes other than 1 are taken to agree."""
    listed = list(shapes)
    rank = max(map(len, listed))
    columns = zip(*(with_rank(shape, rank) for shape in listed), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _from_front(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IRError(f"a tensor of rank {rank} has no dimension {dim}")
    return dim % rank


class GraphBuilder(ScalarBuilder):
    def apply(self, function: str, *inputs: Value | int | float) -> Value:
        """A function of the scalar dialect. Tensors broadcast against each other, as in NumPy."""
        shape = joint_shape(x.shape for x in inputs if isinstance(x, Value))
        spread = (self.broadcast(x, shape) if isinstance(x, Value) and x.rank else x for x in inputs)
        return super().apply(function, *spread)

    def broadcast(self, x: Value, shape: Sequence[Index]) -> Value:
        """Repeats `x` along new leading dimensions, and along those of size 1."""
        if x.rank > len(shape):
            raise IRError(f"{x.type} does not broadcast to {list(shape)}")
        for dim, (size, wanted) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
            if size not in (1, wanted):
                if isinstance(size, int) and isinstance(wanted, int):
                    raise IRError(f"{x.type} does not broadcast to {list(shape)}")
                # Two expressions can be one size without the index algebra knowing. A slice renames it.
                x = self.slice(x, dim, 0, wanted)
        return x if x.shape == tuple(shape) else self.emit(Broadcast(x, x.tensor.with_shape(shape)))

    def reshape(self, x: Value, shape: Sequence[Index]) -> Value:
        """The same elements in row-major order. Every size must be given."""
        return x if x.shape == tuple(shape) else self.emit(Reshape(x, x.tensor.with_shape(shape)))

    def unsqueeze(self, x: Value, dim: int, count: int = 1) -> Value:
        """Inserts `count` dimensions of size 1 at `dim`."""
        dim = _from_front(dim, x.rank + 1)
        return self.reshape(x, x.shape[:dim] + (1,) * count + x.shape[dim:])

    def along(self, vector: Value, dim: int, rank: int) -> Value:
        """`vector`, shaped to broadcast along dimension `dim` of a tensor with `rank` dimensions."""
        return self.reshape(vector, (vector.tensor.numel,) + (1,) * (rank - dim - 1))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        """Dimension `n` of the result is dimension `perm[n]` of `x`."""
        perm = [_from_front(dim, x.rank) for dim in perm]
        return x if list(perm) == sorted(perm) else self.emit(Transpose(x, tuple(perm)))

    def swap(self, x: Value, first: int = -2, second: int = -1) -> Value:
        """Exchanges two dimensions."""
        perm = list(range(x.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.transpose(x, perm)

    def move_dim(self, x: Value, source: int, destination: int) -> Value:
        perm = [dim for dim in range(x.rank) if dim != source]
        perm.insert(destination, source)
        return self.transpose(x, perm)

    def slice(self, x: Value, dim: int, start: Index, size: Index, step: Index = 1) -> Value:
        """`size` elements along `dim`, from `start` on. They must all lie inside `x`."""
        dim = _from_front(dim, x.rank)
        if (start, size, step) == (0, x.shape[dim], 1):
            return x
        return self.emit(Slice(x, dim, start, (size,), (step,)))

    def select(self, x: Value, dim: int, position: Index) -> Value:
        """One position along `dim`, which is dropped."""
        return self.emit(Slice(x, _from_front(dim, x.rank), position, (), ()))

    def flip(self, x: Value, dim: int) -> Value:
        """Reverses the order along `dim`."""
        return x if x.shape[dim] == 1 else self.slice(x, dim, x.shape[dim] - 1, x.shape[dim], -1)

    def pad(self, x: Value, dim: int, start: Index, size: Index, step: int = 1, fill: float = 0) -> Value:
        """Widens `dim` to `size`. Element `i` lands at `start + step * i`, and the rest is `fill`."""
        dim = _from_front(dim, x.rank)
        if (start, size, step) == (0, x.shape[dim], 1):
            return x
        return self.emit(Pad(x, dim, start, size, step, fill))

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        """Joins tensors of one dtype along `dim`."""
        if len(parts) == 1:
            return parts[0]
        return self.emit(Concat(tuple(parts), _from_front(dim, parts[0].rank)))

    def reduce(self, combiner: Combiner, x: Value, dims: int | Iterable[int], keepdim: bool = True) -> Value:
        """Combines along `dims`, which stay with size 1 if `keepdim` is on. 16-bit floats give float32."""
        listed = {_from_front(dim, x.rank) for dim in ([dims] if isinstance(dims, int) else dims)}
        x, reduced = self.widen(x), tuple(sorted(dim for dim in listed if x.shape[dim] != 1))
        result = self.emit(Reduce(combiner, x, reduced)) if reduced else self.combined_alone(combiner, x)
        if keepdim:
            return result
        return self.reshape(result, [size for dim, size in enumerate(x.shape) if dim not in listed])

    def sum(self, x: Value, dims: int | Iterable[int], keepdim: bool = True) -> Value:
        """`reduce` with `Combiner.ADD`."""
        return self.reduce(Combiner.ADD, x, dims, keepdim)

    def matmul(self, left: Value, right: Value) -> Value:
        """The leading dimensions of `right` broadcast to those of `left`. 16-bit floats give float32."""
        right = self.broadcast(right, (*left.shape[:-2], left.shape[-1], right.shape[-1]))
        return self.emit(Matmul(left, right))
