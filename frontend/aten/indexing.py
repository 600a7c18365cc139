"""Ops that read or write at positions held in tensors."""

from collections.abc import Sequence

from stepwell.dialects.core.index import Index, maximum
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape, row_major_strides
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.graph.builder import joint_shape
from stepwell.dialects.graph.movement import Gather, Scatter
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported, dim_of
from stepwell.frontend.aten.deterministic import deterministic_scatter
from stepwell.frontend.aten.table import lowers
from stepwell.frontend.values.memory import example_of
from stepwell.frontend.values.strides import memory_order

_COMBINERS = {
    **dict.fromkeys(("sum", "add", "mean"), Combiner.ADD),
    **dict.fromkeys(("prod", "multiply"), Combiner.MUL),
    **{"amax": Combiner.MAX, "amin": Combiner.MIN},
}


class Selection:
    """Which elements of a tensor an op picks: one for each point of a domain."""

    def __init__(
        self, b: OpBuilder, domain: Shape, indices: Sequence[Value], dims: Sequence[int | None]
    ) -> None:
        self.b, self.domain, self.dims = b, domain, tuple(dims)
        self.indices = tuple(b.broadcast(b.cast(index, DType.I64), domain) for index in indices)

    def read(self, x: Value) -> Value:
        return self.b.emit(Gather(_with_a_dim(self.b, x), self.indices, self.dims))

    def write(self, x: Value, updates: Operand, combiner: Combiner | None = None) -> Value:
        b, target = self.b, _with_a_dim(self.b, x)
        if 0 in self.domain:
            return b.widen(x) if combiner else x
        updates = b.operand(updates, x.dtype)
        if combiner:
            target, updates = b.widen(target), b.widen(updates)
        updates = b.broadcast(updates, self.domain)
        scatter = Scatter(target, self.indices, self.dims, updates, combiner)
        return b.reshape(
            deterministic_scatter(b, scatter) if b.state.deterministic else b.emit(scatter), x.shape
        )

    def reduce(self, x: Value, updates: Operand, reduction: str, include_self: bool) -> Value:
        b, combiner = self.b, _COMBINERS[reduction]
        start = x if include_self else self.write(x, combiner.identity(x.dtype))
        combined = self.write(start, updates, combiner)
        if reduction != "mean":
            return combined
        counts = self.write(b.full(1 if include_self else 0, DType.I64, x.shape), 1, Combiner.ADD)
        counts = b.cast(b.apply("max", counts, 1), combined.dtype)
        mean = b.div(combined, counts)
        if x.dtype.is_float:
            return mean
        return b.sub(mean, b.cast(b.less(b.apply("rem", combined, counts), 0), mean.dtype))


def _with_a_dim(b: OpBuilder, x: Value) -> Value:
    return x if x.rank else b.reshape(x, (1,))


def by_element(b: OpBuilder, x: Value, dim: int, index: Value) -> Selection:
    """As `torch.gather` picks: `index` has the rank of `x`."""
    index, dim = _with_a_dim(b, index), dim_of(x, dim)
    return Selection(b, index.shape, [index], [None if d == dim else d for d in range(max(x.rank, 1))])


def by_slice(b: OpBuilder, x: Value, dim: int, index: Value) -> Selection:
    """As `torch.index_select` picks: the dimensions of `index` replace `dim`."""
    dim = dim_of(x, dim)
    after = x.shape[dim + 1 :]
    domain = x.shape[:dim] + index.shape + after
    dims = [*range(dim), None, *range(len(domain) - len(after), len(domain))]
    return Selection(b, domain, [b.unsqueeze(index, index.rank, len(after))], dims)


def _wrapped(b: OpBuilder, index: Value, size: Index) -> Value:
    index = b.cast(index, DType.I64)
    return b.where(b.less(index, 0), b.add(index, size), index)


