"""Sorting, selecting and searching."""

import math
from collections.abc import Callable

from stepwell.dialects.core.index import Index, ceil_div, highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import SIGNED, DType
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.graph.movement import Iota
from stepwell.dialects.graph.sorting.ops import ArgSort
from stepwell.dialects.graph.sorting.rows import picked
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.scalar.networks import network_length
from stepwell.dialects.scalar.ops import Bitcast, Cast, applied, constant_of
from stepwell.frontend.aten.builder import OpBuilder, Operand, dim_of, promoted
from stepwell.frontend.aten.indexing import by_element, by_slice
from stepwell.frontend.aten.selection import least_by_bits, position_by_bits, position_of_rank
from stepwell.frontend.aten.table import lowers

_MEAN, _MAX = 1, 2
"""The modes of `embedding_bag`."""
_SHORT_ROW, _SHORT_ROW_ON_CPU = 1024, 256
"""A longer row is narrowed down, and not sorted, when only some of its ranks are wanted."""
_WORTH_COUNTING = range(64, 1 << 14)
"""On a CPU, rows that stay in the cache for a pass for each bit, and have more pairs than that to compare."""
_FEW_ON_CPU, _FEW_ON_GPU = 64, 8
"""Up to this many of the best are picked one by one, at a pass over the row each. A GPU sorts cheaply."""
_PAIRS_IN_A_PICK = 8
"""For each element, such a pass costs as much as comparing it with this many others."""
_PICKS_IN_A_COUNT = 16
"""So many such passes cost as much as counting for each bit of the keys."""
_WORTH_GROUPING, _SMALLEST_GROUP = range(3, _SHORT_ROW + 1), 4
"""For a top-k of a long row with k up to this, the best groups of neighbours are picked first."""


def sort_keys(b: OpBuilder, x: Value, descending: bool) -> Value:
    """Signed integers in the wanted order. All NaNs are equal and largest, and the two zeros are equal."""
    if x.dtype.is_float:
        dtype = SIGNED[x.dtype.bytes]
        bits, largest = b.emit(Bitcast(x, dtype)), Combiner.MIN.identity(dtype)
        size = b.apply("and", bits, largest)
        x = b.where(b.is_nan(b.widen(x)), largest, b.where(b.less(bits, 0), b.apply("neg", size), size))
    elif not x.dtype.is_signed:
        dtype = SIGNED[x.dtype.bytes]
        x = b.apply("xor", b.cast(x, dtype), Combiner.MAX.identity(dtype))
    return b.apply("not", x) if descending else x


def _first_by_groups(b: OpBuilder, keys: Value, count: int, group: int) -> Value:
    """The best `count` elements all lie in the `count` groups of neighbours with the best leaders."""
    *rows, length = keys.shape
    last, groups = len(rows), ceil_div(length, group)
    padded = b.pad(keys, last, 0, groups * group, fill=Combiner.MIN.identity(keys.dtype))
    grouped = b.reshape(padded, (*rows, groups, group))
    least = b.reshape(b.reduce(Combiner.MIN, grouped, [last + 1]), (*rows, groups))
    # In the row's order, so that equal elements keep theirs, and the padding loses every tie.
    if _counts_bits(b, least, count):
        chosen = least_by_bits(b, least, count)
    else:
        chosen = first_in_order(b, least, count)
        chosen = picked(b, chosen, b.emit(ArgSort(b.cast(chosen, DType.I32))))
    candidates = b.add(b.mul(b.unsqueeze(chosen, last + 1), group), b.iota(group))
    candidates = b.reshape(candidates, (*rows, count * group))
    return picked(b, candidates, first_in_order(b, picked(b, padded, candidates), count))


