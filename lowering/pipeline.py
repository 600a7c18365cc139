"""The way down: the passes of each level, and the lowerings between them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from stepwell.dialects.core.ancestry import origin_within
from stepwell.dialects.core.collector import collecting_rarely
from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.ir import Builder, Op, OpT
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.origins import blame
from stepwell.dialects.core.passes import Pass, PassManager, on_each
from stepwell.dialects.core.verifier import verify
from stepwell.dialects.cpu.passes import PASSES as CPU_PASSES
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.graph.passes import PASSES as GRAPH_PASSES
from stepwell.dialects.graph.passes import passes_for
from stepwell.dialects.host.memory_planning import plan_memory
from stepwell.dialects.host.ops import Program
from stepwell.dialects.host.releasing import release_early
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.passes import CPU_ONLY, gpu_only
from stepwell.dialects.loop.passes import PASSES as LOOP_PASSES
from stepwell.dialects.targets.gpu import DEFAULT_GPU, GPUS, Gpu
from stepwell.lowering import extensions
from stepwell.lowering.graph_to_loop.function import lower_function
from stepwell.lowering.loop_to_tile.tiling import tile_kernel
from stepwell.lowering.schedules.choose import schedule_kernels
from stepwell.lowering.schedules.gpu.scheduler import nest_bounds
from stepwell.lowering.schedules.overrides import pin_schedules
from stepwell.lowering.settings import LEVELS, Observer, Settings, gpu_of


def loop_passes(target: str, gpu: Gpu | None = None) -> PassManager[Module]:
    """The loop dialect's own passes, then those that need to know the machine."""
    gpu = None if target == "cpu" else gpu or gpu_of(target)
    specific = gpu_only(gpu, partial(nest_bounds, gpu=gpu)) if gpu else CPU_ONLY
    own = [*LOOP_PASSES.passes.values(), *specific]
    schedule = partial(schedule_kernels, gpu=gpu)
    last = [
        Pass("schedule", schedule, after=tuple(each.name for each in own), required=True),
        Pass("release-early", on_each(Program, release_early), after=("outline-kernels",)),
        Pass("plan-memory", on_each(Program, plan_memory), after=("release-early",)),
    ]
    return PassManager("loop", [*own, *last])


def passes_of(level: str, target: str = DEFAULT_GPU, gpu: Gpu | None = None) -> PassManager[Module]:
    """A level's passes with the user's among them, which run as early as their constraints allow."""
    fixed = {"graph": GRAPH_PASSES, "gpu": GPU_PASSES, "cpu": CPU_PASSES}
    own = loop_passes(target, gpu) if level == "loop" else fixed[level]
    more = passes_for(None if target == "cpu" else gpu or gpu_of(target)) if level == "graph" else []
    return PassManager(level, [*extensions.PASSES[level], *own.passes.values(), *more])


def skippable_passes() -> set[str]:
    managers = (passes_of(level, target) for level in LEVELS for target in ("cpu", *GPUS))
    return {each.name for manager in managers for each in manager.passes.values() if not each.required}


def check_skippable(names: Collection[str]) -> None:
    optional = skippable_passes() if names else set()
    if unknown := sorted(set(names) - optional):
        raise StepwellError(
            f"cannot skip {', '.join(unknown)}; the passes that can be are {', '.join(sorted(optional))}"
        )


class Pipeline:
    """Each step lowers the ops of its level in place and leaves the rest, so a module may start anywhere."""

    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        self.settings, self.observer = settings, observer

    def to_loops(self, module: Module) -> None:
        """Down to a host program and loop kernels with schedules."""
        check_skippable(self.settings.skip_passes)
        if any(isinstance(op, Func) for op in module):
            self.step(module, "graph", "import", lambda module: None)
            self.run_level(module, "graph")
            self._lower(module, Func, partial(lower_function, on_gpu=self.settings.target != "cpu"), "loop")
        self.run_level(module, "loop")

    def to_tiles(self, module: Module) -> None:
        """From there down to kernels that are ready to be emitted."""
        targets = {op.schedule.target for op in module if isinstance(op, Kernel) and op.schedule}
        if targets:
            self._lower(module, Kernel, tile_kernel, "cpu" if targets == {"cpu"} else "gpu")
        if "cpu" in targets:
            self.run_level(module, "cpu")
        if targets - {"cpu"}:
            self.run_level(module, "gpu")

    def run_level(self, module: Module, level: str) -> None:
        for each in passes_of(level, self.settings.target, self.settings.gpu).ordered():
            if each.name == "schedule" and self.settings.schedules:
                self.step(module, level, "pin-schedules", partial(pin_schedules, self.settings, each.run))
            if each.name not in self.settings.skip_passes:
                self.step(module, level, each.name, each.run)
        if not self.observer:
            with _named(f"the {level} level's passes"):
                verify(module)

    def step(self, module: Module, level: str, name: str, run: Callable[[Module], object]) -> None:
        with _named(f"{level}/{name}"), collecting_rarely():
            with self.observer.around(level, name, module) if self.observer else nullcontext():
                run(module)
            if self.observer:
                verify(module)
        if self.observer:
            self.observer.changed(level, name, module)

    def _lower(self, module: Module, kind: type[OpT], lower: Callable[[OpT], Op], level: str) -> None:
        def lower_all(module: Module) -> None:
            for op in module:
                if isinstance(op, kind):
                    Builder.ahead_of(op).insert(lower(op))
                    op.erase()

        self.step(module, level, "lower", lower_all)


@contextmanager
def _named(step: str) -> Iterator[None]:
    """Adds the step's name, and the culprit's source line, to an error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, IRError) and isinstance(error.culprit, Op):
            blame(error, origin_within(error.culprit))
        error.add_note(f"in {step}")
        raise
