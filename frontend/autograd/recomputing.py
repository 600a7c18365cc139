"""Telling the partitioner which values the backward graph should compute again.

torch's min-cut knows only what Inductor fuses. So it would save a mask that follows from positions, the
copies that grouped queries make of their keys, or the `tanh` inside an activation whose input it saves too.
This only ever adds to what is computed again, so checkpoints and memory budgets still hold.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from stepwell.frontend.aten import lowering_of
from stepwell.frontend.values.memory import DTYPES, example_of
from stepwell.frontend.values.strides import usual
from stepwell.internals.tensors import leaves, share_storage

aten, ours = torch.ops.aten, torch.ops.stepwell

NEGLIGIBLE = 8
"""An operand with this many times fewer elements than the result, such as a row's mean, adds no traffic."""

_CHEAP = (aten._to_copy, aten.clone, aten._unsafe_view, aten.constant_pad_nd, aten.index, ours.normalize)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution_backward, ours.attention_backward)


def _numel(node: fx.Node) -> int:
    return math.prod(map(usual, example_of(node).shape))


def _bytes(node: fx.Node) -> int:
    return _numel(node) * int(example_of(node).itemsize)


def _operands(node: fx.Node) -> list[fx.Node]:
    """Those that are tensors, or several."""
    return [x for x in node.all_input_nodes if any(isinstance(e, Tensor) for e in leaves(example_of(x)))]


class _Joint:
    """Sorts the values that need no gradient by their *root*: the one large value that each follows from."""

    def __init__(self, graph: fx.Graph, outputs: int, whole: Collection[Any]) -> None:
        self.whole = whole
        self.backward: set[fx.Node] = set()
        self.owner: dict[fx.Node, fx.Node] = {}
        """For a view, the value that it views, and for any other, itself."""
        for node in graph.nodes:
            is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
            if is_tangent or self.backward.intersection(node.all_input_nodes):
                self.backward.add(node)
            is_view = self._is_ours(node) and self._is_view(node)
            self.owner[node] = self.owner[_operands(node)[0]] if is_view else node
        readers = [node for node in graph.nodes if node in self.backward and node.op != "output"]
        self.read = [x for node in readers for x in _operands(node) if x not in self.backward]
        self.stored = {
            self.owner[x] for node in readers if self._needs_buffers(node) for x in _operands(node)
        }
        """What the backward graph would store if it were not saved."""
        results = leaves(graph.output_node().args[0])[:outputs]
        self.visible = {self.owner[x] for x in results if isinstance(x, fx.Node)}
        self.visible.update(graph.find_nodes(op="placeholder"))
        self.positional: set[fx.Node] = set()
        """The values that follow from no input at all, as a causal mask does."""
        self.root: dict[fx.Node, fx.Node | None] = {}
        for node in graph.nodes:
            self.root[node] = node if node in self.backward else self._find_root(node)

    def _is_ours(self, node: fx.Node) -> bool:
        """Whether we lower it, and may choose to run it twice."""
        tensors = leaves([example_of(x) for x in (node, *_operands(node))])
        return (
            (node.target is getitem or lowering_of(node.target) is not None)
            and node.target not in self.whole
            and "recompute" not in node.meta
            and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
            and all(
                isinstance(x, Tensor) and x.dtype in DTYPES and x.layout is torch.strided for x in tensors
            )
            and all(x.device == tensors[0].device or not x.dim() for x in tensors)
        )

    def _is_view(self, node: fx.Node) -> bool:
        operands, results = _operands(node), leaves(example_of(node))
        if len(operands) != 1 or not results:
            return False
        if node.target is getitem:
            return self.owner[operands[0]] is not operands[0]
        return share_storage(results[0], example_of(operands[0]))

    def _needs_buffers(self, node: fx.Node) -> bool:
        return getattr(node.target, "overloadpacket", None) in _PRODUCTS or lowering_of(node.target) is None

    def _find_root(self, node: fx.Node) -> fx.Node | None:
        """None if it follows from positions and small values alone."""
        operands, example = _operands(node), example_of(node)
        if not self._is_ours(node) or (node.target is getitem and self.owner[node] is node):
            return node
        is_cheap = self.owner[node] is not node or _is_cheap(node)
        is_integer = isinstance(example, Tensor) and not example.is_floating_point()
        if self.positional.issuperset(operands) and (is_cheap or is_integer or not operands):
            self.positional.add(node)
            return None
        if self.owner[node] is not node:
            return self.root[operands[0]]
        if not is_cheap:
            return node
        roots = {
            root for x in operands if (root := self._smallest_source(x)) and not _is_negligible(root, node)
        }
        if len(roots) > 1 or (node in self.stored and any(2 * _bytes(r) > _bytes(node) for r in roots)):
            return node
        return next(iter(roots), None)

    def _smallest_source(self, node: fx.Node) -> fx.Node | None:
        root, owner = self.root[node], self.owner[node]
        return owner if root and root is not owner and _numel(owner) < _numel(root) else root

    def worth_recomputing(self) -> list[fx.Node]:
        groups: dict[fx.Node | None, list[fx.Node]] = defaultdict(list)
        for node in self.read:
            groups[self.root[node]].append(node)
        return [
            node for root, read in groups.items() if not root or self._is_cheaper(root, read) for node in read
        ]

    def _is_cheaper(self, root: fx.Node, read: list[fx.Node]) -> bool:
        owners = {self.owner[node] for node in read}
        if root in owners:
            return True
        # A caller may overwrite what it can see, unless eager saves that too.
        is_hidden = root not in self.visible and "recompute" not in root.meta
        return is_hidden and _bytes(root) < sum(map(_bytes, owners))

    def between(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """These values, and all that lies between them and their roots."""
        found, pending = set[fx.Node](), list(nodes)
        while pending:
            node = pending.pop()
            if node not in found and self.owner[node] is not (root := self.root[node]):
                found.add(node)
                pending += [x for x in _operands(node) if self.root[x] in (root, None)]
        return found


def _is_cheap(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_listed = getattr(node.target, "overloadpacket", None) in _CHEAP
    return (is_pointwise or is_listed) and isinstance(example_of(node), Tensor)


def _is_negligible(operand: fx.Node, result: fx.Node) -> bool:
    return isinstance(example_of(operand), Tensor) and NEGLIGIBLE * _numel(operand) <= _numel(result)


def mark_recomputed(graph: fx.Graph, outputs: int, whole: Collection[Any]) -> None:
    """The first `outputs` results are the forward graph's. The `whole` operators are left alone."""
    joint = _Joint(graph, outputs, whole)
    # The partitioner keeps only the first of equal nodes, such as two `arange`s, so each needs the mark.
    for node in joint.between(joint.worth_recomputing()) | joint.positional:
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
