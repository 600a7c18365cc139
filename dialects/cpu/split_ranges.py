"""Index-set splitting: a loop is cut where its masks change, so that most pieces need none.

Each part of a concatenation then gets a loop of its own, and only the last tile of a row tests for its end.
"""

from itertools import groupby

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, is_less, is_within
from stepwell.dialects.core.ir import Block, Builder, Op, Value, substituted
from stepwell.dialects.core.masks import Bound, Mask
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import Tile
from stepwell.dialects.scalar.ops import Bind, Constant, Masked, ScalarBuilder
from stepwell.dialects.scalar.passes import clean_up
from stepwell.dialects.tile.ops import Access, Broadcast, Dot, For, Kernel, Load, MultiplyPanels, Store

MOST_STEPS, MOST_PIECES = 1024, 8
SHORT_BODY = 24
"""In ops. A longer body hides the tests of its masks, so it is copied only if that leaves work out."""


def _fails(bound: Bound) -> bool:
    return is_less(bound.index, 0) or is_less(bound.limit - 1, bound.index)


def _bounds(op: Op) -> Mask:
    return op.bounds if isinstance(op, Access) else op.mask if isinstance(op, Masked | Bind) else ()


_dropping = Rules(ScalarBuilder)


@_dropping.rule(Load, Store, Masked)
def drop_what_is_masked_out(op: Op, b: ScalarBuilder) -> Value | tuple[()] | None:
    if not any(map(_fails, _bounds(op))):
        return None
    if isinstance(op, Masked):
        return b.emit(Broadcast(op.otherwise, op.type))
    return b.emit(Constant(0, op.type)) if isinstance(op, Load) else ()


@_dropping.rule(Masked)
def drop_empty_mask(op: Masked, b: ScalarBuilder) -> Value | None:
    return None if op.mask else b.emit(Broadcast(op.x, op.type))


@_dropping.rule(Broadcast)
def drop_idle_broadcast(op: Broadcast, b: ScalarBuilder) -> Value | None:
    return op.x if Tile(op.x.dtype, op.x.axes) == op.type else None


def split_ranges(kernel: Kernel) -> None:
    if any(isinstance(op, Dot | MultiplyPanels) for op in kernel.body.walk()):
        return  # The passes that follow look for a product's loops in one piece.
    for loop in kernel.body.find(For):
        if not loop.body.find(For) and (lengths := _pieces(loop)):
            _split(kernel, loop, lengths)
    clean_up(kernel.body)


def _pieces(loop: For) -> list[int]:
    """The lengths of the stretches in which each bound always holds, always fails, or needs its test."""
    counter, steps = loop.counter, loop.counter.size
    bounds = list({bound: None for op in loop.body for bound in _bounds(op) if counter in bound.symbols})
    if not bounds or not isinstance(steps, int) or steps > MOST_STEPS:
        return []

    def verdicts(step: int) -> list[tuple[bool, bool]]:
        at_step = (substituted(bound, {counter: step}) for bound in bounds)
        return [(is_within(bound.index, bound.limit), _fails(bound)) for bound in at_step]

    pieces = [(key, len(list(run))) for key, run in groupby(range(steps), verdicts)]
    drops_work = any(fails for key, length in pieces if length > 1 for _, fails in key)
    is_worth_it = drops_work or (len(list(loop.body)) <= SHORT_BODY and steps >= 2 * len(pieces))
    return [length for _, length in pieces] if is_worth_it and 1 < len(pieces) <= MOST_PIECES else []


def _split(kernel: Kernel, loop: For, lengths: list[int]) -> None:
    carried, start = loop.initial, 0
    for length in lengths:
        counter = fresh_symbol(loop.counter.name, length, kernel.names)
        body = Block(value.type for value in carried)
        values = dict(zip(loop.body.arguments, body.arguments, strict=True))
        moved: dict[Symbol, Index] = {loop.counter: start + (counter if length > 1 else 0)}
        for op in loop.body:
            body.insert(op.clone(values, moved))
        _dropping(body)
        carried, start = Builder.ahead_of(loop).insert(For(counter, body, carried)).results, start + length
    loop.replace_with(*carried)
