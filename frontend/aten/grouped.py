"""Grouped products, as a mixture of experts has them: each run of rows meets a matrix of its own.

Each group is cut into tiles of equal height, and small kernels work out on the device which rows and which
matrix each tile takes. The product is then a batch of tiles, whose operands are gathered by their address.
"""

from dataclasses import dataclass

from stepwell.dialects.core.index import Index, ceil_div, minimum
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Scan, SpanMatmul
from stepwell.dialects.graph.movement import Slice
from stepwell.dialects.scalar.functions import Combiner
from stepwell.frontend.aten.builder import OpBuilder, Unsupported
from stepwell.frontend.aten.indexing import by_slice
from stepwell.frontend.aten.table import lowers

LOWEST_TILE, HIGHEST_TILE = 16, 128
SUMMED_TILE = 64
"""The height of a tile whose rows are summed over, as for the gradient of the matrices."""
WHOLE_STEPS = 256
"""Every step along K that a scheduler takes for a long sum divides this."""


@dataclass(frozen=True)
class _Tiles:
    """Groups of rows, each filled up to whole tiles."""

    b: OpBuilder
    rows: Index
    height: int
    begins: Value
    ends: Value
    first_tiles: Value
    last_tiles: Value
    """For each group: where its rows begin and end, and where its tiles do."""

    @classmethod
    def of(cls, b: OpBuilder, offsets: Value, rows: Index, height: int) -> "_Tiles":
        """Offsets that fall, or pass the last row, give an empty or a shorter group."""
        ends = b.apply("min", b.apply("max", b.cast(offsets, DType.I64), 0), rows)
        ends = b.emit(Scan(Combiner.MAX, ends, 0))
        begins = b.pad(ends, 0, 1, ends.shape[0])
        counts = b.div(b.add(b.sub(ends, begins), height - 1), height)
        last_tiles = b.emit(Scan(Combiner.ADD, counts, 0))
        return cls(b, rows, height, begins, ends, b.pad(last_tiles, 0, 1, ends.shape[0]), last_tiles)

    @property
    def count(self) -> Index:
        """The most tiles that any offsets make."""
        return minimum((self.rows + self.ends.shape[0] * (self.height - 1)) // self.height, self.rows)

    def _of_its_group(self, numbers: Value, first: Value, last: Value, *facts: Value | Index) -> list[Value]:
        """For each of the `numbers`, the facts of the group whose range has it, or else zeros."""
        b, numbers = self.b, self.b.unsqueeze(numbers, 1)
        inside = b.apply("and", b.apply("le", first, numbers), b.less(numbers, last))
        # Stacked, they take one launch.
        stacked = b.concat([b.broadcast(b.operand(fact, DType.I64), (1, *inside.shape)) for fact in facts], 0)
        picked = b.sum(b.where(inside, stacked, 0), 2, keepdim=False)
        return [b.select(picked, 0, n) for n in range(len(facts))]

    @property
    def _shifts(self) -> Value:
        """How far each group's rows move when the groups before it are filled up."""
        return self.b.sub(self.b.mul(self.first_tiles, self.height), self.begins)

    def table(self, *facts: Value | Index) -> list[Value]:
        """For each tile: its first row, and then these facts of its group. A spare tile gets zeros."""
        b, tile = self.b, self.b.iota(self.count)
        starts = b.sub(b.mul(b.unsqueeze(tile, 1), self.height), self._shifts)
        return self._of_its_group(tile, self.first_tiles, self.last_tiles, starts, *facts)

    def split(self, x: Value, starts: Value) -> Value:
        """The rows of `x` from each start on. A group's last tile runs on into the next group."""
        b = self.b
        padded = b.pad(x, 0, 0, self.rows + self.height)
        windows = b.emit(Slice(padded, 0, 0, (self.rows, self.height), (1, 1)))
        return by_slice(b, windows, 0, starts).read(windows)

    def filled(self, x: Value) -> Value:
        """The rows of `x`, with zeros after each group."""
        b, (starts, ends) = self.b, self.table(self.ends)
        row = b.add(b.unsqueeze(starts, 1), b.iota(self.height))
        is_own = b.unsqueeze(b.less(row, b.unsqueeze(ends, 1)), 2)
        return b.reshape(b.where(is_own, self.split(x, starts), 0), (self.count * self.height, x.shape[1]))

    def joined(self, tiles: Value) -> Value:
        """Each group's own rows of the tiles, and zeros for the rows after the last group."""
        b, row = self.b, self.b.iota(self.rows)
        (place,) = self._of_its_group(
            row, self.begins, self.ends, b.add(b.add(b.unsqueeze(row, 1), 1), self._shifts)
        )
        flat = b.reshape(tiles, (self.count * self.height, tiles.shape[2]))
        picked = by_slice(b, flat, 0, b.apply("max", b.sub(place, 1), 0)).read(flat)
        return b.where(b.unsqueeze(b.less(0, place), 1), picked, 0)


def _height(b: OpBuilder, rows: Index, groups: Index) -> int:
    """About a group's rows. Where most groups have one or none, each row is a matrix-vector product."""
    usual = b.memory.sizes.hint(rows) / max(b.memory.sizes.hint(groups), 1)
    if usual <= 0.5:
        return 1
    return next(
        (n for n in (LOWEST_TILE, 32, 64) if n >= (usual / 4 if b.on_cpu else 1.5 * usual)), HIGHEST_TILE
    )


def _row_by_row(b: OpBuilder, x: Value, matrices: Value, offsets: Value) -> Value:
    """Each row is a tile, and belongs to the first group that ends after it. One in none sums nothing."""
    (rows, k), groups = x.shape, offsets.shape[0]
    ends_later = b.less(b.iota(rows, 1), b.cast(offsets, DType.I64))
    first = b.reshape(b.reduce(Combiner.MIN, b.where(ends_later, b.iota(groups), groups), [1]), (rows,))
    stop = b.mul(b.cast(b.less(first, groups), DType.I64), ceil_div(k, WHOLE_STEPS))
    own = by_slice(b, matrices, 0, b.apply("min", first, groups - 1)).read(matrices)
    sums = b.emit(SpanMatmul(b.unsqueeze(x, 1), own, stop, WHOLE_STEPS))
    return b.reshape(b.cast(sums, b.dtype), (rows, matrices.shape[2]))


def rows_by_group(b: OpBuilder, x: Value, matrices: Value, offsets: Value) -> Value:
    """`[rows, k]` times `[groups, k, n]`."""
    (rows, k), (groups, _, n) = x.shape, matrices.shape
    if 0 in (rows, k, groups):
        return b.full(0, x.dtype, (rows, n))
    matrices = b.broadcast(matrices, (offsets.shape[0], k, n))
    if (height := _height(b, rows, groups)) == 1:
        return _row_by_row(b, x, matrices, offsets)
    tiles = _Tiles.of(b, offsets, rows, height)
    # A spare tile's stop is zero, so it sums over nothing.
    starts, group, stop = tiles.table(b.iota(offsets.shape[0]), ceil_div(k, WHOLE_STEPS))
    operands = tiles.split(x, starts), by_slice(b, matrices, 0, group).read(matrices)
    return tiles.joined(b.cast(b.emit(SpanMatmul(*operands, stop, WHOLE_STEPS)), b.dtype))


def sums_by_group(b: OpBuilder, left: Value, right: Value, offsets: Value) -> Value:
    """`[m, rows]` times `[rows, n]`, summed over each group's rows by itself."""
    (m, rows), groups = left.shape, offsets.shape[0]
    if 0 in (rows, m, right.shape[1]):
        return b.full(0, left.dtype, (groups, m, right.shape[1]))
    tiles = _Tiles.of(
        b, offsets, rows, LOWEST_TILE if _height(b, rows, groups) <= LOWEST_TILE else SUMMED_TILE
    )
    left, right = b.swap(tiles.filled(b.swap(left))), tiles.filled(b.broadcast(right, (rows, right.shape[1])))
    left, right = (b.broadcast(x, (groups, *x.shape)) for x in (left, right))
    return b.emit(SpanMatmul(left, right, tiles.last_tiles, tiles.height, tiles.first_tiles))


@lowers("_grouped_mm", "transformers:grouped_mm_fallback")
def grouped_product(
    b: OpBuilder, left: Value, right: Value, offsets: Value | None, *, bias: Value | None = None
) -> Value:
    if bias:
        raise Unsupported("it has a bias")
    if offsets is None:
        return b.matmul(left, right)
    if left.rank == right.rank:
        return sums_by_group(b, left, right, offsets)
    if left.rank == 2:
        return rows_by_group(b, left, right, offsets)
    return b.swap(rows_by_group(b, b.swap(right), b.swap(left), offsets))


@lowers("transformers:grouped_mm_fallback_backward")
def grouped_gradients(
    b: OpBuilder, x: Value, matrices: Value, offsets: Value, grad: Value
) -> tuple[Value, Value]:
    """transformers has operators of its own for the dtypes that torch cannot trace."""
    return rows_by_group(b, grad, b.swap(matrices), offsets), sums_by_group(b, b.swap(x), grad, offsets)
