"""Tiles for a few rows times a matrix that is contiguous along K, as the weights of a linear layer are.

Packing would cost more than the product. So vectors lie along K, and the weights are decoded in registers.
"""

import math
from typing import NamedTuple

from stepwell.dialects.core.index import Symbol, calls_in, ceil_div, round_up, stride_along, substitute
from stepwell.dialects.core.types import DType
from stepwell.dialects.cpu.tabulate import ENTRIES, LOOKUP_LANES
from stepwell.dialects.loop.analysis import Contraction, cone, reusing_contractions
from stepwell.dialects.loop.ops import Load
from stepwell.dialects.loop.transforms.axes import FEWEST_ROWS
from stepwell.dialects.targets.cpu import Cpu, MatrixInstruction
from stepwell.dialects.tile.whole_numbers import is_exact_in
from stepwell.lowering.schedules.shape import KernelShape, Tiles

MOST_THIN_ROWS = 16
MOST_ROWS_BESIDE_A_PANEL = 6
"""Where a panel serves a faster instruction, or saves unpacking nibbles again, it pays sooner."""
TALLEST_TILE = 4
SHORTEST_K, TASK_COLUMNS = 16, 64
"""In vectors, as each sum ends by adding up its lanes. And enough columns to repay widening the rows."""


class Thin(NamedTuple):
    k: Symbol
    rows: Symbol | None
    lanes: int
    tiles: Tiles
    blocks: Tiles
    instruction: MatrixInstruction | None


def _largest_load(shape: KernelShape, contraction: Contraction, side: int) -> Load | None:
    loads = (
        op for op in cone(contraction.stage, [contraction.factors[side].value.op]) if isinstance(op, Load)
    )
    return max(loads, key=lambda load: shape.hint(load.buffer.tensor.numel), default=None)


def _per_element(load: Load | None, k: Symbol) -> int | None:
    """How many steps along K one element serves, if the elements are neighbours."""
    if load is None or stride_along(load.offset, k) == 1:
        return 1 if load else None
    counts = (c.right for c in calls_in(load.offset) if c.function == "//" and c.left is k)
    return next(
        (n for n in counts if n in (2, 4, 8) and stride_along(substitute(load.offset, {k: n * k}), k) == 1),
        None,
    )


def thin_product(
    shape: KernelShape, lanes: int, cpu: Cpu, for_panels: MatrixInstruction | None
) -> Thin | None:
    found = reusing_contractions(shape.stages)
    if not found or len(found) != len(shape.combining):
        return None
    first, (*taps, k) = found[0], shape.reduced
    if taps and not (first.is_product and list(first.stage.reduce) == shape.reduced):
        return None
    wide = max((0, 1), key=lambda side: shape.volume(first.own_axes(side)))
    columns, others = first.own_axes(wide), first.own_axes(1 - wide)
    packing = _per_element(_largest_load(shape, first, wide), k)
    if (
        len(others) > 1
        or not packing
        or shape.volume(shape.reduced) < SHORTEST_K * lanes
        or shape.size[k] < lanes
    ):
        return None
    rows, height = others[0] if others else None, shape.volume(others)
    instruction = _pairing(found, lanes, cpu)
    is_outrun = for_panels and for_panels is not instruction
    most = MOST_ROWS_BESIDE_A_PANEL if is_outrun else MOST_THIN_ROWS
    if taps:
        most = min(most, lanes // 2)  # More filters fill a vector well enough themselves.
    if packing > 1:
        most = min(most, MOST_ROWS_BESIDE_A_PANEL * (2 if instruction else 1))
    if rows and (len(found) > 1 or height > (most if shape.is_fixed(rows) else FEWEST_ROWS - 1)):
        return None
    is_decoded = any(f.value.dtype.is_half for f in first.factors) or packing > 1
    if _per_element(_largest_load(shape, first, 1 - wide), k) != 1 or not (rows or is_decoded):
        return None
    if packing > 1 and lanes != ENTRIES:
        lanes = LOOKUP_LANES  # Bytes that hold several weights are unpacked a whole register at a time.
    # Unpacking takes registers, and one row also keeps a partial sum for each group of weights.
    spare = cpu.vector_registers * (1 if packing == 1 else 2 if rows else 3) // 4
    sums = max((cpu.vector_registers - spare) * cpu.vector_bytes // (4 * lanes * len(found)), 1)
    tall = ceil_div(height, ceil_div(height, min(TALLEST_TILE, sums)))
    column, more = (
        max(reversed(columns), key=shape.size.__getitem__),
        min(sums // tall, TALLEST_TILE * min(packing, 2)),
    )
    if instruction:
        lanes = instruction.k  # Their sums still take one register.
    calls = (c for load in first.stage.body.find(Load) for c in calls_in(load.offset) if c.left is k)
    groups = [c.right for c in calls if isinstance(c.right, int) and c.right % lanes == 0]
    if rows and packing == 1:
        tiles = {k: lanes, column: more}
    else:
        # Memory delivers one long run of weights faster than several short ones.
        tiles = {k: math.gcd(lanes << (more.bit_length() - 1), *groups), column: 1}
    blocks = {column: round_up(min(TASK_COLUMNS, ceil_div(shape.size[column], cpu.cores)), tiles[column])}
    # A partial sum for each group of weights leaves the group's scale, and so its table, outside the loop.
    if packing > 1 and groups and min(groups) > tiles[k]:
        blocks[k] = min(groups)
    if rows:
        tiles[rows], blocks[rows] = tall, round_up(height, tall)
    return Thin(k, rows, lanes, tiles, blocks, instruction)


def _pairing(found: list[Contraction], lanes: int, cpu: Cpu) -> MatrixInstruction | None:
    """One that multiplies neighbouring bfloat16s in a vector.

    Whole numbers are decoded to float32, and narrowing them again would take longer than it saves.
    """
    factors = [factor.value for each in found for factor in each.factors]
    if not all(is_exact_in(x, DType.BF16) and not is_exact_in(x, DType.I8) for x in factors):
        return None
    usable = (each for each in cpu.matrix_instructions if not each.has_tiles and each.lanes == lanes)
    return next((each for each in usable if each.factors is DType.BF16), None)
