"""The interface of a traced program: what each call must bring, and how its results are nested."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from stepwell.backends.exported.interface import Guard, Operand, Signature, Size, Tree, leaves_of
from stepwell.backends.runtime.overlaps import overlap
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import LARGEST_SIZE, Index, lowest
from stepwell.frontend.export.inputs import LiftedProgram, place_of
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.values.sizes import Sizes
from stepwell.internals.exporting import branches_of
from stepwell.internals.symbols import expression_of
from stepwell.internals.tracing import Traced

_INT64 = 1 << 63


def _constant(value: Any) -> Tree:
    if not isinstance(value, int | float | str | None):
        raise StepwellError(f"a {type(value).__name__} can be neither an argument nor a result of an export")
    return {"constant": value}


def _tree(spec: Any, leaves: Iterator[Tree]) -> Tree:
    if (branches := branches_of(spec)) is None:
        return next(leaves)
    kind, names, children = branches
    items = [_tree(child, leaves) for child in children]
    if names is None:
        return {"kind": "list" if kind is list else "tuple", "items": items}
    for name in names:
        _constant(name)
    is_dict = kind.__module__ in ("builtins", "collections") or kind.__name__ == "immutable_dict"
    name = "namedtuple" if issubclass(kind, tuple) else "dict" if is_dict else "record"
    return {"kind": name, "items": items, "names": names}


def parameters_of(lifted: LiftedProgram, positional: Sequence[str]) -> tuple[dict[str, Tree], list[str]]:
    numbers = itertools.count()
    leaves = (next(numbers) if isinstance(x, Tensor | torch.SymInt) else _constant(x) for x in lifted.leaves)
    by_position, by_name = _tree(lifted.program.call_spec.in_spec, leaves)["items"]
    signature, count = lifted.program.module_call_graph[0].signature, len(by_position["items"])
    if len(positional) < count:
        known = signature.forward_arg_names if signature else None
        positional = (known or [f"args_{n}" for n in range(count)])[:count]
    names = [*positional[:count], *by_name["names"]]
    return dict(zip(names, [*by_position["items"], *by_name["items"]], strict=True)), list(positional)


def _results(lifted: LiftedProgram, traced: Traced, imported: Imported) -> Tree:
    convention, boundary = imported.convention, traced.boundary
    assert boundary is not None
    first_literal = max(convention.outputs, default=-1) + 1 - len(convention.literals)
    leaves = (
        n if n < first_literal else _constant(convention.literals[n - first_literal])
        for n in convention.outputs[: boundary.outputs]
    )
    return _tree(lifted.program.call_spec.out_spec, leaves)


class _Describer:
    def __init__(self, lifted: LiftedProgram, traced: Traced, imported: Imported) -> None:
        self.lifted, self.imported, self.assumptions = lifted, imported, traced.assumptions
        self.sizes = Sizes(lifted.examples, (), may_wrap=False)
        self.labels: dict[Any, Any] = {}

    def operand(self, name: str, position: int) -> Operand:
        """`position` is among the graph's placeholders."""
        x = self.lifted.examples[position]
        if not isinstance(x, Tensor):
            return Operand(name, "int", [str(self.sizes.index(x))], [])
        is_updated, is_anchored = position in self.assumptions.updated, position in self.assumptions.anchored
        return self.tensor(name, x, is_updated, is_anchored)

    def tensor(self, name: str, x: Tensor, is_updated: bool = False, is_anchored: bool = False) -> Operand:
        if x.device != self.imported.device and x.device.type != "cpu":
            raise StepwellError(
                f"{name} is on {x.device}, and an export runs on one GPU, {self.imported.device}"
            )
        shape, strides = ([str(n) for n in self.sizes.shape(group)] for group in (x.shape, x.stride()))
        dtype, on_host = str(x.dtype).removeprefix("torch."), x.device != self.imported.device
        return Operand(name, dtype, shape, strides, on_host, is_updated, is_anchored)

    def dynamic_sizes(self) -> list[Size]:
        computed = self.imported.convention.sizes
        # Where tracing found two sizes equal, the first stands for both.
        roots = {expression_of(root.size): root for root in reversed(self.lifted.roots)}
        sizes = []
        for expression, symbol in zip(computed.read, computed.symbols, strict=False):
            root = roots[expression]
            low, high = self.lifted.retracing.range_of(root.size)
            bounds = -LARGEST_SIZE if low is None else low, LARGEST_SIZE if high is None else high
            sizes.append(Size(symbol.name, root.input, root.dim, root.factor, root.offset, *bounds))
        return sizes

    def derived_sizes(self) -> Iterator[str]:
        for expression in self.imported.convention.sizes.derived:
            yield str(self.expressed(self.sizes.index(expression), expression))

    def expressed(self, index: Index | None, expression: Any) -> Index:
        """A loaded model has no sympy to compute what an index cannot express."""
        if index is None or self.sizes.computed().derived:
            raise StepwellError(
                f"the model needs {self.readable(expression)}, which an export cannot compute; "
                "use only ints for sizes, or make that dimension static"
            )
        return index

    def readable(self, expression: Any) -> str:
        """In terms of the inputs' shapes."""
        if expression.is_Relational:
            return f"{self.readable(expression.lhs)} {expression.rel_op} {self.readable(expression.rhs)}"
        return str(expression.xreplace(self.labels))

    def guards(self) -> Iterator[Guard]:
        for condition in self.lifted.retracing.guards():
            margin = self.expressed(self.sizes.indicator(condition), condition)
            if lowest(margin) <= 0:
                yield Guard(str(margin), self.readable(condition))
        for index, _ in self.imported.convention.sizes.limited:
            for margin in (_INT64 - index, _INT64 + 1 + index):
                yield Guard(str(margin), "the ints that it computes to fit 64 bits", is_for_overflow=True)

    def name_sizes(self, inputs: Sequence[Operand]) -> None:
        for size, input, dim, factor, offset in reversed(self.lifted.roots):
            label = inputs[input].name + ("" if dim is None else f".shape[{dim}]")
            if expression_of(size).is_Symbol:
                self.labels[expression_of(size)] = (sympy.Symbol(label, integer=True) - offset) / factor


