"""A test program together with how it is called, which is where the compiler meets torch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from textwrap import indent
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from stepwell.dialects.core.arrays import span_of
from stepwell.dialects.core.errors import StepwellError
from stepwell.testing.expectations import Expectation
from stepwell.testing.programs import Input, Program


def _reversed_strides(x: Tensor) -> Tensor:
    order = list(reversed(range(x.dim())))
    return x.detach().permute(order).contiguous().permute(order)


def _shifted(x: Tensor) -> Tensor:
    return torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view(x.shape)


def _repacking(pack: Callable[[Tensor], Tensor]) -> Callable[[], AbstractContextManager[Any]]:
    return lambda: saved_tensors_hooks(pack, lambda x: x)


HOOKS: Mapping[str, Callable[[], AbstractContextManager[Any]]] = {
    "none": nullcontext,
    "offloaded": lambda: save_on_cpu(pin_memory=torch.cuda.is_available()),
    "cloned": _repacking(lambda x: x.detach().clone()),
    "contiguous": _repacking(lambda x: x.detach().contiguous()),
    "reversed": _repacking(_reversed_strides),
    "shifted": _repacking(_shifted),
}
"""What happens to saved tensors. None of it changes a value."""

UPSTREAMS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dense": lambda output, weights: (output * weights).sum(),
    "reversed": lambda output, weights: (
        (output.t() * weights.t()).sum() if output.dim() == 2 else output.sum()
    ),
    "expanded": lambda output, weights: output.sum(),
    "zero": lambda output, weights: output.sgn().sum(),  # Its gradient is a tensor with no memory.
    "missing": lambda output, weights: output.new_zeros(()),
}
"""How an output enters the loss, named for the gradient that it then gets."""


@dataclass(frozen=True, repr=False)
class Call(Program):
    """One call of a program."""

    batched: tuple[int, ...] = ()
    """The inputs over whose first dimension the statements are mapped by `vmap`."""
    inner_by: tuple[int, ...] = ()
    """The inputs whose gradients, by `torch.func.grad`, the program returns in place of its outputs."""
    overlap: tuple[int, int, int] | None = None
    """Two inputs that lie in one storage, and by how many elements the second comes later."""
    hooks: str = "none"
    upstream: tuple[str, ...] = ()
    """For each output."""

    def __repr__(self) -> str:
        own = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in fields(self)[len(fields(Program)) :])
        return f"Call{super().__repr__().removeprefix('Program').removesuffix(')')}    {own},\n)"

    @property
    def source(self) -> str:
        names = ", ".join(f"x{n}" for n in range(len(self.inputs)))
        if self.inner_by:
            loss = "lambda *xs: sum((y * y / 4).sum() for y in inner(*xs) if y.is_floating_point())"
            mapped = f"torch.func.grad({loss}, {self.inner_by})"
            result = f"[y.clone(memory_format=torch.contiguous_format) for y in {mapped}({names})]"
        elif self.batched:
            dims = tuple(0 if n in self.batched else None for n in range(len(self.inputs)))
            result = f"torch.vmap(inner, {dims})({names})"
        else:
            return super().source
        inner = indent(super().source.replace("def program", "def inner", 1), "    ")
        return f"def program({names}):\n{inner}\n    return {result}"

    def arguments(
        self, seed: int = 0, device: str = "cpu", floats: torch.dtype | None = None
    ) -> list[Tensor]:
        arguments = super().arguments(seed, device, floats)
        if self.overlap:
            *positions, shift = self.overlap
            memory = arguments[positions[0]].new_zeros(shift + max(span_of(arguments[n]) for n in positions))
            for position, start in zip(positions, (0, shift), strict=True):
                x = arguments[position]
                arguments[position] = memory.as_strided(x.shape, x.stride(), start).copy_(x)
        return arguments

    def observe(self, function: Callable[..., list[Tensor]], arguments: list[Tensor]) -> dict[str, Tensor]:
        # Eager is the reference, so only compiled code meets the hooks.
        with HOOKS[self.hooks if hasattr(function, "__wrapped__") else "none"]():
            outputs = function(*arguments)
        names = [f"the gradient by x{n}" for n in self.inner_by] or self.outputs
        seen = dict(zip(names, outputs, strict=True)) | {f"x{n}": x for n, x in enumerate(arguments)}
        flags = [output.requires_grad for output in outputs]
        seen["which outputs require gradients"] = torch.tensor(flags, device=arguments[0].device)
        if self.by:
            found = self._gradients(outputs, [arguments[n] for n in self.by])
            seen |= {f"x{n}.grad": gradient for n, gradient in zip(self.by, found, strict=True)}
        return {name: tensor.detach() for name, tensor in seen.items()}

    def _gradients(self, outputs: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)
        terms = [
            UPSTREAMS[kind](y, Input(tuple(y.shape), y.dtype).make(random, str(y.device)))
            for y, kind in zip(outputs, self.upstream or ["dense"] * len(outputs), strict=True)
            if y.requires_grad
        ]
        found = torch.autograd.grad([t for t in terms if t.requires_grad], leaves, materialize_grads=True)
        return [torch.zeros_like(x).add_(g).contiguous() for x, g in zip(leaves, found, strict=True)]


@dataclass(frozen=True)
class Usage:
    """Calls of one compiled function, which differ in how their inputs lie in memory."""

    calls: tuple[Call, ...]

    @property
    def statements(self) -> tuple[str, ...]:
        return self.calls[0].statements

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def _check(usage: Usage, device: str, backend: str) -> None:
    torch.compiler.reset()
    first = usage.calls[0]
    compiled = torch.compile(first.function(), backend=backend, dynamic=first.dynamic or None, fullgraph=True)
    for number, call in enumerate(usage.calls):

        def run(seed: int, call: Call = call) -> dict[str, Tensor]:
            return call.observe(compiled, call.arguments(seed, device))

        if differences := list(Expectation(call, device).differences(run)):
            raise WrongResult(f"in call {number}, {'; '.join(differences)}")


class WrongResult(AssertionError):
    pass


def check_usage(usage: Usage, device: str = "cpu") -> bool:
    """Compare each call with eager. An error is right only where torch's own `aot_eager` fails too.

    It gives whether all the calls ran.
    """
    try:
        _check(usage, device, "stepwell")
    except WrongResult:
        raise
    except Exception as error:
        if isinstance(error, StepwellError) and "expanded leaf" in str(error):
            return False  # Here aot_eager raises nothing, and may give a wrong gradient.
        try:
            _check(usage, device, "aot_eager")
        except Exception:
            return False
        raise error
    return True
