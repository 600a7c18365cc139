"""Laying a tile's axes along a CPU's vectors, and keeping its edges inside their buffers."""

from stepwell.dialects.core.index import (
    Call,
    Index,
    minimum,
    product,
    stride_along,
    symbols_of,
    terms_of,
    total,
)
from stepwell.dialects.core.ir import substituted
from stepwell.dialects.tile.layout import lane_count, lanes, layout_of, registers
from stepwell.dialects.tile.ops import Axis, Kernel, Load, Store, width


def assign_lanes(kernel: Kernel) -> None:
    for declaration in kernel.body.find(Axis):
        count = kernel.schedule.lanes.get(declaration.axis.name, 1)
        kernel.require(width(declaration.axis) % count == 0, "a tile must be a whole number of vectors")
        declaration.layout = layout_of(registers(width(declaration.axis) // count), lanes(count))
    for op in kernel.body.walk():
        for result in op.results:
            along = [a for a in getattr(result.type, "axes", ()) if a.name in kernel.schedule.lanes]
            kernel.require(len(along) <= 1, f"a tile cannot have vectors along all of {along}")


def clamp_edges(kernel: Kernel) -> None:
    """Past an edge, load the last row again: that needs no test, unlike leaving the row out."""
    layouts = kernel.layouts
    for load in kernel.body.find(Load):
        if len(load.axes) > 2:
            continue  # Sliding windows would no longer share their loads.
        in_vectors = [
            a for a in load.axes if a.name in kernel.schedule.lanes or lane_count(layouts[a] or ()) > 1
        ]
        for edge in load.edges:
            (axis,) = symbols_of(edge.index) & set(load.axes)
            # A transposition or a copy moves neighbours together, and must know that they are.
            is_copied = all(isinstance(user, Store) for user in load.result.users)
            is_run = (in_vectors or is_copied) and stride_along(load.offset, axis) == 1
            if axis not in in_vectors and not is_run and stride_along(edge.index, axis) == 1:
                clamped = {axis: minimum(axis, edge.limit - 1 - (edge.index - axis))}
                load.offset, load.mask = substituted((load.offset, load.mask), clamped)
                load.edges = tuple(other for other in load.edges if other != edge)


def unclamped(load: Load) -> Index:
    """Its offset as it was before `clamp_edges`."""

    def plain(atom: Index) -> Index:
        sides = (atom.left, atom.right) if isinstance(atom, Call) and atom.function == "min" else ()
        return next((side for side in sides if side in load.axes), atom)

    return total(n * product(map(plain, atoms)) for atoms, n in terms_of(load.offset).items())
