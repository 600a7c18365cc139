"""A `graph.while` that only counts up to a known limit becomes a `graph.repeat`.

The host then never waits for a GPU to tell it whether there is another turn.
"""

from stepwell.dialects.core.index import Index, ceil_div, maximum
from stepwell.dialects.core.ir import Builder, Value
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.control import Repeat, While
from stepwell.dialects.graph.ops import Func, Update
from stepwell.dialects.scalar.ops import Apply, Constant, IndexValue


def _known(x: Value) -> Index | None:
    if isinstance(x.op, Constant) and x.dtype is DType.I64:
        return int(x.op.value)
    return x.op.index if isinstance(x.op, IndexValue) and x.dtype is DType.I64 else None


def _new_value(region: Func, position: int) -> Apply | None:
    updates = [op for op in region.body.find(Update) if op.argument is region.body.arguments[position]]
    return updates[0].x.defined_by(Apply) if len(updates) == 1 else None


def _turns(loop: While) -> Index | None:
    test, body = loop.region_named(loop.test), loop.region_named(loop.function)
    compared, counters = _new_value(test, 0), test.body.arguments[1 : 1 + len(loop.results)]
    only_compares = all(isinstance(op, Apply | Constant | IndexValue) for op in list(test.body)[:-2])
    if not (only_compares and compared and compared.function in ("lt", "le")):
        return None
    if (counter := compared.inputs[0]) not in counters:
        return None
    added = _new_value(body, position := counters.index(counter))
    if not (added and added.function == "add" and added.inputs[0] is body.body.arguments[position]):
        return None
    start, step, limit = map(_known, (loop.initial[position], added.inputs[1], compared.inputs[1]))
    if start is None or limit is None or not isinstance(step, int) or step <= 0:
        return None
    return maximum(ceil_div(limit + (compared.function == "le") - start, step), 0)


def count_loops(module: Module) -> None:
    for loop in module.find(While):
        if (turns := _turns(loop)) is not None:
            repeat = Repeat(loop.function, loop.inputs, loop.types, loop.initial, turns, sizes=loop.sizes)
            loop.replace_with(*Builder.ahead_of(loop).insert(repeat).results)
