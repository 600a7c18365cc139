"""Tiles and tasks for products of matrices on a CPU, chosen by an estimate of their time."""

from collections.abc import Iterator

from stepwell.dialects.core.index import Symbol, ceil_div, round_up
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.loop.analysis import is_triangular
from stepwell.dialects.targets.cpu import Cpu
from stepwell.lowering.schedules.shape import KernelShape, Product, Tiles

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

LONGEST_LINK, LONGEST_CAUSAL_LINK = 64, 32
"""The tile of the axis between two chained products. A causal mask skips only whole tiles."""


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


def one_product(
    shape: KernelShape, rows: Symbol, columns: Symbol, lanes: int, cpu: Cpu
) -> Iterator[tuple[Tiles, Tiles]]:
    """Tiles and blocks. A task takes many rows, so that one packed panel of columns serves many of them."""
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
                span = rounds * (panels + STARTING_A_TASK) + panels * WAITING_FOR_A_TASK
                blocks = {rows: steps * tiles[rows], columns: panels * tiles[columns]}
                yield span * steps * _step_time(vectors, tiles[rows], cpu), tiles, blocks

    flops = _step_flops(sum(shape.volume(stage.reduce) for stage in shape.combining), lanes, cpu)
    return (option[1:] for option in cheapest_first(options(), lambda option: option[0], Unit.FLOPS, flops))


def chained_products(
    shape: KernelShape, rows: Symbol, products: list[Product], lanes: int, cpu: Cpu
) -> Iterator[tuple[Tiles, Tiles]]:
    """Tiles and strips. Vectors run along the rows, so what lies between products never crosses lanes."""

    def time(vectors: int, strip: int) -> float:
        tasks = shape.tile_count(shape.rows, {rows: vectors * lanes})
        return ceil_div(tasks, cpu.cores) * _step_time(vectors, strip, cpu) / strip

    options = [(vectors, 1 << (most.bit_length() - 1)) for vectors, most in _register_tiles(cpu)]
    if has_span := any(stage.stop for stage in shape.stages):
        # A tile skips keys only if it lies within one of the span's blocks.
        options = [(vectors, strip) for vectors, strip in options if vectors.bit_count() == 1]
    is_causal = any(is_triangular(stage, axis) for stage in shape.stages for axis in stage.parallel)
    last, longest = products[-1].n, LONGEST_CAUSAL_LINK if is_causal else LONGEST_LINK
    flops = _step_flops(sum(shape.volume([p.n, *p.contraction.stage.reduce]) for p in products), lanes, cpu)
    for vectors, strip in cheapest_first(options, lambda option: time(*option), Unit.FLOPS, flops):
        tiles = {last: round_up(min(shape.size[last], WIDEST_WHOLE_AXIS), strip)}
        for link in (product.n for product in products if product.n is not last):
            evenly = ceil_div(shape.size[link], shape.tile_count([link], {link: longest}))
            tiles[link] = (
                round_up(evenly, strip) if shape.is_fixed(link) and not has_span else LONGEST_CAUSAL_LINK
            )
        yield tiles | {rows: vectors * lanes}, dict.fromkeys(tiles, strip)
