"""What an exported model takes and gives, as plain data that JSON can hold.

A size or a stride is the text of an index over the program's sizes. A `Tree` says how arguments or results
are nested. It is one of these:

| JSON | Stands for |
|---|---|
| `3` | that leaf: an input, or an item of `[*buffers, *ints]` that the program returns |
| `{"constant": 0.5}` | None, a bool, a number or a string |
| `{"kind": "tuple", "items": [...]}` | a tuple or a list, by its kind |
| `{"kind": "dict", "items": [...], "names": [...]}` | a dict, a namedtuple or a record |
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.parser import Parser
from stepwell.dialects.core.types import DType, Tensor

Tree = Any


def parse_index(text: str, symbols: Iterable[Symbol]) -> Index:
    parser = Parser(text, has_limits=False)
    parser.scope.update({symbol.name: symbol for symbol in symbols})
    return parser.index()


@dataclass(frozen=True)
class Size:
    """A dynamic size. A call gives it through an input, whose dimension is `factor * size + offset`."""

    name: str
    input: int
    dim: int | None
    """None if the input is an int."""
    factor: int
    offset: int
    low: int
    high: int


@dataclass(frozen=True)
class Guard:
    """A condition on the sizes, which tracing relied on."""

    margin: str
    """An index that is positive where it holds."""
    text: str
    is_for_overflow: bool = False
    """Whether it only keeps an int within 64 bits, and so takes wider ones to check."""


@dataclass(frozen=True)
class Operand:
    """An input or a weight."""

    name: str
    dtype: str
    """Such as "float32". The input of a dynamic int has "int", and its value as its shape."""
    shape: list[str]
    strides: list[str]
    on_host: bool = False
    is_updated: bool = False
    is_anchored: bool = False
    """Whether it must start where its storage does."""

    @property
    def is_int(self) -> bool:
        return self.dtype == "int"

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def type(self, symbols: Sequence[Symbol]) -> Tensor:
        shape, strides = (tuple(parse_index(n, symbols) for n in each) for each in (self.shape, self.strides))
        return Tensor(next(dtype for dtype in DType if dtype.long_name == self.dtype), shape, strides)


@dataclass(frozen=True)
class Signature:
    """What one program of the model takes and gives."""

    ones: list[int]
    """Which of the interface's `forks` are 1 in the calls that it serves."""
    sizes: list[Size]
    derived: list[str]
    """Indices over the sizes. The program takes the sizes, and then these."""
    guards: list[Guard]
    inputs: list[Operand]
    arguments: list[int]
    """For each argument of the program, its position in `[*inputs, *weights]`."""
    results: Tree

    def label(self, size: Size) -> str:
        """How a message names the dimension that gives the size."""
        name = self.inputs[size.input].name
        return name if size.dim is None else f"{name}.shape[{size.dim}]"


@dataclass(frozen=True)
class Interface:
    parameters: dict[str, Tree]
    positional: list[str]
    """The names that arguments take when they are given by position."""
    weights: list[Operand]
    state_dict: dict[str, int | None]
    """The weight for each key of the model's `state_dict`, or None if no program uses it."""
    forks: list[list[int]]
    """The inputs' dimensions for which the model's Python takes another path if they are 1."""
    signatures: list[Signature]
    """One for each program. The first serves the calls in which no fork is 1."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        signatures = [
            Signature(**_with_records(each, sizes=Size, guards=Guard, inputs=Operand))
            for each in fields["signatures"]
        ]
        return cls(**_with_records({**fields, "signatures": signatures}, weights=Operand))


def _with_records(fields: dict[str, Any], **kinds: type) -> dict[str, Any]:
    return fields | {name: [kind(**each) for each in fields[name]] for name, kind in kinds.items()}


def part_name(name: str, tree: Tree, position: int) -> str:
    """Such as `cache[0]`, for an item of the tree."""
    key = tree["names"][position] if "names" in tree else position
    return f"{name}.{key}" if tree["kind"] in ("namedtuple", "record") else f"{name}[{key!r}]"


def leaves_of(tree: Tree, name: str) -> Iterator[tuple[Tree, str]]:
    """The leaves and constants, each with its name."""
    if isinstance(tree, int) or "constant" in tree:
        yield tree, name
    else:
        for position, item in enumerate(tree["items"]):
            yield from leaves_of(item, part_name(name, tree, position))
