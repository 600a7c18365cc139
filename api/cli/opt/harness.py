"""Running a file on made-up inputs, against the reference semantics of its own level."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stepwell.accuracy import Sample, judge_each, magnitude
from stepwell.backends.compile.driver import Executable
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Function, Return
from stepwell.dialects.core.index import evaluate
from stepwell.dialects.core.ir import Block
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.host.ops import Entry, Launch, Program, entry_of

USUAL_SIZE = 37
"""Small enough to interpret, and no multiple of a tile."""


def with_entry(module: Module) -> Module:
    """A lone kernel gets a program that launches it on the program's own arguments."""
    functions = module.find(Function)
    entries = [function for function in functions if isinstance(function, Entry) and not function.is_region]
    if len(entries or functions) != 1:
        raise StepwellError("to be run, a file needs one graph.func, one host.program or one lone kernel")
    if not entries:
        (kernel,) = functions
        body = Block(argument.type for argument in kernel.body.arguments)
        body.insert(Launch(kernel.label, tuple(body.arguments), kernel.sizes))
        body.insert(Return())
        module.insert(Program(f"run_{kernel.label}", body, kernel.sizes, kernel.size_hints))
    return module


class Harness:
    """Seeded inputs for a module. Integers are 0 or 1, so that they can serve as indices."""

    def __init__(self, module: Module, sizes: Mapping[str, int]) -> None:
        entry = entry_of(module)
        if unknown := sorted(sizes.keys() - {size.name for size in entry.sizes}):
            known = ", ".join(size.name for size in entry.sizes) or "none"
            raise StepwellError(f"{entry.label} has no size {unknown[0]}; it has {known}")
        given = {**entry.size_hints, **sizes}
        self.sizes = {size: given.get(size.name, max(USUAL_SIZE, size.low)) for size in entry.sizes}
        if small := [size for size, value in self.sizes.items() if value < size.low]:
            raise StepwellError(f"the size {small[0]} must be at least {small[0].low}")
        for function in module.find(Function):  # Costs and schedules follow the sizes that will run.
            run = {size.name: self.sizes[size] for size in function.sizes if size in self.sizes}
            function.size_hints = {**run, **function.size_hints, **(run if sizes else {})}
        self.types = [argument.type for argument in entry.body.arguments]
        dtypes = {result.dtype for op in module.walk() for result in op.results} | {
            t.dtype for t in self.types
        }
        dtypes |= {DType.F16} if any(getattr(op, "tf32", False) for op in module.walk()) else set()
        floats = (TORCH[dtype] for dtype in dtypes if dtype.is_float)
        self.precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
        """The narrowest float that the file uses."""

    def _input(self, type: Any, random: torch.Generator, device: str, nudge: float) -> torch.Tensor:
        if not isinstance(type, Tensor) or type.strides is None:
            raise StepwellError(f"no input can be made up for an argument of type {type}")
        shape, strides = ([evaluate(n, self.sizes) for n in part] for part in (type.shape, type.strides))
        span = [max(evaluate(type.span, self.sizes), 0)]
        values, signs = torch.randn(span, generator=random), torch.randn(span, generator=random).sign()
        values = values.double() * (1 + nudge * signs.double())
        memory = (values if type.dtype.is_float else values > 0).to(TORCH[type.dtype])
        return memory.to("cpu" if type.on_host else device).as_strided(shape, strides)

    def run(
        self, executable: Executable, device: str = "cpu", seed: int = 0, nudge: float = 0.0
    ) -> dict[str, torch.Tensor]:
        """The results, and the arguments that the call changed. Floats first move by the share `nudge`."""
        inputs, originals = (
            [self._input(type, random, destination, nudge) for type in self.types]
            for destination, random in (
                (each, torch.Generator().manual_seed(seed)) for each in (device, "cpu")
            )
        )
        buffers, ints = executable(list(self.sizes.values()), inputs)
        results = {f"result {n}": torch.as_tensor(x).cpu() for n, x in enumerate([*buffers, *ints])}
        pairs = enumerate(zip(inputs, originals, strict=True))
        return results | {f"argument {n}": x.cpu() for n, (x, old) in pairs if not torch.equal(x.cpu(), old)}

    def compare(self, subject: Executable, device: str, reference: Executable) -> Iterator[tuple[bool, str]]:
        """By the accuracy rule. A file has neither a float64 run nor an eager one, so the reference stands in
        for the first, and the reference on inputs that are off by an ulp for the second."""
        got, wanted = self.run(subject, device), self.run(reference)
        for name in {**wanted, **got}:
            if name not in got or name not in wanted:
                yield False, f"{name}: only {'the reference' if name in wanted else 'the result'} changes it"

        def draw(seed: int) -> dict[str, Sample]:
            ours = self.run(subject, device, seed) if seed else got
            exact = self.run(reference, seed=seed) if seed else wanted
            nudged = self.run(reference, seed=seed, nudge=torch.finfo(self.precision).eps)
            return {
                name: Sample(ours[name], _where_finite(nudged.get(name, want), want), want)
                for name, want in exact.items()
                if name in ours
            }

        for name, accuracy in judge_each(draw, self.precision).items():
            want = wanted[name]
            described = f"{str(want.dtype).removeprefix('torch.')}{list(want.shape)}"
            figures = f"largest {magnitude(want):.4g}, error {accuracy.error:.2g}"
            yield accuracy.holds, f"{name}: {described}, {figures}: {'ok' if accuracy.holds else 'MISMATCH'}"


def _where_finite(nudged: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Integers, NaN and infinities must be those of the true inputs."""
    if not exact.is_floating_point() or nudged.shape != exact.shape:
        return exact
    return torch.where(nudged.isfinite() & exact.isfinite(), nudged, exact)
