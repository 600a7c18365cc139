"""The inputs with which an exported program is traced again: its dynamic sizes, then its tensors and ints."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.values.memory import example_of
from stepwell.frontend.values.strides import dense_strides, is_dense
from stepwell.internals.exporting import Retracing, repeat_guards, without_examples
from stepwell.internals.operators import strided_operands
from stepwell.internals.symbols import expression_of, traced_value
from stepwell.internals.tensors import leaves, storage_id

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


Limits = Mapping[tuple[int, int | None], tuple[int | None, int | None]]
"""The least and the greatest value for dimensions of the inputs, where they have one."""


class Root(NamedTuple):
    """A dynamic size, and the dimension of an input that is `factor * size + offset`."""

    size: torch.SymInt
    input: int
    dim: int | None
    factor: int
    offset: int


@dataclass
class Weight:
    tensor: Tensor
    example: Tensor
    names: list[str] = field(default_factory=list)
    """Tied weights have several."""
    keys: list[str] = field(default_factory=list)
    """Those of its names that are in the `state_dict`."""


def place_of(weight: Tensor) -> Hashable:
    """Equal for tied weights."""
    return storage_id(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def _update_in_place(graph: fx.Graph, signature: ExportGraphSignature) -> None:
    """After `run_decompositions`, a graph returns the new values of what it updates, ahead of its results."""
    output, nodes = graph.output_node(), graph.find_nodes(op="placeholder")
    targets = {spec.target or spec.arg.name: n for spec, n in zip(signature.input_specs, nodes, strict=True)}
    returned = list(zip(signature.output_specs, leaves(output.args), strict=True))
    with graph.inserting_before(output):
        updates = {spec.target: x for spec, x in returned if spec.kind.name.endswith("_MUTATION")}
        # One new value may be a view of what another overwrites.
        values = [graph.call_function(torch.ops.aten.clone.default, (x,)) for x in updates.values()]
        for target, value in zip(updates, values, strict=True):
            graph.call_function(torch.ops.aten.copy_.default, (targets[str(target)], value))
    output.args = (tuple(x for spec, x in returned if spec.kind is OutputKind.USER_OUTPUT),)


class LiftedProgram:
    """A copy of the program's graph that takes `[*sizes, *inputs, *weights]`, and no constants."""

    def __init__(self, program: ExportedProgram, least_size: int, limits: Limits | None = None) -> None:
        self.program, self._least_size, self._limits = program, least_size, limits or {}
        self.retracing, self.graph = Retracing(), without_examples(program.graph_module)
        self._roots: dict[Any, Root] = {}
        self._weights: dict[object, tuple[fx.Node, Weight]] = {}
        self.inputs: list[Any] = []
        self.leaves: list[Any] = []
        """The leaves of a call's arguments: the inputs, and the constants between them."""
        graph, inputs = self.graph.graph, []
        originals = program.graph.find_nodes(op="placeholder")
        specs = program.graph_signature.input_specs
        given = [
            example_of(n)
            for n, spec in zip(originals, specs, strict=True)
            if spec.kind is InputKind.USER_INPUT
        ]
        _update_in_place(graph, program.graph_signature)
        self._find_roots([x for x in given if isinstance(x, Tensor | torch.SymInt)])
        for node, original, spec in zip(graph.find_nodes(op="placeholder"), originals, specs, strict=True):
            if spec.kind in _WEIGHTS:
                self._add_weight(node, str(spec.target))
            elif spec.kind is not InputKind.USER_INPUT:
                raise StepwellError(f"the model holds {spec.target or spec.arg.name}, which is no tensor")
            elif isinstance(example := example_of(original), Tensor | torch.SymInt):
                self.inputs.append(self._input(node.name, example))
                self.leaves.append(self.inputs[-1])
                inputs.append(node)
            else:
                self.leaves.append(getattr(spec.arg, "value", example))
                for user in list(node.users):
                    user.replace_input_with(node, self.leaves[-1])
                graph.erase_node(node)
        self.roots = list(self._roots.values())
        self.weights = [weight for _, weight in self._weights.values()]
        with graph.inserting_before(next(iter(graph.nodes))):
            sizes = [graph.placeholder(f"size_{n}") for n in range(len(self.roots))]
        for node in reversed([*sizes, *inputs, *(node for node, _ in self._weights.values())]):
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        self.graph.recompile()
        self.examples = [
            *(root.size for root in self.roots),
            *self.inputs,
            *(w.example for w in self.weights),
        ]
        with self.retracing.active():
            repeat_guards(program, self.leaves)

    def _find_roots(self, examples: list[Any]) -> None:
        places = [
            (number, position, dim)
            for position, x in enumerate(examples)
            for dim, number in (enumerate(x.shape) if isinstance(x, Tensor) else [(None, x)])
            if isinstance(number, torch.SymInt) and len(expression_of(number).free_symbols) == 1
        ]
        for number, position, dim in sorted(places, key=lambda place: not expression_of(place[0]).is_Symbol):
            (symbol,) = (expression := expression_of(number)).free_symbols
            offset, term = expression.as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if symbol not in self._roots and rest == symbol and factor.is_Integer and factor > 0:
                bounds = self.program.range_constraints[symbol]
                low, high = (
                    int(n) if isinstance(n, sympy.Integer) else None for n in (bounds.lower, bounds.upper)
                )
                if dim is not None:
                    low = max(low or 0, -((int(offset) - self._least_size) // int(factor)))
                if expression.is_Symbol and (position, dim) in self._limits:
                    least, most = self._limits[position, dim]
                    low = max((n for n in (low, least) if n is not None), default=None)
                    high = min((n for n in (high, most) if n is not None), default=None)
                hint = traced_value(number)
                hint = max(low or 0, 2) if hint is None else (hint - int(offset)) // int(factor)
                size = self.retracing.size(str(symbol), hint, low, high)
                self._roots[symbol] = Root(size, position, dim, int(factor), int(offset))

    def _size(self, number: Any) -> Any:
        expression = sympy.sympify(expression_of(number))
        if not expression.free_symbols <= self._roots.keys():
            raise StepwellError(f"the dynamic size {expression} cannot be found from the sizes of the inputs")
        return self.retracing.evaluated(
            expression, {symbol: root.size for symbol, root in self._roots.items()}
        )

    def _input(self, name: str, example: Any) -> Any:
        if not isinstance(example, Tensor):
            return self._size(example)
        self._require_plain(name, example)
        if not is_dense(example) and any(map(strided_operands, self.graph.graph.nodes)):
            raise StepwellError(
                f"the model uses as_strided, so export it with a contiguous example of {name}"
            )
        shape = list(map(self._size, example.shape))
        return self.retracing.tensor(shape, dense_strides(shape, example), example)

    def _require_plain(self, name: str, x: Tensor) -> None:
        if storage_id(x) is None or x.is_nested or x.is_meta or hasattr(x, "__tensor_flatten__"):
            raise StepwellError(
                f"{name} is sparse, nested, on the meta device or of a subclass, and cannot be exported"
            )

    def _add_weight(self, node: fx.Node, name: str) -> None:
        state = self.program.state_dict
        tensor: Any = state[name] if name in state else self.program.constants[name]
        self._require_plain(name, tensor)
        if (place := place_of(tensor)) in self._weights:
            node.replace_all_uses_with(self._weights[place][0])
            self.graph.graph.erase_node(node)
        else:
            shape = list(tensor.shape)
            example = self.retracing.tensor(shape, dense_strides(shape, tensor), tensor)
            self._weights[place] = node, Weight(tensor, example)
        weight = self._weights[place][1]
        weight.names.append(name)
        if name in state:
            weight.keys.append(name)
