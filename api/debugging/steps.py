"""Running a program after every step of the compiler, to name the first step that gets it wrong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from stepwell.backends.compile.driver import Executable, interpret_module
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.lowering.settings import Observer

BARRIERS = GPU_PASSES.passes["place-barriers"]
NATIVE = "native code"


class WrongStep(AssertionError):
    """A step of the compiler crashed, or left a program that disagrees with eager."""

    def __init__(self, step: str, problem: str) -> None:
        super().__init__(f"{step}: {problem}")
        self.step, self.problem = step, problem


@contextmanager
def blaming(step: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except WrongStep:
        raise
    except Exception as error:
        raise WrongStep(step(), f"{type(error).__name__}: {error}") from error


def interpret_step(module: Module, has_barriers: bool | None = None) -> Executable:
    """Interprets a copy. Without barriers any use of shared memory is a race, so the copy gets them early."""
    copy = Module(*(op.clone({}) for op in module))
    if has_barriers is None:
        has_barriers = all(op.offset is not None for op in module.find(gpu.Allocate))
    if not has_barriers:
        BARRIERS.run(copy)
    return interpret_module(copy)


@dataclass(frozen=True)
class Step:
    """What a step of the compiler left. Steps that leave the same text are equal."""

    name: str = field(compare=False)
    text: str
    has_barriers: bool = field(compare=False)

    def interpreted(self) -> Executable:
        with blaming(lambda: self.name):
            parsed = parse_module(self.text, has_limits=True)
            if str(parsed) != self.text:
                raise WrongStep(self.name, "its text parses to another program")
            return interpret_step(parsed, self.has_barriers)


class StepWatcher(Observer):
    """Hands each step to `notice`."""

    def __init__(self, notice: Callable[[Step], None]) -> None:
        self.notice = notice
        self.running, self.last_step = "graph/import", "import"
        self.has_barriers = False

    def around(self, level: str, step: str, module: Module) -> AbstractContextManager[object]:
        self.running = f"{level}/{step}"
        return super().around(level, step, module)

    def changed(self, level: str, step: str, module: Module) -> None:
        self.last_step = f"{level}/{step}"
        self.has_barriers = step == BARRIERS.name or (self.has_barriers and level == "gpu")
        self.notice(Step(self.last_step, str(module), self.has_barriers or level != "gpu"))