def _counts_bits(b: OpBuilder, keys: Value, count: Index) -> bool:
    """Whether a CPU finds the least keys by a pass for each bit, and so has only those to sort."""
    length, wanted = map(b.memory.sizes.hint, (keys.shape[-1], count))
    is_worth_it = wanted > _PICKS_IN_A_COUNT and length >= max(2 * wanted, _SHORT_ROW_ON_CPU // 2)
    return b.on_cpu and is_worth_it and highest(keys.shape[-1]) < 1 << 31


def first_in_order(b: OpBuilder, keys: Value, count: Index) -> Value:
    """The positions of each row's `count` least keys, as a stable sort orders them."""
    last, length = keys.rank - 1, keys.shape[-1]
    if isinstance(length, int) and isinstance(count, int) and count in _WORTH_GROUPING:
        group = math.isqrt(length // count)  # It makes the two shorter searches equally long.
        if length > (_SHORT_ROW_ON_CPU if b.on_cpu else _SHORT_ROW) and group >= _SMALLEST_GROUP:
            return _first_by_groups(b, keys, count, group)
    if _counts_bits(b, keys, count):
        chosen = least_by_bits(b, keys, count)
        return picked(b, chosen, b.emit(ArgSort(picked(b, keys, chosen))))
    most = min(_FEW_ON_CPU if b.on_cpu else _FEW_ON_GPU, highest(length) // _PAIRS_IN_A_PICK)
    if not isinstance(count, int) or count > most or keys.dtype is DType.I64:
        return b.slice(b.emit(ArgSort(keys)), last, 0, count)
    # With its position in the low bits every key is distinct, and the next is the least above the last.
    tagged = b.apply("or", b.apply("shl", b.cast(keys, DType.I64), 32), b.iota(length))
    best = [b.reduce(Combiner.MIN, tagged, [last])]
    while len(best) < count:
        remaining = b.where(b.less(best[-1], tagged), tagged, Combiner.MIN.identity(DType.I64))
        best.append(b.reduce(Combiner.MIN, remaining, [last]))
    return b.apply("and", b.concat(best, last), network_length(min(highest(length), 1 << 32)) - 1)


def _at_rank(b: OpBuilder, keys: Value, rank: Index) -> Value:
    """The position of the key that a stable sort puts at `rank`."""
    length = b.memory.sizes.hint(keys.shape[-1])
    if b.on_cpu and length in _WORTH_COUNTING and highest(keys.shape[-1]) < 1 << 31:
        return position_by_bits(b, keys, rank)
    if length > _SHORT_ROW:
        return position_of_rank(b, keys, rank)
    return b.slice(first_in_order(b, keys, rank + 1), keys.rank - 1, rank, 1)


def _ordered(
    b: OpBuilder, x: Value, dim: int, descending: bool, choose: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """The elements whose positions `choose` gives for the rows' keys, and those positions."""
    if not x.rank or 0 in b.shape:
        return x if not x.rank else b.full(0, x.dtype), b.full(0, DType.I64)
    dim, last = dim_of(x, dim), x.rank - 1
    order = b.move_dim(choose(sort_keys(b, b.move_dim(x, dim, last), descending)), last, dim)
    return b.reshape(by_element(b, x, dim, order).read(x), b.shape), b.reshape(order, b.shape)


@lowers("sort")
def sort(b: OpBuilder, x: Value, *, dim: int, descending: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, descending, lambda keys: b.emit(ArgSort(keys)))


@lowers("topk")
def topk(b: OpBuilder, x: Value, count: Index, dim: int, largest: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, largest, lambda keys: first_in_order(b, keys, count))


@lowers("kthvalue")
def kthvalue(b: OpBuilder, x: Value, k: Index, dim: int) -> tuple[Value, Value]:
    return _ordered(b, x, dim, False, lambda keys: _at_rank(b, keys, k - 1))


@lowers("median")
def median(b: OpBuilder, x: Value, *, dim: int | None = None) -> Value | tuple[Value, Value]:
    """The lower of the two middle elements, or a row's first NaN."""
    if x.tensor.numel == 0:
        return b.full(math.nan, DType.F32)
    rows = (
        b.reshape(x, (x.tensor.numel,))
        if dim is None or not x.rank
        else b.move_dim(x, dim_of(x, dim), x.rank - 1)
    )
    length, last = rows.shape[-1], rows.rank - 1
    middle = _at_rank(b, sort_keys(b, rows, False), (length - 1) // 2)
    first_nan = b.reduce(Combiner.MIN, b.where(b.is_nan(b.widen(rows)), b.iota(length), length), [last])
    position = b.where(b.less(first_nan, length), first_nan, middle)
    value = b.reshape(by_element(b, rows, last, position).read(rows), b.shape)
    return value if dim is None else (value, b.reshape(position, b.shape))


def _bisect(b: OpBuilder, rows: Value, x: Value, right: bool) -> Value:
    """Where each of `x` belongs in its sorted row. Each step settles one bit of the answer."""
    length = rows.shape[-1]
    found = b.full(0, DType.I64, x.shape)
    spared = b.pad(rows, rows.rank - 1, 1, length + 1) if length != 0 else rows
    for bit in reversed(range(highest(length).bit_length())):
        tried = b.apply("min", b.add(found, 1 << bit), length)
        element = (
            by_slice(b, spared, 0, tried) if rows.rank == 1 else by_element(b, spared, -1, tried)
        ).read(spared)
        found = b.where(b.apply("lt" if right else "le", x, element), found, tried)
    return found


@lowers("searchsorted")
def searchsorted(
    b: OpBuilder,
    rows: Value,
    x: Operand,
    *,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if sorter and rows.tensor.numel != 0:
        rows = by_element(b, rows, -1, sorter).read(rows)
    dtype = promoted(rows, x)
    return _bisect(b, b.rounded(rows, dtype), b.rounded(x, dtype), right or side == "right")


@lowers("bucketize")
def bucketize(b: OpBuilder, x: Operand, boundaries: Value, *, right: bool) -> Value:
    return searchsorted(b, boundaries, x, right=right)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(b: OpBuilder, repeats: Value) -> Value:
    repeats = b.cast(repeats, DType.I64)
    b.read_size(b.sum(b.apply("max", repeats, 0), [0]), b.shape[0])
    b.check(b.apply("le", 0, repeats), Fault.ASSERTION)
    return _bisect(b, b.emit(Scan(Combiner.ADD, repeats, 0)), b.iota(b.shape[0]), right=True)


def _bag_size(offsets: Value) -> int | None:
    """If the offsets count in equal steps from zero, as those of a matrix of indices do."""
    while cast := offsets.defined_by(Cast):
        offsets = cast.x
    counted, step = applied(offsets, "mul") or (offsets, offsets)
    size = constant_of(step)
    return size if counted.defined_by(Iota) and isinstance(size, int) and size > 0 else None


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: OpBuilder,
    table: Value,
    indices: Value,
    offsets: Value,
    *,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int,
) -> tuple[Value]:
    bags, width = b.shape
    rows = b.widen(by_slice(b, table, 0, indices).read(table))
    if per_sample_weights:
        rows = b.mul(rows, b.unsqueeze(b.widen(per_sample_weights), 1))
    if padding_idx < 0 and (size := _bag_size(offsets)) and size * bags == indices.shape[0]:
        combiner = Combiner.MAX if mode == _MAX else Combiner.ADD
        pooled = b.reduce(combiner, b.reshape(rows, (bags, size, width)), [1], keepdim=False)
        return (b.div(pooled, size) if mode == _MEAN else pooled,)
    # Padding, and whatever follows the last bag, goes to a spare bag.
    owners = b.sub(_bisect(b, b.cast(offsets, DType.I64), b.iota(indices.shape[0]), right=True), 1)
    owners = b.where(b.equal(indices, padding_idx), bags, owners)
    zeros, counts = b.full(0, rows.dtype, (bags + 1, width)), b.full(0, DType.I64, (bags + 1, 1))
    into_bags = by_slice(b, zeros, 0, owners)
    pooled = into_bags.reduce(zeros, rows, "amax" if mode == _MAX else "sum", include_self=mode != _MAX)
    if mode == _MEAN:
        counts = by_slice(b, counts, 0, owners).write(counts, 1, Combiner.ADD)
        pooled = b.div(pooled, b.cast(b.apply("max", counts, 1), pooled.dtype))
    return (b.slice(pooled, 0, 0, bags),)
