"""Passing origins from op to op, where building and cloning do not do so by themselves."""

from itertools import takewhile

from stepwell.dialects.core.ir import Block, Effect, Op
from stepwell.dialects.core.origins import Origin, coming_from, joined, sources


def lowering(op: Op | None) -> coming_from:
    """For a `with` around the code that turns `op` into ops of the next level."""
    return coming_from(Origin((op.origin,), op.name) if op else None)


def origin_within(op: Op) -> Origin | None:
    """The origins of `op` and of all in its region, as one."""
    return joined(each.origin for each in (op, *(op.region.walk() if op.region else ())))


def absorb(kept: Op, twin: Op) -> None:
    """`kept` now stands for its equal `twin` as well, and so does each op in its region."""
    if kept.origin is not twin.origin:
        kept.origin = joined((kept.origin, twin.origin))
    if kept.region and twin.region and kept is not twin:
        for pair in zip(kept.region, twin.region, strict=True):
            absorb(*pair)


def share(kept: Op, twin: Op) -> None:
    """For a common subexpression. A constant that several lines share would tie all its users together."""
    if not _is_constant(kept):
        absorb(kept, twin)
    elif _first_location(kept) == _first_location(twin):
        kept.origin = joined((twin.origin, kept.origin))  # Newest first, so that a search ends soon.
    else:
        kept.origin = None


def _first_location(op: Op) -> str | None:
    return next((source.location for source in sources(op.origin)), None)


def adopt_orphans(block: Block) -> None:
    """Give each op without an origin that of its users, its operands or the op around it, in that order."""
    orphans = [op for op in block.walk() if op.origin is None and not _is_constant(op)]
    for op in reversed(orphans):
        op.origin = next((user.origin for x in op.results for user in x.users if user.origin), None)
    for op in orphans:
        relatives = (
            *(x.op for x in op.operands),
            *takewhile(lambda around: around.region is not block, op.ancestors()),
        )
        op.origin = op.origin or next((each.origin for each in relatives if each and each.origin), None)


def _is_constant(op: Op) -> bool:
    return op.effect is Effect.NONE and not op.operand_fields
