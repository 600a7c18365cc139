"""The backend that `torch.compile` calls."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from stepwell.backends.compile.driver import Executable, compile_ahead
from stepwell.backends.compile.warmup import warming_up
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.frontend import standalone  # noqa: F401  (it registers kernels)
from stepwell.frontend.aten.histograms import histogram_decompositions
from stepwell.frontend.autograd.double_backward import refusing_double_backward
from stepwell.frontend.autograd.losses import loss_decompositions
from stepwell.frontend.autograd.partition import partition, seed_dropouts
from stepwell.frontend.autograd.saved_strides import restride_saved
from stepwell.frontend.autograd.saved_tensors import bundle_saved
from stepwell.frontend.autograd.wrapper import callable_of
from stepwell.frontend.cache import carriers  # noqa: F401  (it joins the cache to torch's)
from stepwell.frontend.cache.graphs import Portable, TracingEntry, cached_program, is_usable
from stepwell.frontend.cache.variants import Variant, specialised, tf32_flags
from stepwell.frontend.calls.admission import admitting
from stepwell.frontend.calls.unwrapping import Unwrapper
from stepwell.frontend.diagnostics.crashes import leaving_script_on_crash
from stepwell.frontend.diagnostics.watchers import compile_watched
from stepwell.frontend.importer import fallback
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.importer.walk import import_graph
from stepwell.frontend.locations import source_of
from stepwell.frontend.options import Options
from stepwell.frontend.rewrites.assignments import rewrite_assignments
from stepwell.frontend.rewrites.attention import fuse_attention
from stepwell.frontend.rewrites.collectives import collective_decompositions
from stepwell.frontend.rewrites.decompositions import decompositions
from stepwell.frontend.rewrites.eager_strides import restoring_eager_strides
from stepwell.frontend.rewrites.flex_attention import expand_flex_attention
from stepwell.frontend.rewrites.optimizers import optimizer_decompositions
from stepwell.frontend.rewrites.overrides import (
    decline,
    declines_attention,
    kept_whole,
    overridden,
    prepare_for_declining,
)
from stepwell.frontend.rewrites.regions import graphs_in, rewrite_regions
from stepwell.frontend.rewrites.resampling import keeping_resamplings_whole
from stepwell.frontend.values.memory import main_device
from stepwell.internals import floats  # noqa: F401  (it changes how Dynamo takes floats)
from stepwell.internals.dynamo import first_call_is_fake
from stepwell.internals.modes import outside_tracing, seen_as_compiling, without_autocast
from stepwell.internals.tracing import BoxedCall, Traced, trace_to_aten
from stepwell.lowering.settings import EMULATORS, Settings

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
CompileGraph = Callable[[Imported, Settings], Executable]
Wrap = Callable[[Module, Executable], Executable]

_REWRITTEN = "stepwell_rewritten"

LARGEST_COMPILED_AHEAD = 200
"""While Dynamo traces on after a graph break, one worker can compile the backward pass of this many nodes."""


def compile_imported(imported: Imported, settings: Settings) -> Executable:
    return compile_watched(imported, settings)


def _rewrite_before_autograd(graph: fx.GraphModule, declined: Mapping[str, str], freeze: bool) -> None:
    if graph.meta.get(_REWRITTEN):
        return
    graph.meta[_REWRITTEN] = True
    rewrite_regions(graph, freeze)
    for module in graphs_in(graph):  # A checkpointed region is a graph of its own.
        rewrite_assignments(module.graph)
        if not declines_attention(declined):
            fuse_attention(module.graph)
        module.recompile()


def _resave(options: Options, forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    on_gpu = options.target in EMULATORS or main_device(forward.graph.nodes).type == "cuda"
    restride_saved(forward, backward, first_saved, on_gpu)
    bundle_saved(forward, backward, first_saved)


def trace(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Traced:
    declined = options.declined(graph)
    _rewrite_before_autograd(graph, declined, options.freeze)
    table = (
        restoring_eager_strides(decompositions()) | collective_decompositions() | optimizer_decompositions()
    )
    table |= loss_decompositions() | histogram_decompositions()
    split = partial(partition, kept_whole(declined))
    with seen_as_compiling(), keeping_resamplings_whole():
        traced = trace_to_aten(
            graph, example_inputs, overridden(table, declined), split, partial(_resave, options)
        )
    for node in traced.misplaced:
        raise StepwellError(
            f"{source_of(node)} takes a view of an updated input that is only part of its storage, "
            "and torch would misplace it. Pass the whole tensor, and slice it in the compiled function"
        )
    for aten in traced.graphs.values():
        decline(aten, declined)
        prepare_for_declining(aten, table, declined)
        if not declines_attention(declined):
            expand_flex_attention(aten, overridden(table, declined))
    if inference := traced.graphs.get("inference"):
        seed_dropouts(inference.graph)
    return traced


def importer_of(graph: fx.GraphModule, kind: str) -> Callable[[], Portable]:
    """A backward graph may be imported much later, so the forward pass's determinism flag is read now."""
    deterministic = torch.are_deterministic_algorithms_enabled()

    @cache
    def imported() -> Portable:
        with outside_tracing(), leaving_script_on_crash(graph):
            return Portable(import_graph(graph, kind, deterministic))

    return imported


def when_needed(kind: str, build: Callable[[], BoxedCall]) -> BoxedCall:
    """A model that is only evaluated, with gradients left on, never needs its backward graph."""

    @cache
    def built() -> BoxedCall:
        with outside_tracing(), warming_up(0, False):
            return build()

    return (lambda arguments: built()(arguments)) if kind == "backward" else built()


