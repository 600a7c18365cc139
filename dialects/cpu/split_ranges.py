"""Index-set splitting: a loop is cut where its masks change, so that most pieces need none.

Each part of a concatenation then gets a loop of its own, and only the last tile of a row tests for its end.
"""

from itertools import groupby

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    is_less,
    is_within,
    lowest,
    maximum,
    minimum,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Op, Value, substituted
from stepwell.dialects.core.masks import Bound, Mask
from stepwell.dialects.core.rewriter import Rules, remove_dead_code
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.prologues import packs
from stepwell.dialects.scalar.ops import Bind, Constant, Masked, ScalarBuilder
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.ops import Access, Broadcast, For, Kernel, Load, Store, width

FEWEST_STEPS, MOST_STEPS, MOST_PIECES = 8, 1024, 8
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
    for loop in kernel.body.find(For):
        # The loop that packs a panel stays whole, so that the next panel can be prefetched.
        if loop.body.find(For) or packs(loop):
            continue
        if lengths := _pieces(loop):
            _split(kernel, loop, lengths)
        elif len(list(loop.body)) <= SHORT_BODY and highest(loop.counter.size) >= FEWEST_STEPS:
            _peel(kernel, loop)
    remove_dead_code(kernel.body)


def piece_of(kernel: Kernel, loop: For, start: Index, length: Index, carried: tuple[Value, ...]) -> For:
    """A new loop ahead of `loop`, which takes some of its steps."""
    counter, body = fresh_symbol(loop.counter.name, length, kernel.names), Block(x.type for x in carried)
    values = dict(zip(loop.body.arguments, body.arguments, strict=True))
    moved: dict[Symbol, Index] = {loop.counter: start + (0 if length == 1 else counter)}
    for op in loop.body:
        body.insert(op.clone(values, moved))
    return Builder.ahead_of(loop).insert(For(counter, body, carried))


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
        piece = piece_of(kernel, loop, start, length, carried)
        _dropping(piece.body)
        carried, start = piece.results, start + length
    loop.replace_with(*carried)


def _peel(kernel: Kernel, loop: For) -> None:
    """For sizes that are known only at run time: first the steps whose tiles overhang no end."""
    counter, axes, whole, passed = loop.counter, kernel.layouts.keys(), loop.counter.size, set[Bound]()
    inside = {symbol for op in loop.body for symbol in op.declared} | gathered_axes(kernel).keys()
    for bound in dict.fromkeys(bound for op in loop.body for bound in _bounds(op)):
        step, own = stride_along(bound.index, counter), bound.symbols & axes
        rises = isinstance(step, int) and step > 0 and all(stride_along(bound.index, a) == 1 for a in own)
        is_plain = not bound.symbols & inside and not symbols_of(bound.limit) & {counter, *own}
        if step and rises and is_plain and lowest(bound.index) >= 0:
            last = substitute(bound.index, {counter: 0} | {axis: width(axis) - 1 for axis in own})
            whole = minimum(whole, maximum(ceil_div(bound.limit - last, step), 0))
            passed.add(bound)
    if not passed:
        return
    kept = {op: {f: getattr(op, f) for f in ("mask", "edges") if hasattr(op, f)} for op in loop.body}
    rest = piece_of(kernel, loop, whole, counter.size - whole, loop.initial)
    for op, masks in kept.items():
        op.update(**{name: tuple(b for b in mask if b not in passed) for name, mask in masks.items()})
    _dropping(loop.body)
    first = piece_of(kernel, loop, 0, whole, loop.initial)
    Builder.ahead_of(rest).insert(first)
    rest.update(initial=first.results)
    loop.replace_with(*rest.results)
