"""When neighbouring positions of a tile are neighbours in memory."""

from stepwell.dialects.core.index import Index, Symbol, is_multiple, recombine, substitute, symbols_of
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.tile.ops import Access, Kernel, width

SHORT_STEPS = (-1, 2, 3, 4)
"""A CPU loads lanes that lie this far apart as one stretch of memory, and picks them from it."""
NARROWEST_SQUARE = 4
"""From this width on, it moves a tile along memory and transposes it in registers."""


def gathered_axes(kernel: Kernel) -> dict[Symbol, tuple[Symbol, ...]]:
    """For each symbol that holds data, the tile axes along which it varies."""
    return {bind.symbol: bind.x.axes for bind in kernel.body.find(Bind)}


def _in_runs(index: Index, axis: Symbol, run: int) -> tuple[Index, Symbol]:
    """`index` in terms of a run along the axis and a position in that run, which is the second result."""
    which, position = Symbol("which run", width(axis) // run), Symbol("position in run", run)
    return recombine(substitute(index, {axis: run * which + position})), position


def run_start(index: Index, axis: Symbol, run: int) -> Index | None:
    """The first value of `index` in each run along the axis, if it counts up by one from there."""
    in_runs, position = _in_runs(index, axis, run)
    return None if position in symbols_of(in_runs - position) else in_runs - position


def is_contiguous(access: Access, axis: Symbol, run: int, gathered: dict[Symbol, tuple[Symbol, ...]]) -> bool:
    jumps = any(axis in gathered.get(symbol, ()) for symbol in access.symbols)
    return not jumps and width(axis) % run == 0 and run_start(access.offset, axis, run) is not None


def is_aligned_run(index: Index, axis: Symbol, run: int) -> bool:
    start = run_start(index, axis, run)
    return start is not None and is_multiple(start, run)


def longest_run(access: Access, axis: Symbol, most: int, gathered: dict[Symbol, tuple[Symbol, ...]]) -> int:
    """The longest runs, of at most 16 bytes, that are aligned and that no bound cuts through."""

    def is_constant(index: Index) -> bool:
        in_runs, position = _in_runs(index, axis, run)
        return position not in symbols_of(in_runs)

    run = min(most & -most, 16 // access.buffer.dtype.bytes)
    while run > 1:
        whole = is_contiguous(access, axis, run, gathered) and is_aligned_run(access.offset, axis, run)
        if whole and all(
            is_constant(bound.limit)
            and (
                is_constant(bound.index)
                or (is_aligned_run(bound.index, axis, run) and is_multiple(bound.limit, run))
            )
            for bound in access.bounds
        ):
            break
        run //= 2
    return run
