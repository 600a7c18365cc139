"""The insertion point in a tile kernel that is being built, and what is known there."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from stepwell.dialects.core.index import Index, Symbol, is_multiple
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.scalar.ops import ScalarBuilder


@dataclass(frozen=True)
class Scope:
    b: ScalarBuilder
    origins: Mapping[Symbol, Index]
    """Where the current tile starts, for each axis of the loop kernel that is open here."""
    coordinates: Mapping[Symbol, Symbol]
    """The tile axis that stands for each axis of the loop kernel, unless its tile is a single point."""
    known: ChainMap[tuple[Op, tuple[Index, ...]], Value | Symbol]
    """What each op gave, at the positions where it has been emitted."""

    def inside(self, block: Block) -> "Scope":
        return replace(self, b=ScalarBuilder(block), known=self.known.new_child())

    def at(self, axis: Symbol, origin: Index) -> "Scope":
        return replace(self, origins={**self.origins, axis: origin})

    def position(self, axis: Symbol) -> Index:
        return self.origins[axis] + self.coordinates.get(axis, 0)

    def key(self, op: Op, axes: Iterable[Symbol]) -> tuple[Op, tuple[Index, ...]]:
        return op, tuple(map(self.position, axes))

    def tile_axes(self, axes: Iterable[Symbol]) -> tuple[Symbol, ...]:
        return tuple(self.coordinates[axis] for axis in axes if axis in self.coordinates)

    def edges(self, axes: Iterable[Symbol]) -> Mask:
        """The bounds that leave out the part of a tile that overhangs its axes."""
        ragged = (
            a for a in axes if a in self.coordinates and not is_multiple(a.size, self.coordinates[a].size)
        )
        return needed(Bound(self.position(axis), axis.size) for axis in sorted(ragged, key=str))
