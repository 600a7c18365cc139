"""What C sees of a model: the fields of its structs, and where each weight lies. Every field is one word."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from stepwell.backends.exported.interface import Interface, Operand, Signature, Size, Tree, leaves_of
from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.memory_planning import ALIGNMENT

WEIGHTS, WORKSPACE, WORKSPACE_BYTES, FIRST_TENSOR = range(4)
"""The fields of `NAME_buffers`."""


def identifiers(names: Iterable[str]) -> list[str]:
    """A distinct name in C for each. They are the user's text, and may hold anything."""
    found: list[str] = []
    for name in names:
        plain = "_".join(re.findall("[A-Za-z0-9]+", name))
        while plain in found:
            plain += "_2"
        found.append(plain)
    return found


def results_of(signature: Signature) -> dict[str, Tree]:
    """Each leaf and constant, by name."""
    return {name: leaf for leaf, name in leaves_of(signature.results, "out")}


def bytes_of(weight: Operand) -> int:
    return prod(map(int, weight.shape)) * weight.torch_dtype.itemsize


@dataclass(frozen=True)
class Field:
    """An input or an output that is a tensor."""

    name: str
    type: Tensor
    is_written: bool


@dataclass(frozen=True)
class Layout:
    prefix: str
    interface: Interface
    tensors: list[Field]
    """The inputs, and then the outputs. Their types are those of the first program."""
    ints: list[str]
    """The outputs that are ints."""

    @property
    def sizes(self) -> list[tuple[str, Size]]:
        first = self.interface.signatures[0]
        names = identifiers(f"in {first.label(size)}" for size in first.sizes)
        return list(zip(names, first.sizes, strict=True))

    @property
    def weight_offsets(self) -> list[int]:
        """And then the end of the last weight."""
        sizes = (round_up(bytes_of(weight), ALIGNMENT) for weight in self.interface.weights)
        return list(accumulate(sizes, initial=0))

    @property
    def plan_offsets(self) -> list[int]:
        """Where each tensor's bytes and shape start in `NAME_plan`, and then where the ints do."""
        return list(accumulate((1 + len(field.type.shape) for field in self.tensors), initial=1))
