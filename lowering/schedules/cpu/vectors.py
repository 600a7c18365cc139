"""Which axes of a CPU kernel lie along its vectors, unless it is a product of matrices."""

from stepwell.dialects.core.index import Symbol, ceil_div, stride_along
from stepwell.dialects.core.ir import Op
from stepwell.dialects.loop.analysis import axes_behind, reusing_contractions
from stepwell.dialects.loop.ops import Access, Load, Stage, Store
from stepwell.dialects.scalar.functions import COSTLY_FUNCTIONS
from stepwell.dialects.scalar.ops import Apply
from stepwell.dialects.tile.accesses import GROUPS, NARROWEST_SQUARE, SHORT_STEPS
from stepwell.lowering.schedules.shape import KernelShape

# In instructions.
TRANSPOSING, ONE_LANE, JOINING_LANES, COSTLY = 6, 1.5, 10, 16

WORTH_LEAVING_CONTIGUOUS = 1.5
"""The gain for which vectors leave the contiguous axis. It is wide because the estimate ignores caches."""
WORTH_TRANSPOSING = 4096
"""The fewest points for which a kernel transposes in registers, which takes long to compile."""
WORTH_A_SQUARE = 12


def vector_axes(shape: KernelShape, lanes: int) -> list[Symbol]:
    """Those that are contiguous, unless they are so short that another does better."""
    possible = [axis for axis in shape.axes if axis not in shape.sorted and shape.size[axis] > 2]
    possible = [axis for axis in possible if axis not in shape.scanned or shape.size[axis] >= lanes]
    streamed = [axis for axis in shape.streamed() or shape.axes[-1:] if axis in possible]
    usual = _one_for_each_stage(shape, streamed)
    others = [
        _one_for_each_stage(shape, [axis, *streamed])
        for axis in possible
        if axis in shape.rows and axis not in shape.colliding
    ]
    best = min(others, key=lambda vectors: instructions(shape, vectors, lanes), default=usual)
    gain = instructions(shape, usual, lanes) / instructions(shape, best, lanes)
    return best if gain > WORTH_LEAVING_CONTIGUOUS else usual


def square_axis(shape: KernelShape, across: Symbol) -> Symbol | None:
    """An axis along which the accesses that cross `across` can move whole vectors, to be transposed."""
    is_plain = not shape.combining or (
        across in shape.rows and not shape.scanned and not reusing_contractions(shape.stages)
    )
    if not is_plain or shape.volume(shape.axes) < WORTH_TRANSPOSING:
        return None
    # Lane by lane, even a small share of a map's traffic would take most of its time.
    busy = shape.streamed() if shape.combining else shape.streamed(WORTH_A_SQUARE)
    return next((axis for axis in busy if axis is not across and shape.size[axis] >= NARROWEST_SQUARE), None)


def group_axis(shape: KernelShape, across: Symbol) -> Symbol | None:
    """A short axis whose elements a map stores between those of `across`, as a complex number's parts."""
    stores = [] if shape.combining else [op for stage in shape.stages for op in stage.body.find(Store)]
    for axis in (axis for axis in shape.free if axis.size in GROUPS):
        if any(
            (stride_along(op.offset, axis), stride_along(op.offset, across)) == (1, axis.size)
            for op in stores
        ):
            return axis
    return None


def _one_for_each_stage(shape: KernelShape, wanted: list[Symbol]) -> list[Symbol]:
    vectors: list[Symbol] = []
    for axis in wanted:
        if not any(axis in stage.declared and set(vectors) & set(stage.declared) for stage in shape.stages):
            vectors.append(axis)
    return vectors


def instructions(shape: KernelShape, vectors: list[Symbol], lanes: int) -> float:
    total = 1.0
    for stage in shape.stages:
        steps, each = shape.volume(stage.declared), float(sum(map(_length, stage.body)))
        if axis := next((axis for axis in vectors if axis in stage.declared), None):
            steps = steps // shape.size[axis] * ceil_div(shape.size[axis], lanes)
            each += sum(_to_move(shape, stage, access, axis, lanes) for access in stage.body.find(Access))
            each += JOINING_LANES * (axis is stage.scan)
            if axis in stage.reduce:
                total += JOINING_LANES * shape.volume(stage.parallel)
        total += steps * each
    return total


def _length(op: Op) -> int:
    return COSTLY if isinstance(op, Apply) and op.function in COSTLY_FUNCTIONS else 1


def _to_move(shape: KernelShape, stage: Stage, access: Access, axis: Symbol, lanes: int) -> float:
    """What one vector costs beyond a plain load or store."""
    step, along = stride_along(access.offset, axis), square_axis(shape, axis)
    if step == 1 or axis not in axes_behind(stage, access):
        return 0
    if along and step and stride_along(access.offset, along) == 1:
        return TRANSPOSING * lanes / min(shape.size[along], lanes)
    if isinstance(access, Load) and isinstance(step, int) and step in SHORT_STEPS:
        return 2 * abs(step)
    return ONE_LANE * lanes
