"""Tracing a call, and lowering its graphs for a target that need not be here."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import config
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.exc import BackendCompilerFailed

from stepwell.backends.compiler import Executable, compile_module, interpret_module
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.text import Module
from stepwell.dialects.host.ops import Entry, Launch
from stepwell.frontend import fallback
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.frontend.program import Imported
from stepwell.listing import Listing
from stepwell.lowering.settings import TARGETS, Settings
from stepwell.report import Kernel, Report


@contextmanager
def _leaving_no_entries() -> Iterator[None]:
    """Dynamo keeps a few entries for each function and then stops compiling it, so an inspection must neither
    meet that limit nor use it up. Entries can only be dropped a function at a time."""
    traced: list[CodeType] = []
    with (
        register_bytecode_hook(lambda code, rewritten: traced.append(code)),
        config.patch(recompile_limit=sys.maxsize),
    ):
        try:
            yield
        finally:
            for code in traced:
                reset_code(code)


class _Inspection:
    def __init__(self, settings: Settings) -> None:
        self.listing = Listing(settings)
        self.graphs = 0
        self.launches = Counter[str]()
        self.fallbacks: list[fallback.Fallback] = []

    def compile_graph(self, imported: Imported, settings: Settings) -> Executable:
        lowered = Module(*(op.clone({}) for op in imported.module))
        for entry in lowered.find(Entry):
            entry.label += f"_{self.graphs}" if self.graphs else ""
        self.listing.add(lowered)
        self.graphs += 1
        self.launches.update(launch.kernel for launch in lowered.find(Launch))
        self.fallbacks += imported.fallbacks
        # The code after a graph break may depend on this graph's results.
        if imported.device.type == "cpu":
            return interpret_module(imported.module)
        return compile_module(imported.module, settings)

    def report(self) -> Report:
        kernels = tuple(Kernel(name, launches) for name, launches in self.launches.items())
        return Report(kernels, tuple(self.fallbacks), self.graphs, self.listing)


def inspect_call(
    fn: Callable[..., Any],
    args: object,
    kwargs: Mapping[str, Any],
    target: str,
    options: Mapping[str, Any] | None,
) -> Report:
    if not callable(fn):
        raise StepwellError(f"fn must be a function or a module, not a {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise StepwellError(f"args must be a tuple of arguments, such as (x,), not a {type(args).__name__}")
    if target not in TARGETS:
        raise StepwellError(f"{target!r} is not a target; choose from {', '.join(map(repr, TARGETS))}")
    parsed = Options.parse(None, options)
    if parsed.target not in ("auto", target):
        raise StepwellError(
            f"the options ask for the target {parsed.target!r}, so pass target={parsed.target!r} too"
        )
    inspection = _Inspection(Settings(target, skip_passes=parsed.skip_passes))
    backend = make_backend(replace(parsed, target="auto"), inspection.compile_graph)
    try:
        with _leaving_no_entries():
            torch.compile(fn, backend=backend, dynamic=False)(*args, **kwargs)
    except BackendCompilerFailed as error:
        if isinstance(error.inner_exception, StepwellError):
            raise error.inner_exception from None
        raise
    return inspection.report()
