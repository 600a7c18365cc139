"""Tiling: the loops that a schedule asks for, around the stages that they need.

Work is pulled from the stores. To have a stage's tile, its parallel axes must be open, and a reduction
then opens its own. A stage that several loops read is computed in each of them, unless a CPU keeps its row.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from stepwell.dialects.core.ancestry import lowering
from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    is_unit_stride,
    maximum,
    minimum,
    recombine,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Op, Value, Yield, substituted
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.types import Tile
from stepwell.dialects.loop import ops as loop
from stepwell.dialects.loop.analysis import (
    Contraction,
    Factor,
    as_contraction,
    cone,
    is_triangular,
    reusing_contractions,
    scattered_product,
    sharing_a_loop,
    stages_behind,
)
from stepwell.dialects.loop.transforms.online_softmax import depends_on
from stepwell.dialects.scalar.ops import Constant, ScalarBuilder
from stepwell.dialects.tile import ops as tile
from stepwell.lowering.loop_to_tile.bodies import BodyEmitter
from stepwell.lowering.loop_to_tile.kept_rows import KeptRows
from stepwell.lowering.loop_to_tile.reach import Reach, can_start_late
from stepwell.lowering.loop_to_tile.scope import Scope

Carried = Sequence[Value]
Step = Callable[[Scope, Carried], Carried]

CASCADE_LEVELS, JOINED_PARTS = 3, 16


def tile_kernel(kernel: loop.Kernel) -> tile.Kernel:
    return _Tiler(kernel).run()


def _is_online(group: list[loop.Stage]) -> bool:
    return group[-1].maximum is group[0].result


def _combine(stage: loop.Stage, scope: Scope, total: Value, term: Value) -> Value:
    assert stage.combiner is not None
    return scope.b.apply(stage.combiner.value, total, term)


def _rescaled(stage: loop.Stage, scope: Scope, total: Value, old_maximum: Value, new_maximum: Value) -> Value:
    exponent = scope.b.apply("mul", scope.b.apply("sub", old_maximum, new_maximum), stage.rate)
    return scope.b.apply("mul", total, scope.b.apply("exp2_flush", exponent))


class _Tiler:
    def __init__(self, kernel: loop.Kernel) -> None:
        assert kernel.schedule is not None
        self.kernel, self.schedule = kernel, kernel.schedule
        self.stages = loop.stages_of(kernel.body)
        self.axes = {axis.name: axis for stage in self.stages for axis in stage.declared}
        self.names = {size.name for size in kernel.sizes}
        self.body = Block(argument.type for argument in kernel.body.arguments)
        buffers = dict(zip(kernel.body.arguments, self.body.arguments, strict=True))
        self.bodies = BodyEmitter(buffers, self.names, self.result)
        self.reach, self.rows = Reach(self.bodies), KeptRows(self.body, self.bodies)

    def run(self) -> tile.Kernel:
        coordinates = {a: self.new_tile_axis(a) for a in reversed(self.axes.values()) if self.tile(a) > 1}
        whole: dict[Symbol, Index] = {a: 0 for a in self.axes.values() if self.tile_count(a, a.size) == 1}
        scope = Scope(ScalarBuilder(self.body), whole, coordinates, ChainMap())
        spread = [self.axes[name] for name in self.schedule.grid if self.axes[name] not in whole]
        grid = {
            a: fresh_symbol(f"{a}_block", ceil_div(a.size, self.block(a)), self.names)
            for a in spread
            if ceil_div(a.size, self.block(a)) != 1
        }
        sinks = [stage for stage in self.stages if stage.effects]

        def open_blocks(scope: Scope, axes: Sequence[Symbol]) -> Carried:
            if not axes:
                self.store_all(self.reduce_and_store(sinks, spread, scope), spread, scope)
                return ()
            block: Index = grid.get(axes[0], 0)
            longest_last = any(is_triangular(stage, axes[0]) for stage in self.stages)
            if axes[0] in grid and (longest_last or self.kernel.backwards):
                mirrored = fresh_symbol(f"{axes[0]}_block", grid[axes[0]].size, self.names)
                block = scope.b.insert(tile.Let(mirrored, mirrored.size - 1 - block)).symbol
            start = block * self.block(axes[0])
            length = minimum(self.block(axes[0]), axes[0].size - start)
            return self.tiles(
                scope, axes[0], start, length, (), lambda inner, _: open_blocks(inner, axes[1:]), sinks
            )

        open_blocks(scope, spread)
        kernel = self.kernel
        return tile.Kernel(
            kernel.label,
            self.body,
            kernel.sizes,
            kernel.size_hints,
            tuple(grid.values()),
            kernel.settled,
            schedule=self.schedule,
        )

    def tile(self, axis: Symbol) -> int:
        return self.schedule.extent(axis.name)

    def block(self, axis: Symbol) -> int:
        return self.schedule.block.get(axis.name, self.tile(axis))

    def tile_count(self, axis: Symbol, length: Index) -> Index:
        return ceil_div(length, self.tile(axis))

    def new_tile_axis(self, axis: Symbol) -> Symbol:
        stem = f"{axis}_copy" if axis.name in self.names else axis.name
        coordinate = fresh_symbol(stem, self.tile(axis), self.names)
        self.body.insert(tile.Axis(coordinate), self.body.first)
        self.bodies.varies_along[coordinate] = (coordinate,)
        return coordinate

    def repeat(
        self,
        scope: Scope,
        stem: str,
        count: Index,
        carried: Carried,
        step: Callable[[Scope, Index, Carried], Carried],
    ) -> Carried:
        if count == 1:
            return step(scope, 0, carried)
        body = Block(value.type for value in carried)
        counter = fresh_symbol(stem, count, self.names)
        if following := step(scope.inside(body), counter, body.arguments):
            body.insert(Yield(tuple(following)))
        return scope.b.insert(tile.For(counter, body, tuple(carried))).results

    def tiles(
        self,
        scope: Scope,
        axis: Symbol,
        start: Index,
        length: Index,
        carried: Carried,
        step: Step,
        users: Sequence[loop.Stage],
    ) -> Carried:
        """A loop over `length` positions of an axis, for the stages that are its `users`."""
        count = self.tile_count(axis, length)
        if axis.name in self.schedule.grid and self.block(axis) == self.tile(axis):
            count = 1
        if count != 1:
            self.reduce_ahead(scope, axis, users)

        starts_late = any(axis in user.reduce and can_start_late(user, axis) for user in users)

        def at_tile(inner: Scope, n: Index, held: Carried) -> Carried:
            origin = start + n * self.tile(axis)
            if self.schedule.target != "cpu" and starts_late:
                # This changes no origin, but gives it the range that a tensor map needs.
                origin = self.tile(axis) * minimum(
                    origin // self.tile(axis), self.tile_count(axis, axis.size) - 1
                )
            return step(inner.at(axis, origin), held)

        return self.repeat(scope, f"{axis}_tile", count, carried, at_tile)

    def reduce_ahead(self, scope: Scope, axis: Symbol, users: Sequence[loop.Stage]) -> None:
        """Emit the reductions that `users` need and that a loop over `axis` would only repeat."""
        for stage in stages_behind(op for user in users for op in user.body):
            ready = axis not in stage.parallel and all(a in scope.origins for a in stage.parallel)
            if stage.reduce and ready and stage not in users:
                self.result(stage, scope)

    def store_all(self, sinks: list[loop.Stage], spread: list[Symbol], scope: Scope) -> None:
        """What lacks an axis of the grid is stored by the first block along it."""
        for domain in dict.fromkeys(frozenset(sink.parallel) for sink in sinks):
            guard = needed(Bound(scope.origins[axis], 1) for axis in spread if axis not in domain)
            self.store([sink for sink in sinks if set(sink.parallel) == domain], scope, guard)

    def reduce_and_store(
        self, sinks: list[loop.Stage], spread: list[Symbol], scope: Scope
    ) -> list[loop.Stage]:
        """Let a reduction's loop store what it passes over anyway, to read it once. Gives the other sinks.

        A product's loops have their own passes, and store only further products.
        """
        if self.schedule.rows:
            return [sink for sink in sinks if not self.scatter_in_loop(sink, scope)]
        if self.schedule.target == "cpu" and reusing_contractions(self.stages):
            return sinks
        for stage in self.stages:
            over, is_open = set(stage.reduce), scope.origins.__contains__
            is_loop = not all(map(is_open, over)) and all(map(is_open, stage.parallel))
            # A mask or a span may shorten the loop.
            is_masked = any(bound.index in over or over & symbols_of(bound.limit) for bound in stage.mask)
            if is_loop and not is_masked and not stage.stop:
                passed = [
                    sink
                    for sink in sinks
                    if over <= set(sink.parallel)
                    and all(is_open(axis) or axis in over for axis in sink.parallel)
                    and not any(s.scan or over & set(s.reduce) for s in stages_behind(sink.body))
                ]
                if passed and scope.key(stage, stage.kept) not in scope.known:
                    with lowering(stage):
                        self.reduce(self.group(stage, scope), scope, partial(self.store_all, passed, spread))
                    sinks = [sink for sink in sinks if sink not in passed]
        return sinks

    def scatter_in_loop(self, sink: loop.Stage, scope: Scope) -> bool:
        """If the sink adds a product to memory, let a reduction over the same points do that at each step."""
        if not (store := scattered_product(sink)):
            return False
        for stage in (each for each in self.stages if each.reduce and not each.stop):
            is_alike = set(stage.declared) == set(sink.parallel) and stage.mask == store.mask
            if is_alike and scope.key(stage, stage.kept) not in scope.known:
                with lowering(stage):
                    self.reduce(self.group(stage, scope), scope, partial(self.scatter, sink, stage))
                return True
        return False

    def scatter(self, sink: loop.Stage, host: loop.Stage, scope: Scope) -> Op:
        """Sums one tile of terms, as if the sink were a reduction, and gives the store that adds them."""
        (store,), body, values = sink.body.find(loop.Store), Block(), dict[Value, Value]()
        for op in sink.body:
            body.insert(Yield((values[store.x],)) if op is store else op.clone(values))
        kept = tuple(axis for axis in sink.parallel if axis in symbols_of(store.offset))
        over = tuple(axis for axis in sink.parallel if axis not in kept)
        summed = loop.Stage(body, kept, over, combiner=store.combiner, mask=store.mask)
        # The host's own result has fixed the layout of these.
        own = {a: self.new_tile_axis(a) for a in kept if a in host.parallel and a in scope.coordinates}
        scope = replace(scope, coordinates={**scope.coordinates, **own})
        total = self.add_terms(summed, scope, self.start(summed, scope), ())
        offset = recombine(substituted(store.offset, {axis: scope.position(axis) for axis in kept}))
        summed.erase()
        return tile.Store(
            self.bodies.buffers[store.buffer], offset, total, store.combiner, mask=scope.edges(kept)
        )

    def store(self, sinks: list[loop.Stage], scope: Scope, guard: Mask) -> None:
        scans = [stage for stage in stages_behind(op for sink in sinks for op in sink.body) if stage.scan]
        scanned = {stage.scan for stage in scans}
        closed = sorted((a for a in sinks[0].parallel if a not in scope.origins), key=scanned.__contains__)
        self.kernel.require(
            len(scanned) <= 1 and scanned <= set(sinks[0].parallel), "stores a scan along its one axis"
        )

        def step(scope: Scope, totals: Carried) -> Carried:
            totals = [self.scan(stage, scope, total) for stage, total in zip(scans, totals, strict=True)]
            for sink in sinks:  # an update in place loads everything before it stores anything
                self.bodies.emit(sink, sink.effects, scope)
            for sink in sinks:
                for effect in sink.effects:
                    with lowering(effect):
                        self.bodies.effect(sink, effect, scope, guard)
            return totals

        def open_axes(scope: Scope, axes: Sequence[Symbol]) -> Carried:
            if axes and axes[0] not in scanned:
                return self.tiles(
                    scope, axes[0], 0, axes[0].size, (), lambda inner, _: open_axes(inner, axes[1:]), sinks
                )
            totals = [self.start(stage, scope) for stage in scans]
            self.tiles(scope, axes[0], 0, axes[0].size, totals, step, sinks) if axes else step(scope, totals)
            return ()

        open_axes(scope, closed)

    def scan(self, stage: loop.Stage, scope: Scope, total: Value) -> Value:
        """Makes the stage's tile known, and gives the running total after it."""
        assert stage.combiner is not None
        assert stage.scan is not None
        along = scope.tile_axes([stage.scan])
        x = running = self.bodies.spread(self.bodies.value(stage, stage.value, scope), along, scope)
        if stage.sorts:
            self.kernel.require(self.tile(stage.scan) == stage.scan.size, "a tile must hold the axis to sort")
            scope.known[scope.key(stage, stage.kept)] = scope.b.emit(tile.Sort(x, along[0], stage.bitonic))
            return total
        if along:
            running = scope.b.emit(tile.Scan(stage.combiner, x, along[0]))
            x = scope.b.emit(tile.Reduce(stage.combiner, x, along))
        scope.known[scope.key(stage, stage.kept)] = _combine(stage, scope, total, running)
        return _combine(stage, scope, total, x)

    def result(self, stage: loop.Stage, scope: Scope) -> Value:
        if (key := scope.key(stage, stage.kept)) not in scope.known:
            if stage.reduce:
                with lowering(stage):
                    self.reduce(self.group(stage, scope), scope)
            else:
                scope.known[key] = self.rows.read(stage, scope) or self.bodies.value(
                    stage, stage.value, scope
                )
        known = scope.known[key]
        assert isinstance(known, Value)
        return known

    def group(self, stage: loop.Stage, scope: Scope) -> list[loop.Stage]:
        if all(self.tile_count(axis, axis.size) == 1 for axis in stage.reduce) and not stage.stop:
            return [stage]
        ready = [
            other
            for other in self.stages
            if other.reduce == stage.reduce
            and all(axis in scope.origins for axis in other.parallel)
            and scope.key(other, other.kept) not in scope.known
        ]
        group = sharing_a_loop(stage, ready)
        # Scores that are only loaded are still in a CPU's cache for a second loop, which need not rescale.
        is_cached = self.schedule.target == "cpu" and not any(s.reduce for s in stages_behind(group[0].body))
        return [stage] if is_cached and _is_online(group) else group

    def start(self, stage: loop.Stage, scope: Scope, deferred: Sequence[Symbol] = ()) -> Value:
        assert stage.combiner is not None
        dtype = stage.result.dtype
        initial = stage.combiner.identity(dtype) if stage.initial is None else stage.initial
        return scope.b.emit(Constant(initial, Tile(dtype, scope.tile_axes((*stage.parallel, *deferred)))))

    def reduce(
        self, group: list[loop.Stage], scope: Scope, at_each_step: Callable[[Scope], Op | None] | None = None
    ) -> None:
        """An op that `at_each_step` gives is to end the step."""
        first = group[0]
        deferred = [axis for axis in first.reduce if axis.name in self.schedule.deferred]

        # Online softmax needs the running maximum at every step, so it gets no partial results.
        maxima, sums = (group[:1], group[1:]) if _is_online(group) else ([], group)
        keeps = self.schedule.target == "cpu" and not maxima
        rows = self.rows.allocate(group, self.stages, scope) if keeps else {}

        def zeros(scope: Scope) -> Carried:
            return [self.start(stage, scope, deferred) for stage in sums]

        def open_axes(scope: Scope, axes: Sequence[Symbol], carried: Carried) -> Carried:
            if not axes:
                last = at_each_step and at_each_step(scope)
                self.rows.write(rows, scope)
                totals = self.accumulate(group, scope, carried)
                if last:
                    scope.b.insert(last)
                return totals
            axis, (skipped, stop) = axes[0], self.reach.of(first, axes[0], scope)
            begin = skipped * self.tile(axis)
            length = maximum(stop - begin, 0) if first.stop or skipped != 0 else stop

            def rest(inner: Scope, held: Carried) -> Carried:
                return open_axes(inner, axes[1:], held)

            def in_parts(
                scope: Scope, start: Index, length: Index, spans: list[int], carried: Carried
            ) -> Carried:
                if not spans:
                    return self.tiles(scope, axis, start, length, carried, rest, group)
                span, *shorter = spans

                def partial_sum(inner: Scope, n: Index, held: Carried) -> Carried:
                    fresh, part = [*held[: len(maxima)], *zeros(inner)], minimum(span, length - n * span)
                    totals = list(in_parts(inner, start + n * span, part, shorter, fresh))
                    for position, stage in enumerate(sums, len(maxima)):
                        earlier = held[position]
                        if maxima:
                            earlier = _rescaled(stage, inner, earlier, held[0], totals[0])
                        totals[position] = _combine(stage, inner, earlier, totals[position])
                    return totals

                self.reduce_ahead(scope, axis, group)
                return self.repeat(scope, f"{axis}_part", ceil_div(length, span), carried, partial_sum)

            has_initial = any(stage.initial is not None for stage in sums)
            spans = [] if has_initial else self.spans(first, axis, minimum(length, axis.size))
            return in_parts(scope, begin, length, spans, carried)

        starts = [*(self.start(stage, scope) for stage in maxima), *zeros(scope)]
        for stage, total in zip(group, open_axes(scope, first.reduce, starts), strict=True):
            scope.known[scope.key(stage, stage.kept)] = self.fold(
                stage, total, scope.tile_axes(stage.parallel), scope
            )
        self.rows.publish(rows, scope)

    def spans(self, stage: loop.Stage, axis: Symbol, length: Index) -> list[int]:
        """What each level of partial sums covers of a reduce axis, longest first.

        On a CPU they cascade, so that no accumulator takes many steps however long the axis is at run time.
        A GPU or a chain of products has registers for one level only. A product with several K axes
        gets one too, as its packed operands would be padded to the longest span along every axis.
        """
        block = self.block(axis)
        if axis.name not in self.schedule.block or highest(length) <= block:
            return []
        has_several_k = len(stage.reduce) > 1 and as_contraction(stage) is not None
        if self.schedule.target != "cpu" or self.schedule.rolled or has_several_k:
            return [block]
        upper = (block * JOINED_PARTS**level for level in range(CASCADE_LEVELS - 1, 0, -1))
        return [*(span for span in upper if 2 * span < highest(length)), block]

    def fold(self, stage: loop.Stage, x: Value, kept: Sequence[Symbol], scope: Scope) -> Value:
        assert stage.combiner is not None
        over = tuple(axis for axis in x.axes if axis not in kept)
        return scope.b.emit(tile.Reduce(stage.combiner, x, over)) if over else x

    def accumulate(self, group: list[loop.Stage], scope: Scope, carried: Carried) -> Carried:
        first = group[0]
        positions = {axis: scope.position(axis) for axis in first.declared}
        mask = needed(substituted(first.mask, positions) + scope.edges(first.reduce))
        mask += self.reach.span_mask(first, scope)
        if not _is_online(group):
            return [
                self.add_terms(stage, scope, total, mask) for stage, total in zip(group, carried, strict=True)
            ]
        # Scores that are -inf where the mask fails give weights of zero, so the sums need no mask.
        (scores,) = (op.stage for op in first.body if isinstance(op, loop.Read))
        masked = self.bodies.masked(self.result(scores, scope), mask, -math.inf, scope)
        scope.known[scope.key(scores, scores.kept)] = masked
        peak = scope.known[scope.key(first, first.kept)] = self.add_terms(first, scope, carried[0], ())
        totals = [peak]
        for stage, total in zip(group[1:], carried[1:], strict=True):
            shrunk = _rescaled(stage, scope, total, carried[0], peak)
            totals.append(self.add_terms(stage, scope, shrunk, mask, zeroed_by=first))
        return totals

    def add_terms(
        self, stage: loop.Stage, scope: Scope, total: Value, mask: Mask, zeroed_by: loop.Stage | None = None
    ) -> Value:
        """`total` with one tile of the stage's terms combined into it."""
        assert stage.combiner is not None
        over = scope.tile_axes(stage.reduce)
        deferred = () if self.schedule.target == "cpu" else tuple(a for a in over if a in total.axes)
        if contraction := as_contraction(stage):
            with lowering(stage):
                a, b = (self.factor(contraction, factor, scope, zeroed_by) for factor in contraction.factors)
                return scope.b.emit(tile.Dot(a, b, total, deferred))
        x = self.bodies.spread(self.bodies.value(stage, stage.value, scope), over, scope)
        if not zeroed_by:
            x = self.bodies.masked(x, mask, stage.combiner.identity(x.dtype), scope)
        x = self.fold(stage, x, total.axes, scope)
        if deferred:
            return scope.b.emit(tile.Accumulate(stage.combiner, total, x, deferred))
        return _combine(stage, scope, total, x)

    def factor(
        self, contraction: Contraction, factor: Factor, scope: Scope, zeroed_by: loop.Stage | None
    ) -> Value:
        stage, outer = contraction.stage, scope
        axes = [axis for axis in stage.declared if axis in factor.axes and axis in scope.coordinates]
        shared = self.schedule.rows is not None and contraction.has_reuse and len(axes) == 2
        ops = cone(stage, [factor.value.op])
        in_place = self.schedule.prologue_in_registers and self.schedule.rows in [axis.name for axis in axes]
        if shared and not in_place and not any(source.combiner for source in stages_behind(ops)):
            # On its way to shared memory the factor is free to take a layout that suits its loads.
            scope = replace(
                scope, coordinates={**scope.coordinates, **{a: self.new_tile_axis(a) for a in axes}}
            )
        x = self.bodies.value(stage, factor.value, scope)
        if not (zeroed_by and depends_on(factor.value, zeroed_by)):
            own = tuple(bound for bound in stage.mask if bound.symbols & set(stage.declared) <= factor.axes)
            mask = substituted(own, {axis: scope.position(axis) for axis in factor.axes}) + scope.edges(
                stage.reduce
            )
            varying = self.reach.varying_axes(stage, scope)
            if varying <= factor.axes or not any(varying <= each.axes for each in contraction.factors):
                mask += self.reach.span_mask(stage, scope)
            x = self.bodies.masked(x, needed(mask), 0, scope)
        x = self.bodies.spread(x, scope.tile_axes(axes), scope)
        if not shared:
            return x
        offsets = [op.offset for op in ops if isinstance(op, loop.Load)]
        if self.schedule.tf32 and stage.tf32:
            x = scope.b.apply("round_tf32", x)
        if (self.schedule.tf32 and stage.tf32) or x.dtype.bytes == 1:
            axes.sort(key=stage.reduce.__contains__)  # The tensor cores take these only K-major.
        elif offsets and [is_unit_stride(offsets[-1], axis) for axis in axes] == [True, False]:
            axes.reverse()
        elif not offsets:  # An accumulator's threads hold neighbours along its columns.
            axes.sort(key=lambda axis: axis.name != self.schedule.rows)
        rows, columns = scope.tile_axes(axes)
        return scope.b.emit(tile.Copy(x, rows, columns, tile.Shared(x.dtype, *outer.tile_axes(axes))))
