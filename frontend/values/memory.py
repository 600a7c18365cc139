"""Where values meet memory: devices, strides and aliases, all as eager has them.

Inside a graph function a tensor has no address. It gets one here when it leaves, as an output or as the
input of an ATen call. The first tensor of its storage is materialised once, and views are aliases of that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.types import DType, Tensor, Type
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.ops import Materialize
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.host.ops import Alias, Call, Opaque, is_in_memory
from stepwell.dialects.scalar.ops import Constant, Elementwise, IndexValue
from stepwell.frontend.locations import importing
from stepwell.frontend.values.sizes import Sizes
from stepwell.internals.symbols import expression_of
from stepwell.internals.tensors import leaves, share_storage

DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH.items()}


def example_of(node: fx.Node) -> Any:
    """The fake tensors or symbolic numbers that a node of an ATen graph gave when traced."""
    return node.meta.get("val")


def main_device(nodes: Iterable[fx.Node]) -> torch.device:
    """The first accelerator that a graph uses, or else the CPU."""
    devices = (t.device for node in nodes for t in leaves(example_of(node)) if isinstance(t, torch.Tensor))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def viewed(node: fx.Node) -> fx.Node | None:
    """The operand that the node is a view of."""
    view = example_of(node)
    for source in (node.all_input_nodes[0] if node.target is getitem else node).all_input_nodes:
        if share_storage(view, base := example_of(source)) and view.dtype is base.dtype:
            return source
    return None


class Memory:
    def __init__(self, body: Block, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.values: dict[fx.Node, Any] = {}
        """What each node has become: a value, a number, or a list of them."""
        self.buffers: dict[fx.Node, Value] = {}
        """The nodes that lie in memory already, with their traced strides."""
        self.deferred: dict[fx.Node, Callable[[], Any]] = {}
        """How to get a node into memory, where it has no strides that a kernel could store it with."""
        self.overwritten: set[Value] = set()
        """The arguments that the function updates."""
        self._builder = GraphBuilder(body)
        self._moved: dict[Value, Value] = {}

    @property
    def has_gpu(self) -> bool:
        return self.device.type != "cpu"

    def type_of(self, example: Any) -> Type:
        if (
            not isinstance(example, torch.Tensor)
            or example.dtype not in DTYPES
            or example.layout is not torch.strided
            or example.is_nested
            or example.is_neg()
            or (example.device != self.device and example.device.type != "cpu")
        ):
            return Opaque()
        shape, strides = self.sizes.shape(example.shape), self.sizes.shape(example.stride())
        return Tensor(DTYPES[example.dtype], shape, strides, on_host=example.device != self.device)

    def buffer(self, node: fx.Node) -> Value:
        """The node's tensor in memory. It shares storage with exactly the tensors that it does in eager."""
        if node in self.deferred:
            self.buffers[node] = self.deferred.pop(node)()
        if node not in self.buffers:
            type = self.type_of(example_of(node))
            assert isinstance(type, Tensor), f"only ATen makes opaque values such as {node}"
            with importing(node):
                stored = self.alias(node) or self._builder.emit(Materialize(self.values[node], type))
            self.buffers[node] = stored
        return self.buffers[node]

    def alias(self, node: fx.Node) -> Value | None:
        """The node as a view of the buffer that owns its storage, unless it is the owner."""
        owner = self._owner(node)
        view, base = example_of(node), example_of(owner)
        offset = expression_of(view.storage_offset()) - expression_of(base.storage_offset())
        if owner is node or not self.sizes.knows(offset):
            return None
        buffer, type = self.buffer(owner), self.type_of(view)
        assert isinstance(type, Tensor)
        if (type, offset) == (buffer.type, 0):
            return buffer
        return self._builder.emit(Alias(buffer, type, self.sizes.index(offset)))

    def fills_storage(self, node: fx.Node) -> bool:
        example = example_of(node)
        own = self.sizes.index(example.numel()) * example.element_size()
        stored = example.untyped_storage().nbytes()
        return self.sizes.knows(stored) and self.sizes.index(stored) == own

    def define_view_offset(self, node: fx.Node, dim: int, start: Index) -> None:
        """torch only names the offset of a view whose `start` depends on data. This gives it a value."""
        view, base = example_of(node), example_of(node.all_input_nodes[0])
        if not self.sizes.knows(view.storage_offset()) and self.sizes.knows(base.storage_offset()):
            offset, stride = self.sizes.shape([base.storage_offset(), base.stride(dim)])
            self.sizes.define(view.storage_offset(), offset + start * stride)

    def _owner(self, node: fx.Node) -> fx.Node:
        while base := viewed(node):
            node = base
            if self._came_in_memory(node):
                break
        return node

    def _came_in_memory(self, node: fx.Node) -> bool:
        return node in self.buffers and not self.buffers[node].defined_by(Alias)

    def stored(self, x: Value) -> Value:
        """`x` in memory, with any strides."""
        return x if is_in_memory(x.type) else self._builder.emit(Materialize(x, x.tensor.contiguous()))

    def moved(self, x: Value, on_host: bool) -> Value:
        """`x` on the CPU or on the GPU."""
        if x.tensor.on_host == on_host:
            return x
        if x not in self._moved:
            self._moved[x] = self._on_other_device(x, Tensor(x.dtype, x.shape, on_host=on_host))
        return self._moved[x]

    def _on_other_device(self, x: Value, type: Tensor) -> Value:
        """Arithmetic on Python floats, which arrive as CPU tensors, is repeated on the GPU."""
        if isinstance(x.op, Constant | IndexValue):
            return self._builder.emit(replace(x.op, type=type))
        if isinstance(x.op, Elementwise) and not x.rank and not type.on_host:
            return self._builder.emit(x.op.clone({part: self.moved(part, False) for part in x.op.operands}))
        arguments = f"input[0], device=device({'cpu' if type.on_host else str(self.device)!r})"
        return self._early(self._call("_to_copy", [self.stored(x)], type.contiguous(), arguments))

    def viewed_by_aten(self, view: str, x: Value, type: Type) -> Value:
        return self._early(self._call(view, [x], type, "input[0]"))

    def _early(self, result: Value) -> Value:
        """A call interrupts the kernels, so one that takes only arguments comes ahead of them all."""
        body, call = self._builder.block, result.op
        if call and call is not body.first and all(x.op is None for x in call.operands):
            body.insert(call, body.first)
        return result

    def to_python(self, x: Value, binds: tuple[Symbol, ...] = ()) -> Value:
        """The only element of `x` as a Python number, which may become the value of a size."""
        return self._call("_local_scalar_dense", [self.stored(x)], Opaque(), "input[0]", binds)

    def from_python(self, number: Value) -> Value:
        """A Python float as a tensor on the CPU."""
        type = Tensor(DType.F64, (), (), on_host=self.has_gpu)
        arguments = "input[0], dtype=torch.float64, device=device('cpu')"
        return self._call("scalar_tensor", [number], type, arguments)

    def _call(
        self, name: str, inputs: Sequence[Value], type: Type, arguments: str, binds: tuple[Symbol, ...] = ()
    ) -> Value:
        call = Call(f"aten.{name}.default", tuple(inputs), (type,), arguments, binds=binds, computes=False)
        return self._builder.emit(call)
