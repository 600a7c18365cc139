"""The part of a reduce axis that a tile has to visit: what its stage's mask and span leave of it."""

from collections.abc import Iterable
from dataclasses import replace

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    fresh_symbol,
    highest,
    is_multiple,
    maximum,
    minimum,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Value, substituted
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.loop import ops as loop
from stepwell.dialects.loop.analysis import symbols_used
from stepwell.dialects.scalar.ops import Bind
from stepwell.lowering.loop_to_tile.bodies import BodyEmitter
from stepwell.lowering.loop_to_tile.scope import Scope

LONGEST_SPAN = 2**30
"""Saying so keeps positions in 32 bits."""


def _starts_late(bound: Bound, stage: loop.Stage, axis: Symbol) -> bool:
    """Whether the bound is `other < axis + n`, as a causal mask is for a sum over the rows."""
    others = bound.symbols & set(stage.declared) - {axis}
    return others == {bound.index} and bound.index in stage.parallel and stride_along(bound.limit, axis) == 1


def can_start_late(stage: loop.Stage, axis: Symbol) -> bool:
    return stage.start is not None or any(_starts_late(bound, stage, axis) for bound in stage.mask)


class Reach:
    def __init__(self, bodies: BodyEmitter) -> None:
        self.bodies = bodies

    def of(self, stage: loop.Stage, axis: Symbol, scope: Scope) -> tuple[Index, Index]:
        """Where the loop starts, counted in tiles, and the position at which it ends."""
        start: Index = 0
        stop = axis.size
        tile = self._tile(axis, scope)
        for bound in stage.mask:
            others = bound.symbols & set(stage.declared) - {axis}
            if not others <= set(stage.parallel):
                continue
            first = {other: scope.origins[other] for other in others}
            if bound.index is axis and all(stride_along(bound.limit, a) == 1 for a in others):
                last = {other: first[other] + self._tile(other, scope) - 1 for other in others}
                stop = minimum(substitute(bound.limit, last), stop)
            elif _starts_late(bound, stage, axis) and highest(axis.size) > tile:  # One tile takes no loop.
                start = maximum(substitute(bound.index - bound.limit + axis + 1, first), 0) // tile
        if (offset := self._span_offset(stage, axis, scope)) is not None:
            lower, upper = self._span(stage, scope)
            start, stop = maximum(maximum(lower - offset, 0) // tile, start), minimum(upper - offset, stop)
        return start, stop

    def span_mask(self, stage: loop.Stage, scope: Scope) -> Mask:
        """What the limits of the loop leave to be done for the stage's span."""
        if stage.stop is None:
            return ()
        for axis in stage.reduce:
            offset, tile = self._span_offset(stage, axis, scope), self._tile(axis, scope)
            if offset is not None and stage.granule % tile == 0 and is_multiple(offset, tile):
                return ()
        lower, upper = self._span(stage, scope)
        axes = symbols_of(stage.position) & set(stage.declared)
        position = substitute(stage.position, {axis: scope.position(axis) for axis in axes})
        return needed([Bound(position - lower, upper - lower)])

    def varying_axes(self, stage: loop.Stage, scope: Scope) -> set[Symbol]:
        """The axes along which the span differs within a tile."""
        ops = [op for end in stage.span_stages for op in end.body]
        tiled = {axis for op in ops for axis in symbols_used(op) if axis in scope.coordinates}
        positions = {axis: scope.position(axis) for axis in tiled}

        def varies(axis: Symbol) -> bool:
            users = [op for op in ops if axis in symbols_used(op)]
            offsets = [op.offset for op in users if isinstance(op, loop.Load) and not op.mask]
            placed: Iterable[Index] = substituted(tuple(offsets), positions)
            return len(offsets) < len(users) or any(scope.coordinates[axis] in symbols_of(x) for x in placed)

        return set(filter(varies, tiled))

    def _tile(self, axis: Symbol, scope: Scope) -> int:
        size = scope.coordinates[axis].size if axis in scope.coordinates else 1
        assert isinstance(size, int)
        return size

    def _span_offset(self, stage: loop.Stage, axis: Symbol, scope: Scope) -> Index | None:
        """The span's position where the axis starts, if the span is one stretch of it for the whole tile."""
        if stage.stop is None or stride_along(stage.position, axis) != 1 or self.varying_axes(stage, scope):
            return None
        others = symbols_of(stage.position - axis) & set(stage.declared)
        if any(other not in stage.parallel or other in scope.coordinates for other in others):
            return None
        return substitute(stage.position - axis, {other: scope.origins[other] for other in others})

    def _span(self, stage: loop.Stage, scope: Scope) -> tuple[Index, Index]:
        varying = self.varying_axes(stage, scope)
        # A tile's first point speaks for all of it along the other axes.
        scope = replace(scope, coordinates={a: scope.coordinates[a] for a in varying})
        lower, upper = (
            stage.granule * self._bound(end, stage.granule, scope) if end else 0
            for end in (stage.start, stage.stop)
        )
        return lower, upper

    def _bound(self, end: Value, granule: int, scope: Scope) -> Index:
        source = end.defined_by(loop.Stage)
        assert source is not None
        assert source.body.last is not None
        if (key := scope.key(source.body.last, source.kept)) not in scope.known:
            x, edges = self.bodies.read(source, scope), scope.edges(source.kept)
            symbol = scope.known[key] = fresh_symbol("end", LONGEST_SPAN // granule + 1, self.bodies.names)
            self.bodies.varies_along[symbol] = x.axes + self.bodies.axes_in(edges)
            scope.b.insert(
                Bind(self.bodies.spread(x, self.bodies.varies_along[symbol], scope), symbol, edges)
            )
        bound = scope.known[key]
        assert isinstance(bound, Symbol)
        return bound
