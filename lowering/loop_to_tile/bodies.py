"""A stage's scalar ops, applied to whole tiles."""

from collections.abc import Callable, Iterable

from stepwell.dialects.core.ancestry import lowering
from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, recombine
from stepwell.dialects.core.ir import Op, Value, substituted, symbols_in
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.types import Tile
from stepwell.dialects.loop import ops as loop
from stepwell.dialects.loop.analysis import axes_behind, cone, unused_binds
from stepwell.dialects.scalar.ops import Bind, Check, IndexValue, Masked
from stepwell.dialects.tile import ops as tile
from stepwell.lowering.loop_to_tile.scope import Scope


class BodyEmitter:
    def __init__(
        self, buffers: dict[Value, Value], names: set[str], read: Callable[[loop.Stage, Scope], Value]
    ) -> None:
        self.buffers, self.names, self.read = buffers, names, read
        self.varies_along: dict[Symbol, tuple[Symbol, ...]] = {}
        """The tile axes of each symbol that has more than one value in a tile."""

    def value(self, stage: loop.Stage, value: Value, scope: Scope) -> Value:
        return self.emit(stage, [value.op], scope)[0][value]

    def emit(
        self, stage: loop.Stage, roots: Iterable[Op | None], scope: Scope
    ) -> tuple[dict[Value, Value], dict[Symbol, Index]]:
        """Emit what the roots need, apart from effects. Gives the tiles and the indices that came of it."""
        values = dict(self.buffers)
        open_axes = [axis for axis in stage.declared if axis in scope.origins]
        symbols = {axis: scope.position(axis) for axis in open_axes}
        for op in cone(stage, [*roots, *unused_binds(stage)]):
            if isinstance(op, loop.Store | Check):
                continue
            key = scope.key(op, open_axes)
            if key not in scope.known:
                with lowering(op):
                    scope.known[key] = self._emit_op(stage, op, scope, values, symbols)
            if isinstance(emitted := scope.known[key], Symbol):
                symbols[op.declared[0]] = emitted
            else:
                values[op.result] = emitted
        return values, symbols

    def _emit_op(
        self,
        stage: loop.Stage,
        op: Op,
        scope: Scope,
        values: dict[Value, Value],
        symbols: dict[Symbol, Index],
    ) -> Value | Symbol:
        match op:
            case loop.Read():
                return self.read(op.stage, scope)
            case loop.Load(buffer):
                offset = recombine(substituted(op.offset, symbols))
                mask, edges = substituted(op.mask, symbols), scope.edges(axes_behind(stage, op))
                type = Tile(buffer.dtype, self.axes_in(offset, mask, edges))
                return scope.b.emit(tile.Load(values[buffer], offset, type, edges, mask=mask))
            case Bind(x, symbol):
                mask = needed(substituted(op.mask, symbols) + scope.edges(axes_behind(stage, op)))
                bound = fresh_symbol(symbol.name, symbol.limit, self.names)
                self.varies_along[bound] = values[x].axes + self.axes_in(mask)
                scope.b.insert(Bind(self.spread(values[x], self.varies_along[bound], scope), bound, mask))
                return bound
            case IndexValue(index, type):
                index = substituted(index, symbols)
                return scope.b.emit(IndexValue(index, Tile(type.dtype, self.axes_in(index))))
            case Masked(x, otherwise):
                return self.masked(values[x], substituted(op.mask, symbols), values[otherwise], scope)
        return scope.b.emit(op.clone(values))

    def effect(
        self, stage: loop.Stage, op: loop.Store | Check, scope: Scope, guard: tuple[Bound, ...]
    ) -> None:
        values, symbols = self.emit(stage, [op], scope)
        edges = scope.edges(stage.parallel)
        if isinstance(op, Check):
            scope.b.insert(Check(self.masked(values[op.condition], edges, True, scope), op.fault))
            return
        x = self.spread(values[op.x], scope.tile_axes(stage.parallel), scope)
        offset, combiner = recombine(substituted(op.offset, symbols)), op.combiner
        if combiner and op.over:
            over = scope.tile_axes([op.over])
            is_one_tile = over and op.over // over[0].size in op.index and not op.mask
            op.require(is_one_tile, f"a tile of {op.over} must be the points that share an element")
            terms = self.masked(x, scope.edges([op.over]), combiner.identity(x.dtype), scope)
            x, combiner = scope.b.emit(tile.Reduce(combiner, terms, over)), None
            edges = scope.edges(axis for axis in stage.parallel if axis is not op.over)
        mask = needed(substituted(op.mask, symbols) + edges + guard)
        scope.b.insert(tile.Store(values[op.buffer], offset, x, combiner, mask=mask))

    def axes_in(self, *attributes: object) -> tuple[Symbol, ...]:
        return tuple(axis for symbol in symbols_in(attributes) for axis in self.varies_along.get(symbol, ()))

    def masked(self, x: Value, mask: Mask, otherwise: Value | int | float, scope: Scope) -> Value:
        if not mask:
            return x
        fill = otherwise if isinstance(otherwise, Value) else scope.b.constant(otherwise, x.dtype)
        return scope.b.emit(Masked(x, fill, Tile(x.dtype, x.axes + fill.axes + self.axes_in(mask)), mask))

    def spread(self, x: Value, axes: tuple[Symbol, ...], scope: Scope) -> Value:
        type = Tile(x.dtype, x.axes + axes)
        return x if type == x.type else scope.b.emit(tile.Broadcast(x, type))
