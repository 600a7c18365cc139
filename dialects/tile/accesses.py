"""When neighbouring positions of a tile are neighbours in memory."""

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    constant_part,
    is_multiple,
    recombine,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.tile.ops import Access, Kernel, Load, width

SHORT_STEPS = (-1, 2, 3, 4)
"""A CPU loads lanes that lie this far apart as one stretch of memory, and picks them from it."""
GROUPS = (2, 4)
"""It interleaves so many vectors in registers, to store them as one stretch."""
NARROWEST_SQUARE = 4
"""From this width on, it moves a tile along memory and transposes it in registers."""

Gathered = dict[Symbol, tuple[Symbol, ...]]


def gathered_axes(kernel: Kernel) -> Gathered:
    """For each symbol that holds data which varies within a tile, the axes along which it does.

    Any other bound symbol is uniform, and may stand wherever a loop's counter may.
    """
    return {bind.symbol: bind.x.axes for bind in kernel.body.find(Bind) if bind.x.axes}


def _in_runs(index: Index, axis: Symbol, run: int) -> tuple[Index, Symbol]:
    """`index` in terms of a run along the axis and a position in that run, which is the second result."""
    which, position = Symbol("which run", width(axis) // run), Symbol("position in run", run)
    return recombine(substitute(index, {axis: run * which + position})), position


def run_start(index: Index, axis: Symbol, run: int) -> Index | None:
    """The first value of `index` in each run along the axis, if it counts up by one from there."""
    in_runs, position = _in_runs(index, axis, run)
    return None if position in symbols_of(in_runs - position) else in_runs - position


def repeats_along(index: Index, axis: Symbol) -> int | None:
    """The `n` for which `index` moves along the axis as `axis // n` does, if there is one."""
    counts = (n for n in (1, 2, 4, 8, 16, 32) if width(axis) % n == 0)
    return next((n for n in counts if axis not in symbols_of(recombine(index - axis // n))), None)


def window_of(index: Index, axis: Symbol, run: int) -> tuple[Index, list[int]] | None:
    """For an index that steps unevenly: its least value in each run, and how far each position is from it."""
    if stride_along(index, axis) is not None or width(axis) % run:
        return None
    in_runs, position = _in_runs(index, axis, run)
    places = [recombine(substitute(in_runs, {position: n})) for n in range(run)]
    gaps = [gap for place in places if isinstance(gap := place - places[0], int)]
    return (places[0] + min(gaps), [gap - min(gaps) for gap in gaps]) if len(gaps) == run else None


def descends(access: Access, axis: Symbol | None) -> bool:
    """Whether it runs backwards through memory along the axis, as a flipped tensor does."""
    return axis is not None and stride_along(access.offset, axis) == -1


def _ascending(access: Access, axis: Symbol) -> Index:
    """Its offset, with the tile mirrored if it descends."""
    return substitute(access.offset, {axis: width(axis) - 1 - axis} if descends(access, axis) else {})


def _counts_up(access: Access, offset: Index, axis: Symbol, run: int, gathered: Gathered) -> bool:
    jumps = any(axis in gathered.get(symbol, ()) for symbol in access.symbols)
    return not jumps and width(axis) % run == 0 and run_start(offset, axis, run) is not None


def is_contiguous(access: Access, axis: Symbol, run: int, gathered: Gathered) -> bool:
    return _counts_up(access, access.offset, axis, run, gathered)


def is_consecutive(access: Access, axis: Symbol, run: int, gathered: Gathered) -> bool:
    """Whether each run is a stretch of memory, in either direction."""
    return _counts_up(access, _ascending(access, axis), axis, run, gathered)


def is_aligned_run(index: Index, axis: Symbol, run: int) -> bool:
    start = run_start(index, axis, run)
    return start is not None and is_multiple(start, run)


def longest_run(access: Access, axis: Symbol, most: int, gathered: Gathered) -> int:
    """The longest runs, of at most 16 bytes, that are aligned and that no bound cuts through."""

    run, offset = min(most & -most, 16 // access.buffer.dtype.bytes), _ascending(access, axis)
    while run > 1:
        is_whole = _counts_up(access, offset, axis, run, gathered) and is_aligned_run(offset, axis, run)
        if is_whole and _masks_whole_runs(access, axis, run):
            break
        run //= 2
    return run


def _masks_whole_runs(access: Access, axis: Symbol, run: int) -> bool:
    def is_constant(index: Index) -> bool:
        in_runs, position = _in_runs(index, axis, run)
        return position not in symbols_of(in_runs)

    return all(
        is_constant(bound.limit)
        and (
            is_constant(bound.index)
            or (is_aligned_run(bound.index, axis, run) and is_multiple(bound.limit, run))
        )
        for bound in access.bounds
    )


def aligned_window(load: Load, axis: Symbol, run: int) -> int | None:
    """How many aligned elements, of at most 16 bytes, hold a run that repeats some or skips others."""
    found = window_of(load.offset, axis, run)
    if found is None or not _masks_whole_runs(load, axis, run):
        return None
    start, gaps = found
    count = 1 << max(gaps).bit_length()
    lead = constant_part(start) % count
    is_inside = is_multiple(load.buffer.tensor.span, count) and lead + max(gaps) < count
    fits = 1 < count <= 16 // load.buffer.dtype.bytes
    return count if fits and is_inside and is_multiple(start - lead, count) else None
