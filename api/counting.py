"""Compiling with no help from ATen, and counting the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepwell.backends.compiler import Executable, compile_module
from stepwell.dialects.host.ops import Launch
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.frontend.program import Imported
from stepwell.lowering.settings import Settings


class CountingCompiler:
    """Stands in for `torch.compile` with `fallback="error"`."""

    def __init__(self) -> None:
        self.launches = 0
        """How many kernels the compiled code has launched so far."""
        self._backend = make_backend(Options(fallback="error"), self._compile_graph)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, backend=self._backend)

    def launches_of(self, call: Callable[[], object]) -> int:
        before = self.launches
        call()
        return self.launches - before

    def _compile_graph(self, imported: Imported, settings: Settings) -> Executable:
        executable = compile_module(imported.module, settings)
        launches = len(imported.module.find(Launch))

        def run(sizes: Sequence[int], inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
            self.launches += launches
            return executable(sizes, inputs)

        return run
