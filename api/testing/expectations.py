"""What eager says a program must give."""

from collections.abc import Callable, Iterator, Mapping

import torch

from stepwell.accuracy import Sample, judge_each, same_special_values
from stepwell.testing.extended import extended_precision
from stepwell.testing.programs import Program

Results = Mapping[str, torch.Tensor]


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"


def layout(tensor: torch.Tensor) -> list[int]:
    """The strides that address something."""
    return [
        stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and tensor.numel()
    ]


def _aliases(tensors: Results) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
    return [names for names in groups.values() if names[1:]]


class Expectation:
    def __init__(self, program: Program, device: str) -> None:
        self.program, self.device = program, device
        self.eager = program.run(0, device)
        self.exact = self._exact(0)
        self._references: dict[int, tuple[Results, Results]] = {0: (self.eager, self.exact)}
        """Eager's results and the exact ones, by seed. Every step of the compiler asks for the same."""

    def _exact(self, seed: int) -> dict[str, torch.Tensor]:
        """The results with more digits than any of them has."""
        if all(tensor.dtype is not torch.float64 for tensor in self.eager.values()):
            return self.program.run(seed, self.device, torch.float64)
        arguments = self.program.arguments(seed, floats=torch.float64)
        with extended_precision():
            results = self.program.observe(self.program.function(torch.float64), arguments)
        return {name: tensor.to(self.device) for name, tensor in results.items()}

    def _sample(self, name: str, got: torch.Tensor, seed: int) -> Sample:
        if seed not in self._references:
            self._references[seed] = self.program.run(seed, self.device), self._exact(seed)
        eager, exact = (results[name] for results in self._references[seed])
        # cuDNN may spread a NaN further than eager on the CPU does, and than the exact result has it.
        if self.device != "cpu" and not same_special_values(got, eager) and same_special_values(got, exact):
            eager = self.program.run(seed)[name].to(got.device)
        return Sample(got, eager, exact)

    def differences(self, run: Callable[[int], Results]) -> Iterator[str]:
        """`run` gives the results for the inputs of a seed."""
        results, alike = run(0), []
        for name, want in self.eager.items():
            got = results[name]
            if _described(got) != _described(want):
                yield f"{name} is {_described(got)}, and eager's is {_described(want)}"
            elif layout(got) != layout(want):
                yield f"{name} has the strides {got.stride()}, and eager's has {want.stride()}"
            else:
                alike.append(name)
        if _aliases(results) != _aliases(self.eager):
            yield f"{_aliases(results)} share memory, and in eager {_aliases(self.eager)} do"

        def draw(seed: int) -> dict[str, Sample]:
            drawn = run(seed) if seed else results
            return {name: self._sample(name, drawn[name], seed) for name in alike}

        for name, accuracy in judge_each(draw).items():
            if not accuracy.holds:
                yield f"{name} {accuracy.problem}"
