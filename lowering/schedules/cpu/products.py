"""Tiles and tasks for products of matrices on a CPU, chosen by an estimate of their time."""

import itertools
import math
from collections.abc import Iterator

from stepwell.dialects.core.index import Symbol, ceil_div, highest, round_up, stride_along
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.cpu.matrix_instructions import LONGEST_INTEGER_SUM, PANEL_BYTES
from stepwell.dialects.loop.analysis import cone, is_triangular
from stepwell.dialects.loop.ops import Load
from stepwell.dialects.loop.windows import largest_load
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.targets.cpu import Cpu, MatrixInstruction
from stepwell.dialects.tile.accesses import SHORT_STEPS
from stepwell.dialects.tile.whole_numbers import is_exact_in
from stepwell.lowering.schedules.shape import KernelShape, Product, Tiles, is_chain

WIDEST_WHOLE_AXIS = 128
MOST_ROWS = 264
"""How many rows of a product share one packed panel."""
MOST_PANELS = 8
"""How many panels share the rows, while those are in the L2 cache."""
WIDEST_PANEL = 4
"""In vectors. A wider one crowds the rows out of the L1 cache."""
CACHE_WAYS = 8
"""A tile's rows may all fall into one set of the L1 cache, so more of them than this evict each other."""
BUSY_SUMS = 10
"""Eight independent accumulators only just hide the latency of multiply-adds, and any stall then shows."""

# Overheads, as fractions of one panel's time: a task's first panel is not prefetched, and the other cores
# wait for the slowest one's last task.
STARTING_A_TASK, WAITING_FOR_A_TASK = 0.15, 0.25
PACKING_ROWS, GATHERING_ROWS = 1.5, 6
"""In the time of a panel that is one vector wide."""

MOST_PACKED = 384
"""The rows, and the columns, of a task with a matrix instruction. Its sums and rows fill the L2 cache."""
PACKING_A_ROW, PACKING_A_COLUMN = 4, 8
"""For each element, in multiply-adds of one lane."""
GATHERING = 48
"""The same, for a factor that is contiguous along neither of its axes."""

LONGEST_LINK, LONGEST_CAUSAL_LINK = 64, 32
"""The tile of the axis between two chained products. A causal mask skips only whole tiles."""
LONGEST_WHOLE_K = 256


def _step_time(vectors: int, scalars: int, cpu: Cpu) -> float:
    """The time to multiply so many vectors by so many broadcast scalars, counted in multiply-adds."""
    sums = vectors * scalars
    is_tight = sums + vectors + 1 == cpu.vector_registers
    return (max(sums, BUSY_SUMS) + vectors / 2 + scalars) * (1.05 if is_tight else 1)


