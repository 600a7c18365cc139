"""Transposing tiles in shared memory, where a kernel's accesses are contiguous along different axes.

In registers, a transposition fills whole sectors only if each thread moves a square of aligned runs. Here an
access that goes against the kernel's grain gets axes of its own, and so a layout that suits it.
"""

from collections import Counter
from itertools import takewhile

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, substitute
from stepwell.dialects.core.ir import Builder, Op, Value
from stepwell.dialects.core.types import Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.accesses import gathered_axes, is_consecutive
from stepwell.dialects.tile.ops import (
    Access,
    Axis,
    Dot,
    For,
    Kernel,
    Load,
    Shared,
    Sort,
    Store,
    volume,
    width,
)

SHORTEST_SIDE = 16
MOST_BYTES = 40 << 10
"""Several blocks should still fit in a multiprocessor."""
BANK_BYTES = 4


def transpose_in_shared(kernel: Kernel) -> None:
    if kernel.schedule.lanes or any(isinstance(op, Dot | Sort) for op in kernel.body.walk()):
        return
    gathered = gathered_axes(kernel)
    inner = {
        access: axis
        for access in kernel.body.find(Access)
        for axis in access.axes
        if is_consecutive(access, axis, 2, gathered)
    }
    traffic = Counter[Symbol]()
    for access, axis in inner.items():
        # What gathers keeps its axes. In a tie the loads are transposed, as they start together.
        traffic[axis] += _bytes(access) + (MOST_BYTES if access.symbols & gathered.keys() else 0)
        traffic[axis] += isinstance(access, Store)
    grain, room = max(traffic, key=traffic.__getitem__, default=None), MOST_BYTES
    for access, axis in inner.items():
        if grain is None or grain is axis or grain not in access.axes or access.symbols & gathered.keys():
            continue
        if min(width(axis), width(grain)) >= SHORTEST_SIDE and _bytes(access) <= room:
            room -= _bytes(access)
            _transpose(kernel, access, axis, grain)


def _bytes(access: Access) -> int:
    return volume(access.axes) * access.buffer.dtype.bytes


def _transpose(kernel: Kernel, access: Access, inner: Symbol, grain: Symbol) -> None:
    names, dtype = kernel.names, access.buffer.dtype

    def declare(stem: str, size: int) -> Symbol:
        return gpu.declare(kernel, Axis(fresh_symbol(stem, size, names))).axis

    own = {axis: declare(f"{axis}_turned", width(axis)) for axis in access.axes}
    # Rows are padded by one bank, so that a column spreads over all banks.
    place: Index = inner
    size = width(inner) + max(BANK_BYTES // dtype.bytes, 1)
    for axis in sorted((a for a in access.axes if a is not inner), key=lambda a: a is not grain):
        place, size = place + size * axis, size * width(axis)
    flat = Shared(dtype, declare(f"{inner}_row", 1), declare(f"{inner}_shared", size))
    matrix = gpu.declare(kernel, gpu.Allocate(flat)).result

    def exchanged(b: Builder, x: Value, axes: tuple[Symbol, ...]) -> Value:
        written, read = (place if inner in a else substitute(place, own) for a in (x.axes, axes))
        b.insert(gpu.Write(matrix, 0, written, x))
        return b.emit(gpu.Read(matrix, 0, read, Tile(dtype, axes)))

    if isinstance(access, Store):
        b = Builder.ahead_of(access)
        b.insert(access.clone({access.x: exchanged(b, access.x, tuple(own.values()))}, own))
        access.erase()
    else:
        last = _gather_loads(access)
        loaded = Builder.ahead_of(access).emit(access.clone({}, own))
        access.replace_with(exchanged(Builder.after(last), loaded, access.axes))


def _gather_loads(first: Op) -> Op:
    """Brings the loads that follow up to this one, as none would move past its barrier. Gives the last of
    them, or of the writes to shared memory after them, so that one barrier serves all."""
    ops = list(first.parent or ())
    later = list(takewhile(lambda op: not isinstance(op, For | Store), ops[ops.index(first) + 1 :]))
    declared, last = {symbol for op in later for symbol in op.declared}, first
    for op in later:
        if isinstance(op, Load) and not op.symbols & declared:
            last = Builder.after(last).insert(op)
    while isinstance(last.next, gpu.Write):
        last = last.next
    return last
