"""The facts about a kernel that every scheduler starts from."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stepwell.dialects.core.function import Function
from stepwell.dialects.core.index import Symbol, ceil_div, stride_along, symbols_of
from stepwell.dialects.loop.analysis import (
    CHEAP_REDUCTION,
    CHEAP_TOTAL,
    Contraction,
    axes_behind,
    reusing_contractions,
)
from stepwell.dialects.loop.fusion.legality import SHORT_VECTOR
from stepwell.dialects.loop.ops import Access, Kernel, Nest, Store, stages_of
from stepwell.dialects.loop.transforms.axes import FILLS_TILES

Tiles = dict[Symbol, int]


def power_of_two_at_least(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def by_name(extents: Mapping[Symbol, int]) -> dict[str, int]:
    return {axis.name: extent for axis, extent in extents.items() if extent > 1}


def names(axes: Iterable[Symbol]) -> tuple[str, ...]:
    return tuple(axis.name for axis in axes)


@dataclass(frozen=True)
class Product:
    """A contraction seen as an M by N by K product of matrices. A kernel's products all have the same M."""

    contraction: Contraction
    n: Symbol
    k: Symbol


def is_chain(products: list[Product]) -> bool:
    """Whether one product's result is an operand of the next. Products side by side have the same N."""
    return len({product.n for product in products}) > 1


class KernelShape:
    def __init__(self, kernel: Kernel | Nest) -> None:
        function = next(op for op in (kernel, *kernel.ancestors()) if isinstance(op, Function))
        self.stages, self.hint = stages_of(kernel.body), function.hint
        self.axes = list(dict.fromkeys(axis for stage in self.stages for axis in stage.declared))
        self.size = {axis: max(self.hint(axis.size), 1) for axis in self.axes}
        buffers = {access.buffer for access in kernel.body.find(Access)}
        self.bytes = sum(self.hint(buffer.tensor.numel) * buffer.dtype.bytes for buffer in buffers)
        self.combining = [stage for stage in self.stages if stage.combiner]
        self.scanned = {stage.scan for stage in self.combining if stage.scan}
        self.sorted = {stage.scan for stage in self.combining if stage.scan and stage.sorts}
        self.reduced = [axis for axis in self.axes if any(axis in stage.reduce for stage in self.combining)]
        self.free = [axis for axis in self.axes if axis not in self.reduced and axis not in self.scanned]
        """The axes that are neither reduced nor scanned, and so can be divided among blocks."""
        common = [axis for axis in self.free if all(axis in stage.parallel for stage in self.combining)]
        work = {s: self.volume(set(s.declared) - set(common)) for s in self.combining}
        # In a matrix-vector product, reducing the vector again costs little beside reading the matrix.
        has_matrix = any(not found.is_product for found in reusing_contractions(self.stages))
        cheap = SHORT_VECTOR if has_matrix and not common and len(self.reduced) == 1 else CHEAP_TOTAL
        costly = [s for s in self.combining if work[s] > (CHEAP_REDUCTION if s.parallel else cheap)]
        self.rows = [axis for axis in self.free if all(axis in stage.parallel for stage in costly)]
        """The free axes that can be divided among blocks without repeating a costly reduction."""
        self.contiguous: Counter[Symbol] = Counter()
        """For each axis, the bytes that are touched with unit stride along it."""
        self.colliding: set[Symbol] = set()
        """The axes along which two points may store to one element."""
        self.element_bytes = max([4, *(stage.result.dtype.bytes for stage in self.combining)])
        """The size of the widest accumulator's elements."""
        for stage in self.stages:
            for access in stage.body.find(Access):
                volume = self.volume(axes_behind(stage, access)) * access.buffer.dtype.bytes
                self.contiguous.update(
                    {a: volume for a in stage.declared if stride_along(access.offset, a) in (1, -1)}
                )
                if isinstance(access, Store):
                    self.colliding |= set(stage.parallel) - symbols_of(access.offset)

    def volume(self, axes: Iterable[Symbol]) -> int:
        return math.prod(self.size[axis] for axis in axes)

    def tile_volume(self, tiles: Tiles) -> int:
        """The most points that any stage works on at once."""
        return max(math.prod(tiles.get(axis, 1) for axis in stage.declared) for stage in self.stages)

    def tile_count(self, axes: Iterable[Symbol], tiles: Tiles) -> int:
        return math.prod(ceil_div(self.size[axis], tiles.get(axis, 1)) for axis in axes)

    def is_fixed(self, axis: Symbol) -> bool:
        return isinstance(axis.size, int)

    def streamed(self, share: int = 4) -> list[Symbol]:
        """The axes with at least `1 / share` of the busiest one's contiguous traffic, busiest first."""
        ranked = self.contiguous.most_common()
        return [axis for axis, volume in ranked if share * volume >= ranked[0][1]]

    def products(self, wanted: Symbol | None = None) -> tuple[Symbol, list[Product]] | None:
        """The kernel's M axis and its products, if every contraction reuses both of its factors."""
        contractions = reusing_contractions(self.stages)
        if not contractions or not all(contraction.is_product for contraction in contractions):
            return None
        last = contractions[-1]
        candidates = [self._tiled(last.own_axes(side)) for side in (0, 1)]
        # Accumulators hold neighbours along N, so N should be the axis along which stores are contiguous.
        for m in [wanted] if wanted else sorted(candidates, key=self.stored_contiguously):
            found = [self._as_product(contraction, m) for contraction in contractions]
            if m in self.free and all(m in stage.parallel for stage in self.combining) and all(found):
                return m, [product for product in found if product]
        return None

    def _tiled(self, axes: list[Symbol]) -> Symbol:
        """Of one factor's own: the longest, or a long one that is contiguous, as a large image's width is."""
        return max(axes, key=lambda a: (a in self.contiguous and self.size[a] >= FILLS_TILES, self.size[a]))

    def stored_contiguously(self, axis: Symbol) -> bool:
        stores = (store for stage in self.stages for store in stage.body.find(Store))
        return any(stride_along(store.offset, axis) == 1 for store in stores)

    def _as_product(self, contraction: Contraction, m: Symbol) -> Product | None:
        for side in (0, 1):
            if m in contraction.own_axes(side):
                n = self._tiled(contraction.own_axes(1 - side))
                return Product(contraction, n, contraction.k_axis(self.hint))
        return None
