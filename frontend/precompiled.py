"""What `torch.compile(...).aot_compile(...)` gives, saves and loads: the traced graphs, with their code."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from torch import fx

from stepwell.backends.cache import compiler_version
from stepwell.backends.compile.driver import Executable
from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.autograd.wrapper import callable_of
from stepwell.frontend.backend import Compiler, importer_of, trace, when_needed
from stepwell.frontend.cache.carriers import Luggage
from stepwell.frontend.cache.graphs import Portable
from stepwell.frontend.cache.variants import Variant, tf32_flags
from stepwell.frontend.calls.admission import Admission
from stepwell.frontend.options import Options
from stepwell.internals.artifacts import SerializableCallable, without_torchs_cache
from stepwell.internals.modes import outside_tracing
from stepwell.lowering.settings import Settings


@dataclass(frozen=True)
class _Packing(Compiler):
    luggage: Luggage = field(kw_only=True)

    def built(self, graph: Portable, settings: Settings, variant: Variant) -> Executable:
        with self.luggage.packing():
            return super().built(graph, settings, variant)


def _refuse(inputs: Sequence[Any]) -> NoReturn:
    raise StepwellError(
        "these inputs overlap, or lie in their storage, otherwise than those that aot_compile was given; "
        "pass clones of them"
    )


class Precompiled(SerializableCallable):
    def __init__(self, traced: bytes, entries: dict[str, bytes]) -> None:
        self._traced, self._luggage = traced, Luggage(entries)
        options, boundary, admission, self._graphs = pickle.loads(traced)
        self._compiler = _Packing(options, luggage=self._luggage)
        with outside_tracing():
            calls = {
                kind: when_needed(kind, partial(self._compiler.compiled, g))
                for kind, g in self._graphs.items()
            }
        self._call = admission.ahead_of(callable_of(boundary, calls), _refuse)

    def __call__(self, *inputs: Any) -> Any:
        return self._call(*inputs)

    def compile_backward(self) -> None:
        """For the usual case, in which no gradient is missing."""
        if graph := self._graphs.get("backward"):
            settings = self._compiler.options.settings(graph.outline.device)
            with outside_tracing():
                self._compiler.built(graph, settings, Variant(tf32_flags(graph.follows_flags), ()))

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        return pickle.dumps((compiler_version(), fn._traced, fn._luggage.entries))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Any:
        version, traced, entries = pickle.loads(data)
        if version != compiler_version():
            raise StepwellError(
                "this function was saved by another version of Stepwell; run aot_compile again, "
                "or use stepwell.export, whose files later versions can load"
            )
        return cls(traced, entries)


def precompile(graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Precompiled:
    with without_torchs_cache():
        traced = trace(graph, inputs, options)
    if traced.boundary is None or not all(view.can_be_pickled for view in traced.boundary.views):
        raise StepwellError(
            "aot_compile cannot save this function, as it takes a tensor subclass or returns a view that "
            "torch cannot store; use torch.compile itself"
        )
    graphs = {kind: importer_of(aten, kind)() for kind, aten in traced.graphs.items()}
    with outside_tracing():
        stored = pickle.dumps((options, traced.boundary, Admission(inputs, traced.assumptions), graphs))
        precompiled = Precompiled(stored, {})
    precompiled.compile_backward()
    return precompiled
