"""A test program is Python source, so what a failure prints is exactly what ran."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from stepwell.frontend.values.strides import memory_order
from stepwell.testing import control

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
LAYOUTS = ("contiguous", "transposed", "stepped", "offset", "expanded")

Shape = tuple[int, ...]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Input:
    """A recipe for a tensor."""

    shape: Shape
    dtype: torch.dtype
    layout: str = "contiguous"
    values: str = "coarse"
    """Floats are "coarse" (quarters, whose sums are exact), "fine", or coarse with "special" ones."""
    below: int | None = None
    """Makes integers indices into a dimension of this size. With "highest" values, all are the last one."""

    def __repr__(self) -> str:
        given = [
            f"{f.name}={getattr(self, f.name)!r}"
            for f in fields(self)[2:]
            if getattr(self, f.name) != f.default
        ]
        return f"Input({', '.join([str(self.shape), name_of(self.dtype), *given])})"

    def make(
        self, random: torch.Generator, device: str = "cpu", floats: torch.dtype | None = None
    ) -> torch.Tensor:
        """`floats` is another dtype in which to hold the same floating-point values."""
        dtype = floats if floats and self.dtype.is_floating_point else self.dtype

        def filled(*shape: int) -> torch.Tensor:
            return self._values(shape, random).to(self.dtype).to(device, dtype)

        if not self.shape:
            return filled()
        *outer, last = self.shape
        match self.layout:
            case "transposed" if outer:
                return filled(*outer[:-1], last, outer[-1]).mT
            case "stepped":
                return filled(*outer, 2 * last)[..., ::2]
            case "offset":
                return filled(*outer, last + 3)[..., 1 : last + 1]
            case "shifted":
                return filled(math.prod(self.shape) + 3)[3:].view(self.shape)
            case "expanded":
                return filled(1, *self.shape[1:]).expand(self.shape)
        return filled(*self.shape)

    def _values(self, shape: Shape, random: torch.Generator) -> torch.Tensor:
        def whole(low: int, high: int) -> torch.Tensor:
            return torch.randint(low, high, shape, generator=random)

        if self.dtype is torch.bool:
            return whole(0, 3) > 0
        if self.below and self.values == "highest":
            return whole(self.below - 1, self.below)
        if not self.dtype.is_floating_point:
            return whole(0, self.below) if self.below else whole(-9, 10)
        if self.values == "fine":
            return torch.randn(shape, generator=random, dtype=torch.float64)
        values = whole(-8, 9) / 4
        if self.values == "special":
            # About one of each, so that most rows of a reduction stay finite.
            positions = whole(0, max(values.numel(), 4))
            for position, special in enumerate((math.nan, math.inf, -math.inf)):
                values = values.masked_fill(positions == position, special)
        return values


class _AlignedAttention(TorchFunctionMode):
    """Eager's CUDA attention refuses, or faults on, operands that are not aligned. It gets copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def aligned(x: Any) -> Any:
            if not (isinstance(x, torch.Tensor) and x.is_cuda and x.stride(-1) == 1):
                return x  # A copy would make eager choose another kernel, with another layout.
            steps = x.storage_offset(), *x.stride()[:-1]
            if not any(step * x.itemsize % 16 for step in steps):
                return x
            return torch.empty_permuted(x.shape, memory_order(x), dtype=x.dtype, device=x.device).copy_(x)

        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        result = func(*map(aligned, args), **{name: aligned(x) for name, x in (kwargs or {}).items()})
        if result is not None:
            return result
        with sdpa_kernel(SDPBackend.MATH):  # On CUDA, torch 2.11 gives None for some empty results.
            return func(*args, **kwargs or {})


def _gradients(outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of a fixed mix of the outputs. Each is a contiguous copy, as autograd promises no layout."""
    random, roots = torch.Generator().manual_seed(0), [output for output in outputs if output.requires_grad]
    weights = [Input(tuple(root.shape), root.dtype).make(random, str(root.device)) for root in roots]
    found = torch.autograd.grad(roots, leaves, weights, materialize_grads=True)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


@dataclass(frozen=True)
class Program:
    """Statements over the inputs `x0`, `x1`, ..., which may use `torch`, `F`, the bare names of dtypes, and
    the control flow of `control.py`."""

    inputs: tuple[Input, ...]
    statements: tuple[str, ...]
    outputs: tuple[str, ...]
    dynamic: bool = False
    resize: tuple[int, int] | None = None
    """A size of the inputs, and another that the code compiled for it must also serve."""
    by: tuple[int, ...] = ()
    """The inputs whose gradients are compared too."""

    def __repr__(self) -> str:
        """Python that builds the program again."""
        lines = [
            "inputs=(",
            *(f"    {recipe!r},  # x{n}" for n, recipe in enumerate(self.inputs)),
            "),",
            "statements=(",
            *(f"    {statement!r}," for statement in self.statements),
            "),",
            f"outputs={self.outputs!r},",
            f"dynamic={self.dynamic}, resize={self.resize}, by={self.by},",
        ]
        return "\n    ".join(["Program(", *lines]) + "\n)"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would otherwise print the fields in its own way."""
        printer.text(repr(self))

    def resized(self, old: int, new: int) -> "Program":
        def changed(recipe: Input) -> Input:
            shape = tuple(new if size == old else size for size in recipe.shape)
            return replace(recipe, shape=shape, below=new if recipe.below == old else recipe.below)

        return replace(self, inputs=tuple(map(changed, self.inputs)), resize=None)

    @property
    def source(self) -> str:
        parameters = ", ".join(f"x{n}" for n in range(len(self.inputs)))
        return "\n    ".join(
            [f"def program({parameters}):", *self.statements, f"return [{', '.join(self.outputs)}]"]
        )

    def function(self, floats: torch.dtype | None = None) -> Callable[..., list[torch.Tensor]]:
        """With `floats`, every floating-point dtype that the program names means that one."""
        dtypes: Mapping[str, torch.dtype] = {
            name_of(d): floats if floats and d in FLOATS else d for d in DTYPES
        }
        namespace: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, **control.NAMES, **dtypes}
        exec(self.source, namespace)
        function: Callable[..., list[torch.Tensor]] = namespace["program"]
        return function

    def arguments(
        self, seed: int = 0, device: str = "cpu", floats: torch.dtype | None = None
    ) -> list[torch.Tensor]:
        random = torch.Generator().manual_seed(seed)
        made = (recipe.make(random, device, floats) for recipe in self.inputs)
        return [x.detach().requires_grad_() if n in self.by else x for n, x in enumerate(made)]

    def run(
        self, seed: int = 0, device: str = "cpu", floats: torch.dtype | None = None
    ) -> dict[str, torch.Tensor]:
        """What eager gives."""
        with _AlignedAttention():
            return self.observe(self.function(floats), self.arguments(seed, device, floats))

    def observe(
        self, function: Callable[..., list[torch.Tensor]], arguments: list[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The outputs of a call, its inputs afterwards and their gradients, by name."""
        outputs = function(*arguments)
        seen = dict(zip(self.outputs, outputs, strict=True)) | {f"x{n}": x for n, x in enumerate(arguments)}
        gradients = _gradients(outputs, [arguments[n] for n in self.by]) if self.by else []
        seen |= {f"x{n}.grad": gradient for n, gradient in zip(self.by, gradients, strict=True)}
        return {name: tensor.detach() for name, tensor in seen.items()}
