"""Checking a test program against eager after every step of the compiler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from stepwell.backends.compiler import Executable, compile_module, interpret_module, lower_module
from stepwell.debugging.steps import NATIVE, StepChecker, WrongStep, blaming
from stepwell.dialects.core.parser import parse_module
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.frontend.program import Imported
from stepwell.lowering.settings import Settings
from stepwell.testing.expectations import Expectation
from stepwell.testing.programs import Program

__all__ = ["WrongStep", "check_levels"]

NATIVE_CALLS = 4
"""On a GPU, the first calls launch kernels one by one and the later ones replay a CUDA graph."""


class _Subject:
    """A program that is traced once. Any executable can then stand in for its forward or backward graph."""

    def __init__(self, program: Program, device: str) -> None:
        self.device = device
        self.graphs: list[tuple[str, Settings]] = []
        """The text of each graph. Dynamo finds none in a program that computes nothing."""
        self.executables: list[Executable] = []
        torch.compiler.reset()
        backend = make_backend(Options(fallback="error"), self._capture)
        self._compiled = torch.compile(
            program.function(), backend=backend, dynamic=program.dynamic, fullgraph=True
        )
        with blaming(lambda: "graph/import" if device == "cpu" else NATIVE):
            self._run(program)
            variants = [program.resized(*program.resize)] if program.resize else []
            self.expectations = [
                Expectation(each, device) for each in (program, *filter(self._serves, variants))
            ]

    def check_instead_of(self, place: int, step: str, executable: Executable) -> None:
        usual, self.executables[place] = self.executables[place], executable
        self.check(step)
        self.executables[place] = usual

    def check(self, step: str) -> None:
        for expectation in self.expectations:
            with blaming(lambda: step):
                results = self._run(expectation.program)
            if differences := list(expectation.differences(results)):
                raise WrongStep(step, "; ".join(differences))

    def _run(self, program: Program) -> dict[str, torch.Tensor]:
        return program.observe(self._compiled, program.arguments(device=self.device))

    def _serves(self, variant: Program) -> bool:
        """Whether the guards of the traced graph admit the sizes of `variant`."""
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                self._run(variant)
        except RuntimeError as error:
            if "fail_on_recompile" in str(error):
                return False
            raise
        return True

    def _capture(self, imported: Imported, settings: Settings) -> Executable:
        module = imported.module
        self.graphs.append((str(module), settings))
        place, on_cpu = len(self.executables), self.device == "cpu"
        self.executables.append(interpret_module(module) if on_cpu else compile_module(module, settings))
        return lambda sizes, inputs: self.executables[place](sizes, inputs)


def _check_steps(subject: _Subject, place: int, targets: Sequence[str]) -> None:
    (text, settings), checker = subject.graphs[place], StepChecker(partial(subject.check_instead_of, place))
    for target in targets:
        with blaming(lambda: f"the step after {checker.last_step}"):
            lower_module(parse_module(text), replace(settings, target=target), checker)


def check_levels(program: Program, targets: Sequence[str] = ("cpu", "emulator"), device: str = "cpu") -> None:
    """Compare with eager after each step towards each of `targets`, and then as native code on `device`.

    The interpreters take CPU tensors, so on a GPU `targets` must be empty.
    """
    subject = _Subject(program, device)
    for place in range(len(subject.graphs)):
        _check_steps(subject, place, targets)
    # Together, as users run them. A backward graph may rely on repeating the forward one's roundings.
    with blaming(lambda: NATIVE):
        subject.executables = [compile_module(parse_module(text), each) for text, each in subject.graphs]
    for _ in range(NATIVE_CALLS):
        subject.check(NATIVE)
