"""Compiling with no help from ATen, and counting the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepwell.backends.compile.driver import Executable
from stepwell.dialects.core.module import Module
from stepwell.dialects.host.ops import Launch
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options


class CountingCompiler:
    """Stands in for `torch.compile` with `fallback="error"`, unless told otherwise."""

    def __init__(self, fallback: str = "error", **options: Any) -> None:
        self.launches = 0
        """How many kernels the compiled code has launched so far."""
        self._backend = make_backend(Options(fallback=fallback, **options), wrap=self._counted)

    def __call__(self, function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
        return torch.compile(function, backend=self._backend, dynamic=dynamic)

    def launches_of(self, call: Callable[[], object]) -> int:
        before = self.launches
        call()
        return self.launches - before

    def _counted(self, module: Module, executable: Executable) -> Executable:
        launches = len(module.find(Launch))

        def run(sizes: Sequence[int], inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
            self.launches += launches
            return executable(sizes, inputs)

        return run