def _without_autocast(call: BoxedCall) -> BoxedCall:
    def run(arguments: list[Any]) -> Sequence[Any]:
        with without_autocast():
            return call(arguments)

    return run


def _joined(traced: Traced, calls: Mapping[str, BoxedCall], examples: Sequence[Any]) -> Callable[..., Any]:
    for kind, call in calls.items():
        traced.calls[kind] = refusing_double_backward(call) if kind == "backward" else call
    if traced.inner_boundary:
        unwrap, inner = Unwrapper(examples), callable_of(traced.inner_boundary, calls)
        return lambda *inputs: inner(*unwrap(inputs))
    return traced.wrapped if traced.boundary is None else callable_of(traced.boundary, calls)


def _after_fake_call(traced: Traced, call: Callable[..., Any]) -> Callable[..., Any]:
    """Only torch's wrappers can answer the call on fake tensors with which DDP begins."""
    first = [traced.wrapped]
    return (lambda *inputs: (first.pop() if first else call)(*inputs)) if first_call_is_fake() else call


def aten_backend(options: Options, compile_aten: Callable[[fx.GraphModule, str], BoxedCall]) -> Backend:
    """A backend that stops at graphs of ATen ops, and gives each to `compile_aten` with its kind."""

    def stepwell(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        traced = trace(graph, example_inputs, options)
        if traced.boundary and (saving := traced.boundary.saving):
            traced.boundary = replace(traced.boundary, saving=replace(saving, takes_missing_tangents=False))
        graphs = traced.graphs.items()
        calls = {kind: when_needed(kind, partial(compile_aten, aten, kind)) for kind, aten in graphs}
        calls = {kind: _without_autocast(call) for kind, call in calls.items()}
        return _after_fake_call(traced, _joined(traced, calls, example_inputs))

    return stepwell


def _unwrapped(module: Module, run: Executable) -> Executable:
    return run


@dataclass(frozen=True)
class Compiler:
    options: Options
    compile_graph: CompileGraph = compile_imported
    wrap: Wrap = _unwrapped

    def stepwell(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Dynamo's messages call a backend by its function's name."""
        entry = TracingEntry(graph, inputs, self.options) if self._caches() else None
        again = partial(self._traced_again, graph)
        if entry and (found := entry.read()):
            graphs = found.graphs.items()
            calls = {kind: when_needed(kind, partial(self.compiled, each)) for kind, each in graphs}
            return admitting(callable_of(found.boundary, calls), inputs, found.assumptions, again)
        traced, call = self._traced(graph, inputs, entry)
        return _after_fake_call(traced, admitting(call, inputs, traced.assumptions, again))

    def _traced_again(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return self._traced(graph, inputs, None)[1]

    def _traced(
        self, graph: fx.GraphModule, inputs: Sequence[Any], entry: TracingEntry | None
    ) -> tuple[Traced, Callable[..., Any]]:
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        nodes = len(graph.graph.nodes) * (3 if trains else 1)
        with warming_up(nodes, any(getattr(x, "is_cuda", False) for x in inputs)):
            with entry.noting_restarts() if entry else nullcontext():
                traced = trace(graph, inputs, self.options)
            importers = {kind: importer_of(aten, kind) for kind, aten in traced.graphs.items()}
            calls = {kind: self._imported_when_needed(kind, each) for kind, each in importers.items()}
            if entry and traced.boundary:
                entry.write(traced.boundary, traced.assumptions, importers)
            if entry and "backward" in importers and len(graph.graph.nodes) <= LARGEST_COMPILED_AHEAD:
                self._compile_ahead(importers["backward"])
        return traced, _joined(traced, calls, inputs)

    def _compile_ahead(self, importer: Callable[[], Portable]) -> None:
        with suppress(Exception):  # What is wrong with a backward graph is raised if it is ever needed.
            graph = importer()
            imported = Variant(tf32_flags(graph.follows_flags), ()).applied_to(graph.take())
            compile_ahead(imported.module, self.options.settings(imported.device))

    def _caches(self) -> bool:
        return self.compile_graph is compile_imported and self.options.target not in EMULATORS and is_usable()

    def _imported_when_needed(self, kind: str, importer: Callable[[], Portable]) -> BoxedCall:
        return when_needed(kind, lambda: self.compiled(importer()))

    def compiled(self, graph: Portable) -> BoxedCall:
        options, outline = self.options, graph.outline
        build = partial(self.built, graph, options.settings(outline.device))
        (fallback.refuse if options.fallback == "error" else fallback.log_once)(outline.fallbacks)
        freeze = options.freeze and outline.kind == "inference"
        call = outline.convention.wrap(specialised(build, outline, graph.follows_flags, freeze))
        return _without_autocast(call) if outline.fallbacks else call

    def built(self, graph: Portable, settings: Settings, variant: Variant) -> Executable:
        if self._caches():
            return self.wrap(*cached_program(graph, variant, settings, self.compile_graph))
        imported = variant.applied_to(graph.take())
        return self.wrap(imported.module, self.compile_graph(imported, settings))


def make_backend(
    options: Options, compile_graph: CompileGraph = compile_imported, wrap: Wrap = _unwrapped
) -> Backend:
    """A backend for `torch.compile` that gives each graph it imports to `compile_graph`.

    Only the default `compile_graph` uses the graph cache. `wrap` sees every lowered program, cached or not.
    """
    return Compiler(options, compile_graph, wrap).stepwell