def _register_tiles(cpu: Cpu) -> Iterator[tuple[int, int]]:
    """Counts of vectors, each with the most scalars that leave registers for the operands."""
    for vectors in range(1, WIDEST_PANEL + 1):
        yield vectors, min((cpu.vector_registers - vectors - 1) // vectors, CACHE_WAYS)


def _step_flops(steps: int, lanes: int, cpu: Cpu) -> int:
    """The FLOPs of the whole CPU, if each core does one multiply-add of vectors at each step."""
    return 2 * lanes * cpu.cores * steps


def _packs_rows(rows: Symbol, product: Product) -> bool:
    """Whether the broadcast factor is narrow, or is not contiguous along K."""
    stage, factor = product.contraction.stage, _factor_with(rows, product)
    loads = (op for op in cone(stage, [factor.op]) if isinstance(op, Load))
    return factor.dtype.is_narrow or any(stride_along(op.offset, stage.reduce[-1]) != 1 for op in loads)


def _factor_with(axis: Symbol, product: Product) -> Value:
    return next(factor.value for factor in product.contraction.factors if axis in factor.axes)


def _is_gathered(shape: KernelShape, own: Symbol, product: Product) -> bool:
    stage = product.contraction.stage
    load = largest_load(cone(stage, [_factor_with(own, product).op]), shape.hint)
    steps = [stride_along(load.offset, axis) for axis in (own, stage.reduce[-1])] if load else [1]
    return all(step not in (None, 1, *SHORT_STEPS) for step in steps)


def one_product(
    shape: KernelShape, rows: Symbol, product: Product, lanes: int, cpu: Cpu
) -> Iterator[tuple[Tiles, Tiles]]:
    """Tiles and blocks. A task takes many rows, so that one packed panel of columns serves many of them.

    If one task covers a symbolic number of rows, it has room for the more that a later call may bring.
    """
    columns, packing = product.n, PACKING_ROWS if _packs_rows(rows, product) else 0
    packing = GATHERING_ROWS if _is_gathered(shape, rows, product) else packing
    height, row_tasks = shape.size[rows], shape.tile_count([rows], {rows: MOST_ROWS})
    other_tasks = row_tasks * shape.volume(set(shape.rows) - {rows, columns})

    def options() -> Iterator[tuple[float, Tiles, Tiles]]:
        for vectors, tallest in _register_tiles(cpu):
            tall = ceil_div(height, ceil_div(height, tallest)) if shape.is_fixed(rows) else tallest
            tiles = {columns: vectors * lanes, rows: min(tall, height)}
            steps = ceil_div(ceil_div(height, row_tasks), tiles[rows])
            count = shape.tile_count([columns], tiles)
            for panels in range(1, min(count, MOST_PANELS) + 1):
                rounds = ceil_div(ceil_div(count, panels) * other_tasks, cpu.cores)
                span = rounds * (panels + STARTING_A_TASK + packing / vectors) + panels * WAITING_FOR_A_TASK
                tallest_block = steps if shape.is_fixed(rows) or row_tasks > 1 else MOST_ROWS // tiles[rows]
                blocks = {rows: tallest_block * tiles[rows], columns: panels * tiles[columns]}
                yield span * steps * _step_time(vectors, tiles[rows], cpu), tiles, blocks

    flops = _step_flops(sum(shape.volume(stage.reduce) for stage in shape.combining), lanes, cpu)
    return (option[1:] for option in cheapest_first(options(), lambda option: option[0], Unit.FLOPS, flops))


def matrix_instruction(shape: KernelShape, product: Product, cpu: Cpu) -> MatrixInstruction | None:
    """The fastest that rounds neither factor. K must fill half of a vector, and its last axis two words."""
    stage = product.contraction.stage
    if shape.element_bytes != 4:
        return None
    terms = highest(math.prod((axis.size for axis in stage.reduce), start=1))
    for each in cpu.matrix_instructions:
        is_exact = all(is_exact_in(factor.value, each.factors) for factor in product.contraction.factors)
        can_overflow = not each.sums.is_float and 2 * terms > LONGEST_INTEGER_SUM
        is_long = 2 * shape.volume(stage.reduce) >= each.k and shape.size[stage.reduce[-1]] >= 2 * each.group
        if is_exact and is_long and not can_overflow:
            return each
    return None


def chain_instruction(
    shape: KernelShape, rows: Symbol, products: list[Product], cpu: Cpu
) -> MatrixInstruction | None:
    """One for all of a kernel's products, if a tile can hold each K that does not link two of them.

    Its conditions treat M and N alike, so that all kernels which compute a product again sum it in one order.
    """
    found = {matrix_instruction(shape, product, cpu) for product in products}
    instruction = found.pop()
    if found or not instruction or not instruction.sums.is_float:
        return None
    links = {product.n for product in products}
    whole = {axis for product in products for axis in product.contraction.stage.reduce} - links
    fits = all(shape.is_fixed(k) and shape.size[k] <= LONGEST_WHOLE_K for k in whole)
    has_one_k = all(len(product.contraction.stage.reduce) == 1 for product in products)
    is_thin = min(shape.size[axis] for axis in (rows, *links)) < instruction.lanes
    is_gathered = any(stage.body.find(Bind) for stage in (each.contraction.stage for each in products))
    return instruction if fits and has_one_k and not is_thin and not is_gathered else None


def matrix_product(
    shape: KernelShape, rows: Symbol, product: Product, instruction: MatrixInstruction, cpu: Cpu
) -> Iterator[tuple[Tiles, Tiles]]:
    """Tiles and blocks. A task packs its own rows and columns, so large tasks pack least."""
    columns, k = product.n, product.contraction.stage.reduce[-1]
    is_narrow = shape.is_fixed(columns) and shape.size[columns] <= instruction.lanes
    panel = instruction.lanes if is_narrow else instruction.n
    tiles = {rows: min(instruction.m, CACHE_WAYS), columns: panel}
    other_tasks = shape.volume(set(shape.rows) - {rows, columns})
    a_row, a_column = (
        GATHERING if _is_gathered(shape, axis, product) else usual
        for axis, usual in ((rows, PACKING_A_ROW), (columns, PACKING_A_COLUMN))
    )
    longest = PANEL_BYTES // instruction.operands.bytes
    even = round_up(ceil_div(shape.size[k], shape.tile_count([k], {k: longest})), instruction.k)
    parts = {k: longest} if not shape.is_fixed(k) else {k: even} if shape.size[k] > even else {}

    def options() -> Iterator[tuple[float, Tiles]]:
        heights, widths = (
            _even_blocks(shape.size[axis], unit, MOST_PACKED)
            for axis, unit in ((rows, instruction.height(panel)), (columns, panel))
        )
        for height, width in itertools.product(heights, widths):
            blocks = {rows: height, columns: width}
            rounds = ceil_div(shape.tile_count(blocks, blocks) * other_tasks, cpu.cores)
            task = height * width / instruction.speed + a_row * height + a_column * width
            yield (rounds + WAITING_FOR_A_TASK) * task / instruction.lanes, blocks

    flops = _step_flops(shape.volume(product.contraction.stage.reduce), instruction.lanes, cpu)
    for _, blocks in cheapest_first(options(), lambda option: option[0], Unit.FLOPS, flops):
        yield tiles, blocks | parts


def _even_blocks(size: int, unit: int, most: int) -> list[int]:
    """The multiples of `unit` that divide an axis among some number of tasks as evenly as they can."""
    return sorted({round_up(ceil_div(size, ceil_div(size, n)), unit) for n in range(unit, most + 1, unit)})


def chained_products(
    shape: KernelShape,
    rows: Symbol,
    products: list[Product],
    lanes: int,
    cpu: Cpu,
    instruction: MatrixInstruction | None,
) -> Iterator[tuple[Tiles, Tiles]]:
    """Tiles and strips. Vectors run along the rows, so what lies between products never crosses lanes."""

    def time(vectors: int, strip: int) -> float:
        tasks = shape.tile_count(shape.rows, {rows: vectors * lanes})
        return ceil_div(tasks, cpu.cores) * _step_time(vectors, strip, cpu) / strip

    options = [(vectors, 1 << (most.bit_length() - 1)) for vectors, most in _register_tiles(cpu)]
    if (has_span := any(stage.stop for stage in shape.stages)) or instruction:
        # A tile skips keys only if it lies within one of the span's blocks, and panels pair their vectors.
        options = [(vectors, strip) for vectors, strip in options if vectors.bit_count() == 1]
    is_causal = any(is_triangular(stage, axis) for stage in shape.stages for axis in stage.parallel)
    last, longest = products[-1].n, LONGEST_CAUSAL_LINK if is_causal else LONGEST_LINK
    # Each tile of the last product's columns repeats the earlier products.
    widest = LONGEST_WHOLE_K if is_chain(products) else WIDEST_WHOLE_AXIS
    flops = _step_flops(sum(shape.volume([p.n, *p.contraction.stage.reduce]) for p in products), lanes, cpu)
    for vectors, strip in cheapest_first(options, lambda option: time(*option), Unit.FLOPS, flops):
        unit = instruction.k if instruction else strip
        tiles = {last: round_up(min(shape.size[last], widest), unit)}
        for link in (product.n for product in products if product.n is not last or last in shape.reduced):
            evenly = ceil_div(shape.size[link], shape.tile_count([link], {link: longest}))
            tiles[link] = (
                round_up(evenly, unit) if shape.is_fixed(link) and not has_span else LONGEST_CAUSAL_LINK
            )
        if instruction:
            tiles |= {p.k: round_up(shape.size[p.k], unit) for p in products if p.k not in tiles}
        yield tiles | {rows: vectors * lanes}, dict.fromkeys(tiles, strip)
