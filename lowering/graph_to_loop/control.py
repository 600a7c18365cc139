"""From control flow over values to control flow over buffers."""

from collections.abc import Mapping

from stepwell.dialects.core.ir import Block, Builder, Op, Value, Yield
from stepwell.dialects.graph import control as graph
from stepwell.dialects.host import control as host
from stepwell.dialects.host.ops import Alloc


def _region(*ops: Op) -> Block:
    block = Block()
    for op in (*ops, Yield()):
        block.insert(op)
    return block


def lower_control(op: graph.RunsRegion, buffers: Mapping[Value, Value], b: Builder) -> None:
    """The op's results have their buffers, and a loop's hold their initial values."""

    def invoke(label: str, *first: Value) -> host.Invoke:
        return host.Invoke(label, (*first, *(buffers[x] for x in (*op.results, *op.inputs))), op.sizes)

    if isinstance(op, graph.If):
        b.insert(host.If(_region(invoke(op.function)), buffers[op.flag]))
        b.insert(host.Else(_region(invoke(op.otherwise))))
    elif isinstance(op, graph.While):
        flag = b.emit(Alloc(op.flag_type))
        b.insert(invoke(op.test, flag))
        b.insert(host.While(_region(invoke(op.function), invoke(op.test, flag)), flag))
    elif isinstance(op, graph.Repeat):
        b.insert(host.Repeat(_region(invoke(op.function)), op.count))
    else:
        b.insert(invoke(op.function))
