"""The operators that `frontend/autograd/saved_tensors.py` adds. Their results lie in memory as they are."""

from collections.abc import Sequence

from stepwell.dialects.core.ir import Value
from stepwell.dialects.graph.ops import Pack, Unpack
from stepwell.frontend.aten.builder import OpBuilder
from stepwell.frontend.aten.table import lowers


@lowers("stepwell:pack")
def pack(b: OpBuilder, *, offsets: Sequence[int]) -> Value:
    parts = tuple(map(b.memory.buffer, b.node.all_input_nodes))
    return b.memory.buffers.setdefault(b.node, b.emit(Pack(parts, tuple(offsets), b.type)))


@lowers("stepwell:unpack")
def unpack(b: OpBuilder, bundle: Value, offset: int) -> Value:
    return b.memory.buffers.setdefault(b.node, b.emit(Unpack(bundle, b.type, offset)))