def _by_subscript(b: OpBuilder, x: Value, subscript: Sequence[Value | None]) -> Selection:
    """As `x[:, i, j]` picks. The indices' dimensions go first, unless the indices are neighbours."""
    given = {dim: index for dim, index in enumerate(subscript) if index is not None}
    shape = joint_shape(index.shape for index in given.values())
    kept = [dim for dim in range(x.rank) if dim not in given]
    ahead = min(given) if max(given) - min(given) < len(given) else 0
    sizes = tuple(x.shape[dim] for dim in kept)
    domain_dims = {dim: n + len(shape) if n >= ahead else n for n, dim in enumerate(kept)}
    indices = [b.unsqueeze(_wrapped(b, i, x.shape[d]), i.rank, len(kept) - ahead) for d, i in given.items()]
    return Selection(
        b, sizes[:ahead] + shape + sizes[ahead:], indices, [domain_dims.get(d) for d in range(x.rank)]
    )


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def _only_mask(b: OpBuilder, subscript: Sequence[Value | None]) -> tuple[int, Value]:
    """The mask in a subscript such as `x[:, mask]`, and the first dimension that it covers."""
    given = [(dim, index) for dim, index in enumerate(subscript) if index is not None]
    if len(given) > 1:
        raise Unsupported("it mixes a mask with other indices")
    return given[0][0], b.cast(given[0][1], DType.BOOL)


def _ranks(b: OpBuilder, mask: Value) -> tuple[Value, Value]:
    """For each element in row-major order, how many before it are set; and how many are set in all."""
    ones = b.cast(b.reshape(mask, (mask.tensor.numel,)), DType.I64)
    return b.sub(b.emit(Scan(Combiner.ADD, ones, 0)), ones), b.reshape(b.sum(ones, [0]), ())


def _set_positions(b: OpBuilder, mask: Value, count: Index) -> Value:
    """The row-major positions where `mask` holds. Their `count` is the op's data-dependent size."""
    ranks, found = _ranks(b, mask)
    b.read_size(found, count)
    # The elements that are not set all land in one spare slot.
    slots = b.where(b.reshape(mask, ranks.shape), b.apply("min", ranks, count), count)
    positions = b.full(0, DType.I64, (count + 1,))
    return b.slice(by_slice(b, positions, 0, slots).write(positions, b.iota(ranks.shape[0])), 0, 0, count)


def _merged(b: OpBuilder, x: Value, dim: int, mask: Value) -> Value:
    return b.reshape(x, (*x.shape[:dim], mask.tensor.numel, *x.shape[dim + mask.rank :]))


@lowers("nonzero")
def nonzero(b: OpBuilder, x: Value) -> Value:
    positions = _set_positions(b, b.cast(x, DType.BOOL), b.shape[0])
    if not x.rank:
        return b.full(0, DType.I64)
    steps = zip(row_major_strides(x.shape), x.shape, strict=True)
    return b.concat([b.unsqueeze(b.apply("rem", b.div(positions, s), size), 1) for s, size in steps], 1)


@lowers("masked_select")
def masked_select(b: OpBuilder, x: Value, mask: Value) -> Value:
    shape = joint_shape([x.shape, mask.shape])
    return index(b, b.broadcast(x, shape), [b.broadcast(mask, shape)])


@lowers("index.Tensor", "_unsafe_index")
def index(b: OpBuilder, x: Value, subscript: Sequence[Value | None]) -> Value:
    if not any(map(_is_mask, subscript)):
        return _by_subscript(b, x, subscript).read(x)
    dim, mask = _only_mask(b, subscript)
    x = _merged(b, x, dim, mask)
    return by_slice(b, x, dim, _set_positions(b, mask, b.shape[dim])).read(x)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    b: OpBuilder, x: Value, subscript: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    if any(map(_is_mask, subscript)):
        return _masked_put(b, x, *_only_mask(b, subscript), b.cast(values, x.dtype), accumulate)
    selection = _by_subscript(b, x, subscript)
    values = b.reshape(values, values.shape[max(values.rank - len(selection.domain), 0) :])
    return selection.write(x, values, Combiner.ADD if accumulate else None)


