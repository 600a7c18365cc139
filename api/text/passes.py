"""Choosing passes by name."""

from collections.abc import Iterable, Iterator

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.tile.ops import Kernel
from stepwell.lowering.pipeline import Pipeline, passes_of
from stepwell.lowering.settings import LEVELS


def scheduled_target(module: Module) -> str | None:
    """Kernels that have a schedule keep it, so they have chosen their target."""
    schedules = [schedule for op in module if (schedule := getattr(op, "schedule", None))]
    return next((s.target for s in schedules if s.target != "cpu"), "cpu" if schedules else None)


def level_of(module: Module) -> str:
    if any(isinstance(op, Func) for op in module):
        return "graph"
    if any(isinstance(op, Kernel) for op in module):
        return "cpu" if scheduled_target(module) == "cpu" else "gpu"
    return "loop"


def run_passes(module: Module, names: Iterable[str], pipeline: Pipeline) -> None:
    level, target = level_of(module), pipeline.settings.target
    passes = passes_of(level, target).passes
    for name in names:
        if name not in passes:
            elsewhere = [other for other in LEVELS if other != level and name in passes_of(other).passes]
            raise StepwellError(
                f"{name!r} is a pass of the {elsewhere[0]} level, and this is {level} IR"
                if elsewhere
                else f"{name!r} is not a {level} pass for {target}; choose from {', '.join(passes)}"
            )
        pipeline.step(module, level, name, passes[name].run)


def describe_passes(target: str | None) -> Iterator[str]:
    """In the order that they run."""
    unused = None if target is None else "gpu" if target == "cpu" else "cpu"
    for level in (level for level in LEVELS if level != unused):
        yield f"{level}:"
        for each in passes_of(level, target or "sm_90").ordered():
            notes = ["required"] if each.required else []
            notes += [
                f"{word} {', '.join(others)}"
                for word, others in (("after", each.after), ("before", each.before))
                if others
            ]
            yield f"  {each.name:24} {'; '.join(notes)}".rstrip()
