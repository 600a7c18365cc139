"""What steers a compilation, and how to watch one."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

from stepwell.dialects.core.module import Module
from stepwell.dialects.targets.gpu import DEFAULT_GPU, GPUS, Gpu

EMULATORS = {"emulator": DEFAULT_GPU} | {f"emulator_{name}": name for name in GPUS if name != DEFAULT_GPU}
"""Each runs the kernels of a GPU on CPU tensors."""
TARGETS = ("cpu", *GPUS, *EMULATORS)
LEVELS = ("graph", "loop", "gpu", "cpu")
"""The levels that have passes. A kernel goes through one of the last two."""


def machine_of(target: str) -> str:
    """What kernels are lowered for."""
    return EMULATORS.get(target, target)


def gpu_of(target: str) -> Gpu | None:
    """None for a target that is no GPU and emulates none."""
    return GPUS.get(machine_of(target))


@dataclass(frozen=True)
class Settings:
    target: str
    """One of `TARGETS`."""
    device: str = "cpu"
    """Where the program's tensors are, such as "cuda:1". Those marked `host` are on the CPU."""
    skip_passes: frozenset[str] = frozenset()
    autotune: bool = False
    """Whether schedules are chosen by timing them on the device."""
    schedules: Mapping[str, Mapping[str, object]] = field(default_factory=dict, hash=False)
    """For a kernel's name, the fields of its schedule that the user has fixed."""
    line_info: bool = False
    """Whether machine code says which lines of Python it came from."""
    gpu: Gpu | None = None
    """The target's record with the device's own counts, where there is a device."""


class Observer:
    """Sees a program on its way down. An observed compilation verifies the IR at every step, and lowers
    every kernel, cached or not."""

    reads_code = True
    """Whether code must be emitted for it."""

    def around(self, level: str, step: str, module: Module) -> AbstractContextManager[object]:
        """Entered for the time that a step takes. The step "lower" belongs to the level that it leads to."""
        return nullcontext()

    def changed(self, level: str, step: str, module: Module) -> None:
        """The whole program after a step, which is a pass, "import" or "lower".

        `level` is "graph", "loop", "gpu" or "cpu". The next step changes `module`, so keep its text.
        """

    def emitted(self, level: str, kernel: str, text: str) -> None:
        """One kernel's code. `level` is "llvm" or "ptx"."""


class _Several(Observer):
    def __init__(self, observers: list[Observer]) -> None:
        self.observers, self.reads_code = observers, any(each.reads_code for each in observers)

    @contextmanager
    def around(self, level: str, step: str, module: Module) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.observers:
                stack.enter_context(each.around(level, step, module))
            yield

    def changed(self, level: str, step: str, module: Module) -> None:
        for each in self.observers:
            each.changed(level, step, module)

    def emitted(self, level: str, kernel: str, text: str) -> None:
        for each in self.observers:
            each.emitted(level, kernel, text)


def together(*observers: Observer | None) -> Observer | None:
    present = [each for each in observers if each]
    return _Several(present) if present[1:] else next(iter(present), None)
