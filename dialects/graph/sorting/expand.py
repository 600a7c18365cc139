"""Replacing `graph.argsort` with the sort that suits the machine and the length of the rows."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.core.index import Index, highest, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import canonicalize
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.graph.sorting.merge import merge_sorted
from stepwell.dialects.graph.sorting.ops import ArgSort
from stepwell.dialects.graph.sorting.radix import radix_sorted
from stepwell.dialects.graph.sorting.rows import iota, picked, placed, position_bits, positions_in, tagged
from stepwell.dialects.graph.sorting.short_keys import shorten_keys
from stepwell.dialects.scalar.networks import network_length

GPU_TILE, CPU_TILE = 4096, 16
"""The longest rows for a network: what every GPU's shared memory holds, and what a CPU's registers do."""
GPU_CHUNK, CPU_CHUNK, SHORTEST_CHUNK = 2048, 64, 16
"""The chunks of a radix sort. Longer ones need fewer histograms, and a deeper network."""
GPU_SHORT_ROW, CPU_SHORT_ROW, FEW_PAIRS = 256, 448, 1 << 22
"""Comparing all pairs takes one kernel. It beats a radix sort if rows are short or pairs are few."""


def expand_sorts(func: Func, on_gpu: bool) -> None:
    sorts = func.body.find(ArgSort)
    for op in sorts:
        shorten_keys(op)
    for op in sorts:
        sorter = _Sorter(GraphBuilder.ahead_of(op), func.hint, on_gpu and not op.keys.tensor.on_host)
        op.replace_with(sorter.order(op.keys))
    if sorts:
        canonicalize(func.body)


@dataclass(frozen=True)
class _Sorter:
    b: GraphBuilder
    hint: Callable[[Index], int]
    on_gpu: bool

    def order(self, keys: Value) -> Value:
        b, length, tile = self.b, keys.shape[-1], GPU_TILE if self.on_gpu else CPU_TILE
        longest = highest(length)
        if longest <= 1 or 0 in keys.shape:
            return b.broadcast(iota(b, length, keys), keys.shape)
        rows = max(self.hint(product(keys.shape[:-1])), 1)
        # The number of merges must be known when compiling, and a CPU's tiles are too short for them to pay.
        merges = longest <= tile or (self.on_gpu and isinstance(length, int))
        if merges and keys.dtype is not DType.I64:
            is_narrow = longest <= 1 << position_bits(DType.I32, keys.dtype)
            tags = merge_sorted(b, tagged(b, keys, DType.I32 if is_narrow else DType.I64), tile)
        elif (
            longest <= (GPU_SHORT_ROW if self.on_gpu else CPU_SHORT_ROW)
            or longest * longest * rows <= FEW_PAIRS
        ):
            return self.by_pairs(keys)
        elif keys.dtype is DType.I64:
            return self.by_halves(keys)
        else:
            chunk = min(network_length(self.hint(length)), GPU_CHUNK if self.on_gpu else CPU_CHUNK)
            tags = radix_sorted(b, tagged(b, keys), 8 * keys.dtype.bytes, max(chunk, SHORTEST_CHUNK))
        return positions_in(b, b.slice(tags, keys.rank - 1, 0, length), keys.dtype)

    def by_halves(self, keys: Value) -> Value:
        """64-bit keys leave no room for a tag. Two stable sorts order them, the lower halves first."""
        b = self.b
        by_lower = self.order(b.apply("xor", b.cast(keys, DType.I32), 1 << 31))
        upper = b.cast(b.apply("shr", picked(b, keys, by_lower), 32), DType.I32)
        return picked(b, by_lower, self.order(upper))

    def by_pairs(self, keys: Value) -> Value:
        b, last, order = self.b, keys.rank - 1, iota(self.b, keys.shape[-1], keys)
        own, other = b.unsqueeze(keys, last + 1), b.unsqueeze(keys, last)
        place = b.cast(order, DType.I32)
        is_earlier = b.apply("lt", place, b.unsqueeze(place, 1))
        is_ahead = b.apply("select", is_earlier, b.apply("le", other, own), b.apply("lt", other, own))
        ranks = b.cast(b.reshape(b.sum(b.cast(is_ahead, DType.I32), [last + 1]), keys.shape), DType.I64)
        return placed(b, b.broadcast(order, keys.shape), ranks)
