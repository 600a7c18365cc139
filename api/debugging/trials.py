"""Compiling one case, to learn whether it goes wrong and at which step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from stepwell.backends.compile.driver import Executable, compile_module, interpret_module, lower_module
from stepwell.debugging.cases import Case, Eager, duplicate
from stepwell.debugging.reference import Reference
from stepwell.debugging.steps import NATIVE, Step, StepWatcher, WrongStep, blaming
from stepwell.dialects.core.errors import explained
from stepwell.dialects.core.index import product
from stepwell.dialects.core.module import Module
from stepwell.dialects.host.ops import entry_of
from stepwell.dialects.loop.ops import Stage
from stepwell.frontend.cache.graphs import Portable
from stepwell.frontend.cache.variants import specialised
from stepwell.frontend.calls.convention import Convention
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.importer.walk import import_graph
from stepwell.frontend.options import Options
from stepwell.frontend.values.memory import main_device
from stepwell.lowering.pipeline import passes_of
from stepwell.lowering.settings import Settings

MOST_POINTS = {"cpu": 1 << 20, "gpu": 1 << 25}
"""Past these, the interpreters below the graph level take too long or too much memory."""


class Failure(NamedTuple):
    kind: str
    """Empty for a wrong result, and else the type of the error."""
    problem: str
    node: fx.Node | None = None


def _finished(module: Module, settings: Settings) -> Executable:
    """Kernels for a GPU that the tensors are not on are emulated."""
    if settings.target != "cpu" and settings.device == "cpu":
        lower_module(module, settings)
        return interpret_module(module)
    return compile_module(module, settings)


def compiled(
    case: Case, options: Options, kind: str, build: Callable[[Imported, Settings], Executable] | None = None
) -> Callable[[list[Any]], Sequence[Any]]:
    graph = Portable(import_graph(case.graph, kind))
    imported = graph.outline
    is_emulated = imported.device.type == "cpu" and options.target != "auto"
    settings = options.settings_for(options.target) if is_emulated else options.settings(imported.device)
    build = build or (lambda each, settings: _finished(each.module, settings))
    return imported.convention.wrap(
        specialised(
            lambda variant: build(variant.applied_to(graph.take()), settings),
            imported,
            graph.follows_flags,
            options.freeze and kind == "inference",
        )
    )


def _on_the_cpu(convention: Convention) -> Convention:
    """The interpreters run there, whatever device the graph was traced on."""
    specs = tuple(replace(spec, device=torch.device("cpu")) for spec in convention.specs)
    return replace(convention, specs=specs, constants=[duplicate(x, "cpu") for x in convention.constants])


class _Watcher(StepWatcher):
    """Leaves out the levels at which the program is too large to interpret."""

    most_points, is_large = 0, False

    def changed(self, level: str, step: str, module: Module) -> None:
        if step == "lower" and level == "loop":
            points = (product(axis.size for axis in stage.declared) for stage in module.find(Stage))
            self.is_large = sum(map(entry_of(module).hint, points)) > self.most_points
        if not self.is_large:
            super().changed(level, step, module)


class Trial:
    def __init__(self, eager: Eager, ops: Sequence[fx.Node], options: Options, kind: str) -> None:
        self.eager, self.case, self.options, self.kind = eager, Case(eager, ops), options, kind

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.case, self.eager)

    def fault(self, *skipped: str) -> Failure | None:
        options = replace(self.options, skip_passes=self.options.skip_passes | set(skipped))

        def run(arguments: list[Any]) -> dict[fx.Node, Any]:
            with blaming(lambda: NATIVE):
                return self.case.observe(call(), arguments)

        call = cache(partial(compiled, self.case, options, self.kind))
        try:
            difference = self.reference.first_difference(run)
        except WrongStep as crash:
            error = crash.__cause__ or crash
            return Failure(type(error).__name__, explained(error))
        return difference and Failure("", difference[1], difference[0])

    def first_wrong_step(self) -> str:
        """For a case that has a fault."""
        watcher = _Watcher(lambda step: None)
        watcher.most_points = MOST_POINTS["cpu" if self._is_for_cpu else "gpu"]

        def walk(imported: Imported, settings: Settings) -> Executable:
            watcher.notice = cache(partial(self._check, imported))
            lower_module(imported.module, settings, watcher)
            watcher.running = NATIVE
            raise _AllRight

        try:
            compiled(self.case, self.options, self.kind, walk)(self.case.arguments())
        except WrongStep as wrong:
            return wrong.step
        except _AllRight:
            return self._step_that_must_be_skipped() if watcher.is_large else NATIVE
        except Exception:
            return watcher.running
        raise AssertionError("a case is always built")

    @property
    def _is_for_cpu(self) -> bool:
        return (
            self.options.target in ("auto", "cpu") and main_device(self.case.graph.graph.nodes).type == "cpu"
        )

    def _check(self, imported: Imported, step: Step) -> None:
        with blaming(lambda: step.name):
            call = _on_the_cpu(imported.convention).wrap(step.interpreted())
            if difference := self.reference.first_difference(
                lambda arguments: self.case.observe(call, [duplicate(x, "cpu") for x in arguments])
            ):
                raise WrongStep(step.name, difference[1])

    def _step_that_must_be_skipped(self) -> str:
        """The last pass without which all is well. Skipping an earlier one may only take away its chance."""
        levels = ("loop", "cpu" if self._is_for_cpu else "gpu")
        optional = [
            (level, each.name)
            for level in levels
            for each in passes_of(level, "cpu" if self._is_for_cpu else "sm_90").ordered()
            if not each.required
        ]
        mending = (f"{level}/{name}" for level, name in reversed(optional) if self.fault(name) is None)
        return next(mending, "a step below the graph level that cannot be skipped")


class _AllRight(Exception):
    """Every level agrees with eager."""
