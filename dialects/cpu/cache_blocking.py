"""Cache blocking: a task goes through all its tiles for one part of K, and then through the next.

The sums wait in scratch meanwhile, and are added in the same order as before.
"""

from itertools import pairwise

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    highest,
    minimum,
    product,
    symbols_of,
    total,
    upper_bound,
)
from stepwell.dialects.core.ir import Block, Builder, Effect, Op, Value, Yield, yielded
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import DType, Tensor, Tile
from stepwell.dialects.scalar.ops import Bind, constant_of
from stepwell.dialects.tile.ops import Dot, For, Kernel, Let, Load, Scratch, Store, width

FEWEST_STEPS_IN_A_PART = 8
"""With fewer, moving the sums to scratch and back costs more than adding to them."""
LONGEST_PANEL = 1024
"""In steps. Where a part is longer and has partial sums of its own, those are blocked too."""


def most_steps(counter: Symbol) -> Index | None:
    return highest(counter.size) if highest(counter.size) <= 1 << 16 else upper_bound(counter.size)


def flat_scratch(kernel: Kernel, dtype: DType, length: Index) -> Value:
    return kernel.body.insert(Scratch(Tensor(dtype, (length,), (1,))), kernel.body.first).result


def new_scratch(kernel: Kernel, like: Tile, counters: list[Symbol]) -> tuple[Value, Index] | None:
    """Room for a tile at each step of some loops, and the offset of the current one's elements."""
    limits = [limit for counter in counters if (limit := most_steps(counter)) is not None]
    if len(limits) < len(counters):
        return None
    # Nested parts of a short sum take one step each, and the product of their limits could be gigabytes.
    limits[:-1] = [
        minimum(n, upper_bound(each.size) or n) for each, n in zip(counters[:-1], limits, strict=False)
    ]
    axes = sorted(like.axes, key=lambda axis: axis.name in kernel.schedule.lanes)
    panel = Tensor(like.dtype, (*limits, *map(width, axes))).contiguous()
    return flat_scratch(kernel, like.dtype, product(panel.shape)), panel.offset((*counters, *axes))


def block_k(kernel: Kernel) -> None:
    dots = kernel.body.find(Dot)
    if len(dots) != 1 or any(
        bind.parent is not kernel.body or bind.x.axes for bind in kernel.body.find(Bind)
    ):
        return
    moved = _move_parts_out(kernel, _loops_around_the_dot(kernel))
    while moved and _steps(loops := _loops_around_the_dot(kernel)[moved:]) > LONGEST_PANEL:
        if not (more := _move_parts_out(kernel, loops)):
            break
        moved += more


def _loops_around_the_dot(kernel: Kernel) -> list[For]:
    return [loop for loop in kernel.body.find(Dot)[0].ancestors() if isinstance(loop, For)][::-1]


def _steps(loops: list[For]) -> int:
    """Of one tile's sum."""
    return highest(product(loop.counter.size for loop in loops if loop.initial))


def _move_parts_out(kernel: Kernel, loops: list[For]) -> int:
    """Gives the number of loops that now lie around the tiles."""
    tile_loops = [loop for loop in loops if not loop.initial]
    parts = _parts(loops[len(tile_loops) : -1])
    while parts and _steps(loops[loops.index(parts[-1]) + 1 :]) < FEWEST_STEPS_IN_A_PART:
        parts.pop()
    if not tile_loops or not parts or loops[: len(tile_loops)] != tile_loops:
        return 0
    (start, *others), invariants = parts[0].initial, _invariants(parts[0], tile_loops[0])
    counters = [loop.counter for loop in tile_loops]
    is_ragged = any(symbols_of(loop.counter.size) & set(counters) for loop in parts)
    if others or constant_of(start) != 0 or invariants is None or is_ragged:
        return 0
    if any(isinstance(op, Let) for loop in tile_loops for op in loop.body):
        return 0  # The parts would move out of its scope.
    if not (found := new_scratch(kernel, Tile(start.dtype, start.axes), counters)):
        return 0
    (scratch, offset), b, values = found, Builder.ahead_of(tile_loops[0]), dict[Value, Value]()
    for loop in (*parts, *tile_loops):
        b = Builder(b.insert(For(loop.counter, Block())).body)
    for op in (
        *invariants,
        *(op for loop in parts[:-1] for op in loop.body if not isinstance(op, For | Yield)),
    ):
        b.insert(op.clone(values))
    steps, so_far = product(loop.counter.size for loop in parts), total(loop.counter for loop in parts)
    is_later = Bound(so_far - 1, total(loop.counter.size for loop in parts))
    (carried,) = parts[-1].body.arguments
    for op in list(parts[-1].body)[:-1]:
        if carried in op.operands:  # Loading the sums any sooner would tie up registers.
            values[carried] = b.emit(Load(scratch, offset, Tile(start.dtype, start.axes), mask=(is_later,)))
        b.insert(op.clone(values))
    b.insert(Store(scratch, offset, values[yielded(parts[-1].body)[0]]))
    any_steps = () if isinstance(steps, int) and steps else (Bound(0, steps),)
    parts[0].replace_with(
        Builder.ahead_of(parts[0]).emit(Load(scratch, offset, Tile(start.dtype, start.axes), mask=any_steps))
    )
    remove_dead_code(kernel.body)
    return len(parts)


def _parts(loops: list[For]) -> list[For]:
    """The outer loops of a sum, as far as each only passes its total on to the next."""
    for n, (outer, inner) in enumerate(pairwise(loops), 1):
        if inner.initial != tuple(outer.body.arguments) or yielded(outer.body) != inner.results:
            return loops[:n]
    return loops


def _invariants(loop: For, outermost: For) -> list[Op] | None:
    """What `loop` needs of the other ops inside `outermost`, if those can be computed again."""
    inside = set(loop.body.walk())
    needed = backward_slice(inside) - inside
    found = [op for op in outermost.body.walk() if op in needed]
    return found if all(op.effect is Effect.NONE for op in found) else None
