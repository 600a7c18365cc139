"""Checking a test program against eager after every step of the compiler."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest

import torch

from stepwell.backends.compile.driver import Executable, compile_module, interpret_module, lower_module
from stepwell.debugging.steps import NATIVE, Step, StepWatcher, WrongStep, blaming
from stepwell.dialects.core.parser import parse_module
from stepwell.frontend.backend import make_backend
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.options import Options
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

    def check(self, step: str) -> None:
        for expectation in self.expectations:
            with blaming(lambda: step):
                differences = list(expectation.differences(partial(self._run, expectation.program)))
            if differences:
                raise WrongStep(step, "; ".join(differences))

    def _run(self, program: Program, seed: int = 0) -> dict[str, torch.Tensor]:
        return program.observe(self._compiled, program.arguments(seed, self.device))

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
        position, on_cpu = len(self.executables), self.device == "cpu"
        self.executables.append(interpret_module(module) if on_cpu else compile_module(module, settings))
        return lambda sizes, inputs: self.executables[position](sizes, inputs)


def _steps(text: str, settings: Settings) -> Iterator[Step]:
    """A crash is raised after the steps before it, since one of those may be its cause."""
    steps: list[Step] = []
    watcher = StepWatcher(steps.append)
    try:
        with blaming(lambda: f"the step after {watcher.last_step}"):
            lower_module(parse_module(text), settings, watcher)
    finally:
        yield from steps


def _check_steps(subject: _Subject, targets: Sequence[str]) -> None:
    """The graphs take each step together: a backward graph repeats the forward one's roundings."""
    interpreted, seen = cache(Step.interpreted), set[tuple[Step, ...]]()
    for target in targets:
        reached: dict[int, Step] = {}
        walks = [_steps(text, replace(settings, target=target)) for text, settings in subject.graphs]
        for steps in zip_longest(*walks):  # A graph without kernels takes fewer.
            reached |= {position: step for position, step in enumerate(steps) if step}
            if (together := tuple(reached.values())) not in seen:
                seen.add(together)
                subject.executables = list(map(interpreted, together))
                subject.check(next(filter(None, steps)).name)


def check_levels(program: Program, targets: Sequence[str] = ("cpu", "emulator"), device: str = "cpu") -> None:
    """Compare with eager after each step towards each of `targets`, and then as native code on `device`.

    The interpreters take CPU tensors, so on a GPU `targets` must be empty.
    """
    # A convolution of symbolic sizes takes TF32 wherever it is allowed, and eager's only where it is large.
    may_differ = program.dynamic and device != "cpu"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if may_differ else nullcontext():
        _check_levels(_Subject(program, device), targets)


def _check_levels(subject: _Subject, targets: Sequence[str]) -> None:
    _check_steps(subject, targets)
    with blaming(lambda: NATIVE):
        subject.executables = [compile_module(parse_module(text), each) for text, each in subject.graphs]
    for _ in range(NATIVE_CALLS):
        subject.check(NATIVE)
