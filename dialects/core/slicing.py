"""Backward slicing: the ops that other ops depend on."""

from collections.abc import Callable, Collection, Iterable

from stepwell.dialects.core.ir import Op, Value


def backward_slice(
    roots: Iterable[Op | None],
    short_of: Collection[Value] = (),
    implicit: Callable[[Op], Iterable[Op]] | None = None,
) -> set[Op]:
    """The `roots` and every op that they need, directly or not. It does not look into regions.

    The values in `short_of` count as given. `implicit` names what an op needs apart from its operands.
    """
    found, pending = set[Op](), list(roots)
    while pending:
        op = pending.pop()
        if op is not None and op not in found:
            found.add(op)
            pending += [x.op for x in op.operands if x not in short_of]
            if implicit:
                pending += implicit(op)
    return found
