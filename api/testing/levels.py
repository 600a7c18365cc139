"""Running a program after every step of the compiler, to name the first step that gets it wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from stepwell.backends.compiler import Executable, compile_module, interpret_module, lower_module
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.text import Module
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.frontend.program import Imported
from stepwell.lowering.settings import Observer, Settings
from stepwell.testing.expectations import Expectation
from stepwell.testing.programs import Program

BARRIERS = GPU_PASSES.passes["place-barriers"]
NATIVE = "native code"
NATIVE_CALLS = 4
"""On a GPU, the first calls launch kernels one by one and the later ones replay a CUDA graph."""


class WrongStep(AssertionError):
    """A step of the compiler crashed, or left a program that disagrees with eager."""

    def __init__(self, step: str, problem: str) -> None:
        super().__init__(f"{step}: {problem}")
        self.step = step


@contextmanager
def _blaming(step: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except WrongStep:
        raise
    except Exception as error:
        raise WrongStep(step(), f"{type(error).__name__}: {error}") from error


class _Subject:
    """A program that is traced once. Any executable can then stand in for its graph."""

    def __init__(self, program: Program, device: str) -> None:
        self.device = device
        self.graphs: list[tuple[str, Settings]] = []
        """The text of the graph, unless the program computes nothing and Dynamo found none."""
        self._executable: Executable
        torch.compiler.reset()
        backend = make_backend(Options(fallback="error"), self._capture)
        self._compiled = torch.compile(
            program.function(), backend=backend, dynamic=program.dynamic, fullgraph=True
        )
        with _blaming(lambda: "graph/import" if device == "cpu" else NATIVE):
            self._run(program)
            variants = [program.resized(*program.resize)] if program.resize else []
            self.expectations = [
                Expectation(each, device) for each in (program, *filter(self._serves, variants))
            ]

    def check(self, step: str, executable: Executable) -> None:
        self._executable = executable
        for expectation in self.expectations:
            with _blaming(lambda: step):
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
        self._executable = (
            interpret_module(module) if self.device == "cpu" else compile_module(module, settings)
        )
        return lambda sizes, inputs: self._executable(sizes, inputs)


class _Checker(Observer):
    """Checks each text that it has not seen before."""

    def __init__(self, subject: _Subject) -> None:
        self.subject = subject
        self.seen: set[str] = set()
        self.last_step = "import"
        self.has_barriers = False

    def changed(self, level: str, step: str, module: Module) -> None:
        self.last_step, text = f"{level}/{step}", str(module)
        self.has_barriers = step == BARRIERS.name or (self.has_barriers and level == "gpu")
        if text in self.seen:
            return
        self.seen.add(text)
        with _blaming(lambda: self.last_step):
            parsed = parse_module(text)
            if str(parsed) != text:
                raise WrongStep(self.last_step, "its text parses to another program")
            if level == "gpu" and not self.has_barriers:
                # Without barriers, any use of shared memory is a race. This copy gets them early.
                BARRIERS.run(parsed)
            self.subject.check(self.last_step, interpret_module(parsed))


def check_levels(program: Program, targets: Sequence[str] = ("cpu", "emulator"), device: str = "cpu") -> None:
    """Compare with eager after each step towards each of `targets`, and then as native code on `device`.

    The interpreters take CPU tensors, so on a GPU `targets` must be empty.
    """
    subject = _Subject(program, device)
    checker = _Checker(subject)
    for text, settings in subject.graphs:
        for target in targets:
            with _blaming(lambda: f"the step after {checker.last_step}"):
                lower_module(parse_module(text), replace(settings, target=target), checker)
        with _blaming(lambda: NATIVE):
            native = compile_module(parse_module(text), settings)
        for _ in range(NATIVE_CALLS):
            subject.check(NATIVE, native)
