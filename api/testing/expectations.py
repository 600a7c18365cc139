"""What eager says a program must give."""

from collections.abc import Iterator, Mapping

import torch

from stepwell.accuracy import allowed_error, distance, same_special_values
from stepwell.testing.extended import extended_precision
from stepwell.testing.programs import Program

SAMPLES = 8
"""On a small tensor eager can be accurate by luck, so its error is its worst over this many inputs."""


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"


def layout(tensor: torch.Tensor) -> list[int]:
    """The strides that address something."""
    return [
        stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and tensor.numel()
    ]


def _aliases(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
    return [names for names in groups.values() if names[1:]]


class Expectation:
    def __init__(self, program: Program, device: str) -> None:
        self.program, self.device = program, device
        eager = [program.run(seed, device) for seed in range(SAMPLES)]
        self.eager = eager[0]
        exact = [self._exact(seed) for seed in range(SAMPLES)]
        self.exact = exact[0]
        self.allowed = {
            name: max(allowed_error(got[name], want[name]) for got, want in zip(eager, exact, strict=True))
            for name, tensor in self.eager.items()
            if tensor.is_floating_point()
        }

    def _exact(self, seed: int) -> dict[str, torch.Tensor]:
        """The results with more digits than any of them has."""
        if all(tensor.dtype is not torch.float64 for tensor in self.eager.values()):
            return self.program.run(seed, self.device, torch.float64)
        arguments = self.program.arguments(seed, floats=torch.float64)
        with extended_precision():
            results = self.program.observe(self.program.function(torch.float64), arguments)
        return {name: tensor.to(self.device) for name, tensor in results.items()}

    def _is_as_on_the_cpu(self, name: str, got: torch.Tensor) -> bool:
        """cuDNN may spread a NaN further than eager on the CPU does, and than the exact result has it."""
        return (
            self.device != "cpu"
            and same_special_values(got, self.exact[name])
            and same_special_values(got.cpu(), self.program.run()[name])
        )

    def differences(self, results: Mapping[str, torch.Tensor]) -> Iterator[str]:
        for name, want in self.eager.items():
            got = results[name]
            if _described(got) != _described(want):
                yield f"{name} is {_described(got)}, and eager's is {_described(want)}"
            elif layout(got) != layout(want):
                yield f"{name} has the strides {got.stride()}, and eager's has {want.stride()}"
            elif not want.is_floating_point():
                if wrong := int((got != want).sum()):
                    yield f"{name} differs from eager's in {wrong} of {want.numel()} elements"
            elif not same_special_values(got, want) and not self._is_as_on_the_cpu(name, got):
                blame = ", but where the exact result has them" * same_special_values(got, self.exact[name])
                yield f"{name} has NaN or inf in other places than eager's{blame}"
            elif (error := distance(got, self.exact[name])) > self.allowed[name]:
                yield f"{name} has an error of {error:.3g}, and {self.allowed[name]:.3g} is allowed"
        if _aliases(results) != _aliases(self.eager):
            yield f"{_aliases(results)} share memory, and in eager {_aliases(self.eager)} do"
