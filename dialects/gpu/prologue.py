"""Feeding a prologue that runs in the consumers' registers, as the decoding of quantised weights does.

What it reads goes to shared memory as it is, by TMA or `cp.async`, so that many tiles are in flight. The
consumers pick their elements from there, in the layout that the tensor cores take a left operand in.
"""

from stepwell.dialects.core.index import Symbol, ceil_div, fresh_symbol, is_multiple, recombine, substitute
from stepwell.dialects.core.ir import Builder, substituted
from stepwell.dialects.core.masks import Bound, Mask
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.accesses import gathered_axes, repeats_along
from stepwell.dialects.tile.ops import Axis, Copy, Kernel, Load, Shared, width
from stepwell.dialects.tile.passes import simplify

SHORTEST_ROW_BYTES = 32


def stage_prologue(kernel: Kernel) -> None:
    if not kernel.schedule.prologue_in_registers:
        return
    copies = [c for c in kernel.body.find(Copy) if (c.rows, c.columns) == (c.type.rows, c.type.columns)]
    prologue = backward_slice(copy.x.op for copy in copies)
    prologue |= backward_slice(
        bind for bind in kernel.body.walk() if gathered_axes(kernel).keys() & bind.declared
    )
    for load in kernel.body.find(Load):
        is_matrix = len(load.axes) == 2 and not load.symbols & gathered_axes(kernel).keys()
        if load in prologue and is_matrix and load.type.dtype is not DType.BOOL:
            _stage(kernel, load)
    simplify(kernel)


def _stage(kernel: Kernel, load: Load) -> None:
    """Several positions along the columns may read one element, as two 4-bit weights share a byte."""
    period = {axis: _period(load, axis) for axis in load.axes}
    for rows, columns in (load.axes, load.axes[::-1]):
        one_period = Symbol(f"{columns} in a period", period[columns])
        repeats = repeats_along(recombine(substitute(load.offset, {columns: one_period})), one_period)
        if not repeats or period[columns] // repeats * load.type.dtype.bytes % SHORTEST_ROW_BYTES:
            continue
        names = kernel.names
        sizes = (rows, period[rows]), (columns, period[columns] // repeats)
        row, column = (fresh_symbol(f"{axis}_stored", size, names) for axis, size in sizes)
        mask, edges = (
            _in_elements(substituted(bounds, {rows: row}), columns, column, repeats)
            for bounds in (load.mask, load.edges)
        )
        if mask is None or edges is None:
            continue
        for axis in (row, column):
            gpu.declare(kernel, Axis(axis))
        b, dtype = Builder.ahead_of(load), load.type.dtype
        offset = recombine(substitute(load.offset, {rows: row, columns: repeats * column}))
        stored = b.emit(Load(load.buffer, offset, Tile(dtype, (row, column)), edges, mask=mask))
        # The matrix has axes of its own, so that its copy is free to take a layout that suits the load.
        matrix = [
            gpu.declare(kernel, Axis(fresh_symbol(f"{a}_shared", a.size, names))) for a in (row, column)
        ]
        shared = b.emit(Copy(stored, row, column, Shared(dtype, *(each.axis for each in matrix))))
        elements = b.emit(
            gpu.Read(shared, rows % period[rows], columns % period[columns] // repeats, load.type)
        )
        b.insert(gpu.Fence())  # No mbarrier alone keeps TMA's next write behind a thread's read.
        load.replace_with(elements)
        return


def _period(load: Load, axis: Symbol) -> int:
    """After so many positions it reads the same elements again, as for each part of a float32."""
    is_masked = any(axis in bound.symbols for bound in load.bounds)
    lengths = (n for n in range(16, width(axis), 16) if width(axis) % n == 0 and not is_masked)
    return next((n for n in lengths if substitute(load.offset, {axis: axis % n}) == load.offset), width(axis))


def _in_elements(mask: Mask, axis: Symbol, element: Symbol, repeats: int) -> Mask | None:
    """The mask for whole elements of memory, unless it takes only some of the positions that read one."""
    bounds = []
    for bound in mask:
        first = substitute(bound.index, {axis: repeats * element})
        if axis not in bound.symbols:
            bounds.append(bound)
        elif first - repeats * element + axis == bound.index and is_multiple(first, repeats):
            if not is_multiple(bound.limit, repeats):
                return None
            bounds.append(Bound(first // repeats, ceil_div(bound.limit, repeats)))
        else:
            return None
    return tuple(bounds)
