"""The way down: the passes of each level, and the lowerings between them."""

from collections.abc import Callable, Collection
from functools import partial

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.ir import Builder, Op, OpT
from stepwell.dialects.core.passes import Pass, PassManager, on_each
from stepwell.dialects.core.text import Module
from stepwell.dialects.core.verifier import verify
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.graph.passes import PASSES as GRAPH_PASSES
from stepwell.dialects.host.memory import plan_memory
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.passes import GPU_ONLY
from stepwell.dialects.loop.passes import PASSES as LOOP_PASSES
from stepwell.dialects.tile.vectors import PASSES as CPU_PASSES
from stepwell.lowering.graph_to_loop.program import lower_function
from stepwell.lowering.loop_to_tile.tiling import tile_kernel
from stepwell.lowering.schedules.choose import schedule_kernels
from stepwell.lowering.settings import Observer, Settings


def loop_passes(target: str) -> PassManager[Module]:
    """The loop dialect's own passes, then those that need to know the machine."""
    own = [*LOOP_PASSES.passes.values(), *(GPU_ONLY if target != "cpu" else ())]
    schedule = partial(schedule_kernels, target="sm_90" if target == "emulator" else target)
    last = [
        Pass("schedule", schedule, after=tuple(each.name for each in own), required=True),
        Pass("plan-memory", on_each(Program, plan_memory), after=("outline-kernels",)),
    ]
    return PassManager("loop", [*own, *last])


def check_skippable(names: Collection[str]) -> None:
    managers = (GRAPH_PASSES, loop_passes("sm_90"), GPU_PASSES, CPU_PASSES)
    optional = {name for manager in managers for name, each in manager.passes.items() if not each.required}
    if unknown := sorted(set(names) - optional):
        raise StepwellError(
            f"cannot skip {', '.join(unknown)}; the passes that can be are {', '.join(sorted(optional))}"
        )


class Pipeline:
    """Each step lowers the ops of its level in place and leaves the rest, so a module may start anywhere."""

    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        check_skippable(settings.skip_passes)
        self.settings, self.observer = settings, observer

    def to_loops(self, module: Module) -> None:
        """Down to a host program and loop kernels with schedules."""
        if any(isinstance(op, Func) for op in module):
            self._changed(module, "graph", "import")
            self._run(GRAPH_PASSES, module)
            self._lower(module, Func, lower_function, "loop")
        self._run(loop_passes(self.settings.target), module)

    def to_tiles(self, module: Module) -> None:
        """From there down to kernels that are ready to be emitted."""
        targets = {op.schedule.target for op in module if isinstance(op, Kernel) and op.schedule}
        if targets:
            self._lower(module, Kernel, tile_kernel, "cpu" if targets == {"cpu"} else "gpu")
        if "cpu" in targets:
            self._run(CPU_PASSES, module)
        if targets - {"cpu"}:
            self._run(GPU_PASSES, module)

    def _lower(self, module: Module, kind: type[OpT], lower: Callable[[OpT], Op], level: str) -> None:
        for op in module:
            if isinstance(op, kind):
                Builder.ahead_of(op).insert(lower(op))
                op.erase()
        self._changed(module, level, "lower")

    def _run(self, manager: PassManager[Module], module: Module) -> None:
        manager.run(module, self.settings.skip_passes, partial(self._changed, module, manager.level))
        verify(module)

    def _changed(self, module: Module, level: str, step: str) -> None:
        if self.observer:
            verify(module)
            self.observer.changed(level, step, module)
