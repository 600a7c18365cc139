"""Unrolling: a loop takes several steps in each turn."""

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, substitute
from stepwell.dialects.core.ir import Block, Builder, Op, Value, Yield, yielded
from stepwell.dialects.tile.ops import For


def renamed_clone(op: Op, values: dict[Value, Value], symbols: dict[Symbol, Index], names: set[str]) -> Op:
    """A copy that declares symbols of its own, which are added to `symbols`."""
    for symbol in (s for each in (op, *(op.region.walk() if op.region else ())) for s in each.declared):
        symbols[symbol] = fresh_symbol(symbol.name, substitute(symbol.size, symbols), names)
    return op.clone(values, symbols)


def unrolled(loop: For, steps: int, names: set[str]) -> For:
    """A new loop ahead of `loop`, which takes as many of its steps as fill whole turns."""
    turn = fresh_symbol(f"{loop.counter}_turn", loop.counter.size // steps, names)
    body = Block(value.type for value in loop.initial)
    carried = tuple(body.arguments)
    for step in range(steps):
        values: dict[Value, Value] = dict(zip(loop.body.arguments, carried, strict=True))
        symbols: dict[Symbol, Index] = {loop.counter: steps * turn + step}
        for op in loop.body:
            if not isinstance(op, Yield):
                body.insert(renamed_clone(op, values, symbols, names))
        carried = tuple(values.get(x, x) for x in yielded(loop.body))
    if carried:
        body.insert(Yield(carried))
    return Builder.ahead_of(loop).insert(For(turn, body, loop.initial))
