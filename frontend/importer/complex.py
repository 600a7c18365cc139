"""Importing complex tensors as pairs of real ones.

Only ATen holds a complex tensor. Where one enters or leaves the function, `view_as_real` or
`view_as_complex` stands between it and a buffer. Those are views, so they compute and copy nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.index import Symbol
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.ops import Materialize
from stepwell.dialects.host.ops import Opaque
from stepwell.frontend.aten import lowering_of
from stepwell.frontend.aten.builder import GraphState, OpBuilder, Unsupported
from stepwell.frontend.aten.complex import (
    BY_PART,
    COMPLEX_LOWERINGS,
    ON_NEGATED,
    TAKING_INDICES,
    Pair,
    name_of,
)
from stepwell.frontend.values.memory import example_of
from stepwell.internals.operators import is_functional
from stepwell.internals.tensors import leaves, share_storage

aten = torch.ops.aten

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_PARTS |= {part: part for part in _PARTS.values()}


def _is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def _is_negated(example: Any) -> bool:
    """Lazily, as the imaginary part of a conjugate is."""
    return isinstance(example, torch.Tensor) and example.is_neg() and not example.is_complex()


def _examples(node: fx.Node) -> list[Any]:
    return leaves([example_of(each) for each in (node, *node.all_input_nodes)])


def is_complex_op(node: fx.Node) -> bool:
    return any(_is_complex(example) or _is_negated(example) for example in _examples(node))


class _PairBuilder(OpBuilder):
    """Sees each complex tensor as a `Pair`, or with a `part` as that one of it."""

    def __init__(
        self, pairs: "Pairs", node: fx.Node, part: int | None = None, new_sizes: tuple[Symbol, ...] = ()
    ) -> None:
        super().__init__(pairs.state, node, new_sizes)
        self.pairs, self.part = pairs, part
        self.types = [pairs.part_type(example) for example in leaves(example_of(node))]
        self.on_host = next((each.on_host for each in self.types if isinstance(each, Tensor)), self.on_host)

    def argument(self, argument: Any) -> Any:
        example = example_of(argument) if isinstance(argument, fx.Node) else None
        if _is_complex(example):
            pair = Pair(*(self.memory.moved(x, self.on_host) for x in self.pairs.parts(argument)))
            return pair if self.part is None else pair[self.part]
        if (
            _is_negated(example)
            and self.part is None
            and isinstance(self.memory.values[argument].type, Tensor)
        ):
            return self.memory.moved(self.memory.values[argument], self.on_host)
        if self.part is not None and isinstance(example, torch.Tensor):
            is_index = not example.is_floating_point() and name_of(self.node) in TAKING_INDICES
            if not is_index:
                raise Unsupported("it mixes real and complex tensors")
        if self.part is not None and isinstance(argument, complex):
            raise Unsupported("it takes a complex number")
        return argument if isinstance(argument, complex) else super().argument(argument)


class Pairs:
    def __init__(self, state: GraphState, graph: fx.Graph, call_view: Callable[[fx.Node], Any]) -> None:
        """`call_view` has ATen take the view that a node stands for."""
        self.state, self.memory, self.call_view = state, state.memory, call_view
        self.b = GraphBuilder(state.body)
        self.known: dict[fx.Node, Pair] = {}
        self.split: set[fx.Node] = set()
        """The nodes that give several complex views."""
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.updated = [example_of(copy) for copy in copies]

    def part_type(self, example: Any) -> Any:
        if not (_is_complex(example) or _is_negated(example)):
            return self.memory.type_of(example)
        if example.dtype not in _PARTS or example.layout is not torch.strided or example.is_nested:
            return Opaque()
        real = self.memory.type_of(example.new_empty((), dtype=_PARTS[example.dtype]))
        shape, strides = (self.memory.sizes.shape(sizes) for sizes in (example.shape, example.stride()))
        return replace(real, shape=shape, strides=strides) if isinstance(real, Tensor) else real

    def _interleaved(self, node: fx.Node) -> Tensor:
        type = self.part_type(example_of(node))
        if not isinstance(type, Tensor):
            raise Unsupported(f"Stepwell has no kernels for a {example_of(node).dtype} tensor of this kind")
        return replace(type, shape=(*type.shape, 2), strides=(*(2 * n for n in type.strides or ()), 1))

    def parts(self, node: fx.Node) -> Pair:
        held, example = self.memory.values[node], example_of(node)
        if any(share_storage(example, other) for other in self.updated):
            raise Unsupported("it reads a complex tensor that is updated")
        if isinstance(held, Pair):
            return held
        if node not in self.known:
            if example.is_conj() or example.is_neg():
                raise Unsupported("it reads a complex tensor that is lazily conjugated")
            both = self.memory.viewed_by_aten("view_as_real", held, self._interleaved(node))
            self.known[node] = Pair(*(self.b.select(both, both.rank - 1, n) for n in (0, 1)))
        return self.known[node]

    def lower(self, node: fx.Node, new_sizes: tuple[Symbol, ...]) -> Any:
        """Raises `Unsupported` if ATen has to compute the node."""
        example, name, on_reals = example_of(node), name_of(node), lowering_of(node.target)
        b, is_complex = _PairBuilder(self, node, None, new_sizes), _is_complex(example)
        made: list[Any]
        if on_reals and name.endswith("_like") and not is_complex:
            made = [on_reals(b, node)]
        elif on_reals and is_complex and b.type.numel == 0 and not new_sizes:
            made = [Pair(b.full(0, b.dtype), b.full(0, b.dtype))]
        elif name in COMPLEX_LOWERINGS and is_functional(node.target):
            made = [COMPLEX_LOWERINGS[name](b, node)]
        elif name in ON_NEGATED and on_reals and not any(map(_is_complex, _examples(node))):
            made = [on_reals(b, node)]
        elif name in BY_PART and on_reals and leaves(example) and all(map(_is_complex, leaves(example))):
            builders = [_PairBuilder(self, node, 0, new_sizes), _PairBuilder(self, node, 1)]
            b, parts = builders[0], [leaves(on_reals(each, node)) for each in builders]
            made = [Pair(*pair) for pair in zip(*parts, strict=True)]
        else:
            raise Unsupported("it has no lowering for complex tensors")
        if b.unread_sizes:
            raise Unsupported("the size of its result depends on data")
        results: list[Any] = [
            Pair(*(b.conform(part, type) for part in x)) if isinstance(x, Pair) else b.conform(x, type)
            for x, type in zip(made, b.types, strict=True)
        ]
        is_view = any(share_storage(leaves(example)[0], example_of(x)) for x in node.all_input_nodes)
        if isinstance(example, list | tuple):
            self.split.add(node)
        if is_view:
            self.memory.deferred[node] = partial(self.call_view, node)
        elif _is_complex(example):
            self.memory.deferred[node] = partial(self._stored, node, results[0])
        return results if isinstance(example, list | tuple) else results[0]

    def pick(self, node: fx.Node, source: fx.Node) -> None:
        """`node` takes one of the views that `source` gives."""
        views: Any = partial(self.memory.buffer, source)
        self.memory.deferred[node] = lambda: views()[node.args[1]]

    def _stored(self, node: fx.Node, pair: Pair) -> Value:
        both = self.b.concat([self.b.unsqueeze(part, part.rank) for part in pair], pair.real.rank)
        return self.memory.viewed_by_aten(
            "view_as_complex", self.b.emit(Materialize(both, self._interleaved(node))), Opaque()
        )
