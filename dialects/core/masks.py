"""Conditions on indices, which say where an element exists."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from stepwell.dialects.core.index import Index, Symbol, evaluate, is_less, is_within, lowest, symbols_of


@dataclass(frozen=True, slots=True)
class Bound:
    """The condition `0 <= index < limit`. A mask is a tuple of bounds, all of which must hold."""

    index: Index
    limit: Index

    def __repr__(self) -> str:
        return (
            f"{self.index} < {self.limit}" if lowest(self.index) >= 0 else f"0 <= {self.index} < {self.limit}"
        )

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.index) | symbols_of(self.limit)


Mask: TypeAlias = tuple[Bound, ...]


def needed(bounds: Iterable[Bound]) -> Mask:
    """The distinct bounds that might fail."""
    return tuple(bound for bound in dict.fromkeys(bounds) if not is_within(bound.index, bound.limit))


def never_holds(mask: Mask) -> bool:
    return any(is_less(bound.index, 0) or is_less(bound.limit - 1, bound.index) for bound in mask)


def holds(mask: Mask, values: Mapping[Symbol, Any]) -> Any:
    """Whether the mask holds, given ints or NumPy arrays for its symbols."""
    inside: Any = True
    for bound in mask:
        position = evaluate(bound.index, values)
        inside = inside & (position >= 0) & (position < evaluate(bound.limit, values))
    return inside