class WeightTable:
    """The weights that a model's programs use. Each is stored once, and by itself."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.values: list[Tensor] = []
        self.state_dict: dict[str, int | None] = {}
        self._positions: dict[Hashable, int] = {}

    def add(self, operand: Operand, value: Tensor, keys: Sequence[str]) -> int:
        position = self._positions.setdefault(place_of(value), len(self.values))
        if position == len(self.values):
            if not operand.name or any(operand.name == other.name for other in self.operands):
                operand = replace(operand, name=f"stepwell/constants/{position}")
            self.operands.append(operand)
            self.values.append(value)
        elif operand.is_updated:
            self.operands[position] = replace(self.operands[position], is_updated=True)
        self.state_dict |= dict.fromkeys(keys, position)
        return position

    def require_apart(self) -> None:
        every = list(zip(self.operands, self.values, strict=True))
        for updated, x in (each for each in every if each[0].is_updated):
            for other, y in every:
                if other is not updated and overlap(x, y):
                    raise StepwellError(
                        f"the model updates {updated.name}, which shares memory with {other.name}; "
                        "give each its own memory"
                    )


def signature_of(
    lifted: LiftedProgram,
    traced: Traced,
    imported: Imported,
    ones: Sequence[int],
    parameters: Mapping[str, Tree],
    table: WeightTable,
) -> Signature:
    """Adds the weights that the program uses to the table."""
    describer, convention = _Describer(lifted, traced, imported), imported.convention
    names = [
        name for key, tree in parameters.items() for leaf, name in leaves_of(tree, key) if type(leaf) is int
    ]
    first_input, first_weight = len(lifted.roots), len(lifted.roots) + len(lifted.inputs)
    inputs = [describer.operand(name, n) for n, name in enumerate(names, first_input)]
    describer.name_sizes(inputs)
    table.state_dict = dict.fromkeys(lifted.program.state_dict) | table.state_dict

    def place(position: int) -> int:
        if position < first_weight:
            return position - first_input
        if position < len(lifted.examples):
            weight = lifted.weights[position - first_weight]
            operand = describer.operand(weight.names[0], position)
            return len(inputs) + table.add(operand, weight.tensor, weight.keys)
        if type(constant := convention.constants[position - len(lifted.examples)]) is not Tensor:
            ops = ", ".join(dict.fromkeys(map(str, imported.fallbacks)))
            raise StepwellError(
                f"an export cannot hold the {type(constant).__name__} that ATen needs for: {ops}"
            )
        return len(inputs) + table.add(describer.tensor("", constant), constant, ())

    return Signature(
        list(ones),
        describer.dynamic_sizes(),
        list(describer.derived_sizes()),
        list(describer.guards()),
        inputs,
        list(map(place, convention.inputs)),
        _results(lifted, traced, imported),
    )
