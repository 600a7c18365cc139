"""Rows that a CPU keeps in scratch between two loops, as it does the exponentials of a softmax."""

import math
from collections.abc import Sequence

from stepwell.dialects.core.index import Index, Symbol, round_up
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.types import Tensor, Tile
from stepwell.dialects.loop.analysis import reusing_contractions, stages_behind
from stepwell.dialects.loop.ops import Read, Stage
from stepwell.dialects.scalar.functions import COSTLY_FUNCTIONS
from stepwell.dialects.scalar.ops import Apply
from stepwell.dialects.tile.ops import Load, Scratch, Store, width
from stepwell.lowering.loop_to_tile.bodies import BodyEmitter
from stepwell.lowering.loop_to_tile.scope import Scope

_WORTH_KEEPING = 32
"""Cheap ops for each element, counted in all the later loops that would repeat them."""


def _worth_keeping(group: Sequence[Stage], stages: list[Stage]) -> list[Stage]:
    """The costly stages that the loop of these reductions computes whole, and that a later loop needs."""
    first = group[0]
    if len(first.reduce) != 1 or first.mask or first.stop or reusing_contractions(stages):
        return []
    (axis,) = first.reduce

    def sources(stage: Stage) -> list[Stage]:
        read = (op.stage for op in stage.body.find(Read))
        return [each for each in read if axis in each.kept and not each.combiner]

    def computed_with(roots: Sequence[Stage], known: Sequence[Stage] = ()) -> list[Stage]:
        found = list(roots)
        for stage in found:
            found += [each for each in sources(stage) if each not in found and stage not in known]
        return found

    def is_costly(stage: Stage) -> bool:
        ops = [op for each in computed_with([stage]) for op in each.body.find(Apply)]
        loops = sum(1 for each in waiting if each.combiner and stage in computed_with([each]))
        return any(op.function in COSTLY_FUNCTIONS for op in ops) or loops * len(ops) >= _WORTH_KEEPING

    here = computed_with(group)[len(group) :]
    waiting = [s for s in stages if axis in s.declared and set(group) & set(stages_behind(s.body))]
    return [s for s in computed_with(waiting, here) if s in here and is_costly(s)]


class KeptRows:
    def __init__(self, kernel_body: Block, bodies: BodyEmitter) -> None:
        self.kernel_body, self.bodies = kernel_body, bodies
        self.axes: dict[Stage, Symbol] = {}

    def allocate(self, group: Sequence[Stage], stages: list[Stage], scope: Scope) -> dict[Stage, Value]:
        """Scratch for each stage that is worth it, and of which the loop sees one row at a time."""
        rows: dict[Stage, Value] = {}
        for stage in _worth_keeping(group, stages):
            (axis,) = group[0].reduce
            is_one_row = scope.tile_axes(stage.kept) == scope.tile_axes([axis])
            if axis not in scope.origins and is_one_row and self.axes.setdefault(stage, axis) is axis:
                length = round_up(axis.size, math.prod(map(width, scope.tile_axes([axis]))))
                scratch = Scratch(Tensor(stage.result.dtype, (length,), (1,)))
                rows[stage] = self.kernel_body.insert(scratch, self.kernel_body.first).result
        return rows

    def write(self, rows: dict[Stage, Value], scope: Scope) -> None:
        for stage, row in rows.items():
            x = self.bodies.spread(self.bodies.read(stage, scope), scope.tile_axes(stage.kept), scope)
            scope.b.insert(Store(row, scope.position(self.axes[stage]), x))

    def publish(self, rows: dict[Stage, Value], scope: Scope) -> None:
        """Once the loop has ended."""
        scope.known.update({self._key(stage, scope): row for stage, row in rows.items()})

    def read(self, stage: Stage, scope: Scope) -> Value | None:
        row = scope.known.get(self._key(stage, scope)) if stage in self.axes else None
        if not isinstance(row, Value):
            return None
        return scope.b.emit(
            Load(row, scope.position(self.axes[stage]), Tile(row.dtype, scope.tile_axes(stage.kept)))
        )

    def _key(self, stage: Stage, scope: Scope) -> tuple[Op, tuple[Index, ...]]:
        return scope.key(stage, (axis for axis in stage.kept if axis is not self.axes[stage]))