def _masked_put(b: OpBuilder, x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Each element looks up its own new value, so the number of them never has to reach the host."""
    trailing = x.rank - dim - mask.rank
    values = b.reshape(values, ((1,) * (dim + 1 + trailing) + values.shape)[-(dim + 1 + trailing) :])
    spread: Shape = (1,) * mask.rank
    if (rows := values.shape[dim]) != 1:
        ranks, found = _ranks(b, mask)
        b.check(b.equal(found, rows), Fault.ASSERTION)
        values, spread = _looked_up(b, values, dim, ranks), mask.shape
    values = b.reshape(values, values.shape[:dim] + spread + values.shape[dim + 1 :])
    if accumulate:
        values = b.cast(b.add(b.widen(x), b.widen(values)), x.dtype)
    return b.where(b.unsqueeze(mask, mask.rank, trailing), values, x)


def _looked_up(b: OpBuilder, values: Value, dim: int, ranks: Value) -> Value:
    """`values` at `ranks` along `dim`. A spare row serves the elements after the last that is set."""
    rows = values.shape[dim]
    spared = b.pad(values, dim, 0, rows + 1)
    return by_slice(b, spared, dim, b.apply("min", ranks, rows)).read(spared)


@lowers("masked_scatter")
def masked_scatter(b: OpBuilder, x: Value, mask: Value, source: Value) -> Value:
    available = source.tensor.numel
    ranks, found = _ranks(b, b.broadcast(mask, b.shape))
    b.check(b.apply("le", found, available), Fault.ASSERTION)
    return b.where(mask, b.reshape(_looked_up(b, b.reshape(source, (available,)), 0, ranks), b.shape), x)


@lowers("embedding")
def embedding(b: OpBuilder, table: Value, indices: Value) -> Value:
    return by_slice(b, table, 0, indices).read(table)


@lowers("index_select")
def index_select(b: OpBuilder, x: Value, dim: int, indices: Value) -> Value:
    return b.reshape(by_slice(b, x, dim, indices).read(x), b.shape)


@lowers("index_copy")
def index_copy(b: OpBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return by_slice(b, x, dim, _with_a_dim(b, indices)).write(x, source)


@lowers("index_fill")
def index_fill(b: OpBuilder, x: Value, dim: int, indices: Value, value: Operand) -> Value:
    return by_slice(b, x, dim, _wrapped(b, indices, _with_a_dim(b, x).shape[dim])).write(x, value)


@lowers("index_add")
def index_add(b: OpBuilder, x: Value, dim: int, indices: Value, source: Value, *, alpha: Number) -> Value:
    selection = by_slice(b, x, dim, _with_a_dim(b, indices))
    return selection.write(b.widen(x), b.scaled(b.widen(source), alpha), Combiner.ADD)


@lowers("index_reduce")
def index_reduce(
    b: OpBuilder, x: Value, dim: int, indices: Value, source: Value, reduction: str, *, include_self: bool
) -> Value:
    return by_slice(b, x, dim, _with_a_dim(b, indices)).reduce(x, source, reduction, include_self)


@lowers("take")
def take(b: OpBuilder, x: Value, indices: Value) -> Value:
    return index(b, b.reshape(x, (x.tensor.numel,)), [indices])


@lowers("put")
def put(b: OpBuilder, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = b.reshape(x, (x.tensor.numel,))
    return b.reshape(index_put(b, flat, [indices], b.reshape(source, indices.shape), accumulate), x.shape)


@lowers("diagonal_scatter")
def diagonal_scatter(b: OpBuilder, x: Value, source: Value, offset: Index, first: int, second: int) -> Value:
    steps, last = b.iota(source.shape[-1]), source.rank - 1
    moved = {
        dim_of(x, first): b.add(steps, maximum(-offset, 0)),
        dim_of(x, second): b.add(steps, maximum(offset, 0)),
    }
    others = iter(range(last))
    dims = [None if dim in moved else next(others) for dim in range(x.rank)]
    return Selection(b, source.shape, [moved[dim] for dim in sorted(moved)], dims).write(x, source)


def _are_identical(b: OpBuilder, first: Value, second: Value) -> Value:
    """NaN is NaN, and the two zeros differ."""
    if not first.dtype.is_float:
        return b.equal(first, second)
    first, second = b.widen(first), b.widen(second)
    signs = b.equal(b.apply("copysign", 1.0, first), b.apply("copysign", 1.0, second))
    return b.where(b.is_nan(first), b.is_nan(second), b.apply("and", b.equal(first, second), signs))


@lowers("as_strided_scatter")
def as_strided_scatter(
    b: OpBuilder,
    x: Value,
    source: Value,
    shape: Sequence[Index],
    strides: Sequence[Index],
    offset: Index | None,
) -> Value:
    """Where several elements of `source` share an address, one that differs from the old value wins."""
    order, size = memory_order(example_of(b.node)), x.tensor.numel
    stored, steps = b.transpose(x, order), tuple((b.type.strides or ())[dim] for dim in order)
    if steps != row_major_strides(stored.shape) or not b.memory.fills_storage(b.node.all_input_nodes[0]):
        raise Unsupported("the tensor that it writes to does not fill its memory")
    offsets = b.operand(offset or 0, DType.I64)
    for dim, stride in enumerate(strides):
        offsets = b.add(offsets, b.mul(b.positions(tuple(shape), dim), stride))
    flat = b.reshape(stored, (size,))
    old, new = by_slice(b, flat, 0, offsets).read(flat), b.cast(source, x.dtype)
    # The elements that stay as they are all land in one spare slot.
    flat = b.pad(flat, 0, 0, size + 1)
    flat = by_slice(b, flat, 0, b.where(_are_identical(b, old, new), size, offsets)).write(flat, new)
    stored = b.reshape(b.slice(flat, 0, 0, size), stored.shape)
    return b.transpose(stored, [order.index(dim) for dim in range(x.rank)])


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(b: OpBuilder, grad: Value, *, padding: Sequence[Index]) -> Value:
    for dim, before in zip(reversed(range(grad.rank)), padding[::2], strict=False):
        size = b.shape[dim]
        sources = b.apply("min", b.apply("max", b.sub(b.iota(grad.shape[dim]), before), 0), size - 1)
        zeros = b.full(0, b.dtype.widened, (*grad.shape[:dim], size, *grad.shape[dim + 1 :]))
        grad = by_slice(b, zeros, dim, sources).write(zeros, grad, Combiner.ADD)
    return grad


@lowers("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward")
def reflection_pad_backward(b: OpBuilder, grad: Value, *, padding: Sequence[Index]) -> Value:
    """Each margin is mirrored back onto the elements that it came from."""
    grad = b.widen(grad)
    for dim, *pads in zip(reversed(range(grad.rank)), padding[::2], padding[1::2], strict=False):
        size, (before, after) = b.shape[dim], (maximum(pad, 0) for pad in pads)
        whole = b.pad(grad, dim, before - pads[0], before + size + after)  # A negative pad has cropped.
        grad = b.slice(whole, dim, before, size)
        for start, length, place in ((0, before, 1), (before + size, after, size - 1 - after)):
            if length != 0:
                margin = b.flip(b.slice(whole, dim, start, length), dim)
                grad = b.add(grad, b.pad(margin, dim, place, size))
    return grad


@lowers("gather")
def gather(b: OpBuilder, x: Value, dim: int, indices: Value) -> Value:
    return b.reshape(by_element(b, x, dim, indices).read(x), b.shape)


@lowers("scatter", "scatter_reduce")
def scatter(
    b: OpBuilder,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    *,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if indices.tensor.numel == 0:
        return x
    selection = by_element(b, x, dim, indices)
    if isinstance(source, Value) and source.rank:
        for source_dim, size in enumerate(selection.domain):
            source = b.slice(source, source_dim, 0, size)
    return selection.reduce(x, source, reduce, include_self) if reduce else selection.write(x, source)


@lowers("scatter_add")
def scatter_add(b: OpBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(b, x, dim, indices, source, reduce="sum")
