"""Unrolling: a loop takes several steps in each turn."""

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, substitute
from stepwell.dialects.core.ir import Block, Builder, Value, Yield, yielded
from stepwell.dialects.tile.ops import For


def unrolled(loop: For, steps: int, names: set[str]) -> For:
    """A new loop ahead of `loop`, which takes as many of its steps as fill whole turns."""
    turn = fresh_symbol(f"{loop.counter}_turn", loop.counter.size // steps, names)
    body = Block(value.type for value in loop.initial)
    carried = tuple(body.arguments)
    for step in range(steps):
        values: dict[Value, Value] = dict(zip(loop.body.arguments, carried, strict=True))
        symbols: dict[Symbol, Index] = {loop.counter: steps * turn + step}
        for symbol in (symbol for op in loop.body.walk() for symbol in op.declared):
            symbols[symbol] = fresh_symbol(symbol.name, substitute(symbol.size, symbols), names)
        for op in loop.body:
            if not isinstance(op, Yield):
                body.insert(op.clone(values, symbols))
        carried = tuple(values.get(x, x) for x in yielded(loop.body))
    if carried:
        body.insert(Yield(carried))
    return Builder.ahead_of(loop).insert(For(turn, body, loop.initial))
