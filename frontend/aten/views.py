"""Ops that rearrange elements. Whether eager shares memory for them is decided in `values/memory.py`."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

from stepwell.dialects.core.index import Index, ceil_div, highest, lowest, maximum, minimum
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import SIGNED, DType, Shape
from stepwell.dialects.graph.movement import Gather, Scatter, Slice
from stepwell.dialects.scalar.ops import Bitcast
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported, dim_of, static
from stepwell.frontend.aten.table import lowers


@lowers("alias", "detach", "detach_copy", "clone", "lift_fresh", "lift_fresh_copy", "prims:copy_strided")
@lowers("expand", "_to_copy", "prims:convert_element_type")
def same_values(b: OpBuilder, x: Operand) -> Value:
    """These only move, cast and broadcast to the result's type. `vmap` casts Python numbers too."""
    return x if isinstance(x, Value) else b.operand(x, b.dtype)


@lowers("copy")
def copy(b: OpBuilder, *, src: Value) -> Value:
    return b.reshape(src, src.shape[max(src.rank - len(b.shape), 0) :])


@lowers("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def reshape(b: OpBuilder, x: Value) -> Value:
    return b.reshape(x, b.shape)


@lowers("view.dtype")
def reinterpret(b: OpBuilder, x: Value) -> Value:
    """Between two widths, the first of the narrow elements is the low end of the wide one."""
    if DType.BOOL in (x.dtype, b.dtype):
        raise Unsupported("it reads the bytes of bools")
    source, target = x.dtype.bytes, b.dtype.bytes
    if source == target:
        return b.emit(Bitcast(x, b.dtype))
    bits, wide = b.emit(Bitcast(x, SIGNED[source])), SIGNED[max(source, target)]
    if source > target:
        shifts = b.cast(b.mul(b.iota(source // target), 8 * target), wide)
        bits = b.cast(b.apply("shr", b.unsqueeze(bits, x.rank), shifts), SIGNED[target])
    else:
        count, mask = target // source, 256**source - 1
        parts = b.apply("and", b.cast(b.reshape(bits, (*b.shape, count)), wide), mask)
        placed = (b.apply("shl", b.select(parts, x.rank, n), 8 * source * n) for n in range(count))
        bits = reduce(partial(b.apply, "or"), placed)
    return b.emit(Bitcast(b.reshape(bits, b.shape), b.dtype))


@lowers("as_strided")
def as_strided(b: OpBuilder, x: Value) -> Value:
    alias = b.memory.alias(b.node)
    if alias is None:
        raise Unsupported("its offset is not known")
    return alias


@lowers("permute")
def permute(b: OpBuilder, x: Value, dims: Sequence[int]) -> Value:
    return b.transpose(x, [dim_of(x, dim) for dim in dims])


@lowers("transpose.int", "t")
def transpose(b: OpBuilder, x: Value, first: int = 0, second: int = 1) -> Value:
    return b.swap(x, first, second) if x.rank > 1 else x


@lowers("flip")
def flip(b: OpBuilder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = b.flip(x, dim_of(x, dim))
    return x


def _from_front(position: Index, size: Index) -> Index:
    """A position that counts from the end if it is negative."""
    if lowest(position) >= 0:
        return position
    return position + size * (1 if highest(position) < 0 else minimum(maximum(-position, 0), 1))


def _slice_start(start: Index | None, size: Index) -> Index:
    return 0 if start is None else maximum(_from_front(start, size), 0)


@lowers("slice.Tensor", "slice_copy.Tensor")
def slice_(b: OpBuilder, x: Value, dim: int, start: Index | None, end: Index | None, step: Index) -> Value:
    dim, size = dim_of(x, dim), x.shape[dim]
    start = _slice_start(start, size)
    b.memory.define_view_offset(b.node, dim, minimum(start, size))
    if b.unread_sizes:
        stop = size if end is None else minimum(_from_front(end, size), size)
        b.read_size(b.operand(ceil_div(maximum(stop - start, 0), step), DType.I64), b.shape[dim])
    return b.slice(x, dim, start, b.shape[dim], step)


@lowers("select.int", "select_copy.int")
def select(b: OpBuilder, x: Value, dim: int, position: Index) -> Value:
    dim = dim_of(x, dim)
    position = _from_front(position, x.shape[dim])
    b.memory.define_view_offset(b.node, dim, position)
    if isinstance(position, int) or position.symbols <= set(b.memory.sizes.parameters):
        return b.select(x, dim, position)
    # No guard has seen a position that depends on data, and a gather checks it.
    index = b.broadcast(b.operand(position, DType.I64), b.shape)
    return b.emit(Gather(x, (index,), (*range(dim), None, *range(dim, x.rank - 1))))


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(b: OpBuilder, x: Value, *, dim: int) -> list[Value]:
    dim = dim_of(x, dim)
    sizes = [b.result_type(position).shape[dim] for position in range(len(b.types))]
    return [b.slice(x, dim, start, size) for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)]


@lowers("unbind")
def unbind(b: OpBuilder, x: Value, dim: int) -> list[Value]:
    return [b.select(x, dim_of(x, dim), position) for position in range(len(b.types))]


@lowers("unfold")
def unfold(b: OpBuilder, x: Value, dim: int, size: Index, step: Index) -> Value:
    if not x.rank:
        return x
    dim = dim_of(x, dim)
    return b.move_dim(b.emit(Slice(x, dim, 0, (b.shape[dim], size), (step, 1))), dim + 1, x.rank)


@lowers("diagonal.default")
def diagonal(b: OpBuilder, x: Value, offset: Index, first: int, second: int) -> Value:
    pair = [dim_of(x, first), dim_of(x, second)]
    x = b.transpose(x, [dim for dim in range(x.rank) if dim not in pair] + pair)
    *batch, rows, columns = x.shape
    start = maximum(offset, 0) + maximum(-offset, 0) * columns
    return b.slice(b.reshape(x, (*batch, rows * columns)), len(batch), start, b.shape[-1], columns + 1)


@lowers("repeat")
def repeat(b: OpBuilder, x: Value, repeats: Sequence[Index]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = b.reshape(x, [n for size in sizes for n in (1, size)])
    return b.reshape(
        b.broadcast(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair]), b.shape
    )


def _with_size(shape: Shape, dim: int, size: Index) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@lowers("cat")
def cat(b: OpBuilder, tensors: Sequence[Value], dim: int) -> Value:
    """An empty vector may stand among tensors of any rank."""
    dim %= len(b.shape)
    parts = [b.cast(x, b.dtype) for x in tensors if x.tensor.numel != 0]
    return b.concat([b.broadcast(x, _with_size(b.shape, dim, x.shape[dim])) for x in parts], dim)


@lowers("constant_pad_nd")
def constant_pad(b: OpBuilder, x: Value, amounts: Sequence[Index], value: Number) -> Value:
    def padded(inner: Value, fill: float) -> Value:
        for dim, before in zip(reversed(range(x.rank)), amounts[::2], strict=False):
            inner = b.pad(inner, dim, before, b.shape[dim], fill=fill)
        return inner

    if x.tensor.numel == 0:
        return b.operand(value, x.dtype)
    if isinstance(value, int | float):
        return padded(x, value)
    return b.where(padded(b.full(True, DType.BOOL, x.shape), False), padded(x, 0), value)


def _overlay(b: OpBuilder, x: Value, part: Value, dim: int, start: Index, step: Index) -> Value:
    """`x` with `part` written along `dim`, from `start` on and `step` apart."""
    count = part.shape[dim]
    part = b.broadcast(b.cast(part, x.dtype), _with_size(x.shape, dim, count))
    if count == 0:
        return x
    if (start, count) == (0, x.shape[dim]):
        return part
    if x in b.memory.overwritten or not isinstance(step, int):
        # A scatter into an argument can be done in place, at a cost that does not grow with `x`.
        index = b.broadcast(b.add(b.scaled(b.positions(part.shape, dim), step), start), part.shape)
        return b.emit(Scatter(x, (index,), (*range(dim), None, *range(dim + 1, x.rank)), part))
    written = b.pad(b.full(True, DType.BOOL, (count,)), 0, start, x.shape[dim], step, False)
    return b.where(b.along(written, dim, x.rank), b.pad(part, dim, start, x.shape[dim], step), x)


@lowers("slice_scatter")
def slice_scatter(
    b: OpBuilder, x: Value, part: Value, dim: int, start: Index | None, *, step: Index
) -> Value:
    dim = dim_of(x, dim)
    return _overlay(b, x, part, dim, _slice_start(start, x.shape[dim]), step)


@lowers("select_scatter")
def select_scatter(b: OpBuilder, x: Value, part: Value, dim: int, position: Index) -> Value:
    dim = dim_of(x, dim)
    return _overlay(b, x, b.unsqueeze(part, dim), dim, _from_front(position, x.shape[dim]), 1)


@lowers("slice_backward")
def slice_backward(b: OpBuilder, grad: Value, *, dim: int, start: Index | None, step: Index) -> Value:
    dim = dim_of(grad, dim)
    if grad.tensor.numel == 0:
        return b.full(0, b.dtype)
    return b.pad(grad, dim, _slice_start(start, b.shape[dim]), b.shape[dim], *static(step))


@lowers("select_backward")
def select_backward(b: OpBuilder, grad: Value, *, dim: int, index: Index) -> Value:
    dim %= len(b.shape)
    return b.pad(b.unsqueeze(grad, dim), dim, _from_front(index, b.shape[dim]), b.shape[dim])


@lowers("tril")
def tril(b: OpBuilder, x: Value, offset: Index) -> Value:
    return b.where(b.apply("le", b.sub(b.iota(x.shape[-1]), b.iota(x.shape[-2], 1)), offset), x, 0)


@lowers("triu")
def triu(b: OpBuilder, x: Value, offset: Index) -> Value:
    return b.where(b.apply("le", offset, b.sub(b.iota(x.shape[-1]), b.iota(x.shape[-2], 1))), x, 0)
