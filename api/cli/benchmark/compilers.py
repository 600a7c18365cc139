"""`torch.compile` in each of the modes that the benchmark names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stepwell.backends.compile.driver import Executable
from stepwell.cli.counting import CountingCompiler
from stepwell.dialects.core.module import Module
from stepwell.dialects.host.ops import Call

WORKER_VARIABLES = ("TORCHINDUCTOR_COMPILE_THREADS", "LOKY_MAX_CPU_COUNT")
"""They limit the processes that each compiler starts."""

_INDUCTOR_OPTIONS: dict[str, dict[str, Any]] = {
    "coordinate-descent": {"triton.cudagraphs": True, "coordinate_descent_tuning": True},
    "early-launch": {"triton.cudagraphs": True, "triton.enable_pdl": True},
}
"""Beside its own modes."""
_OUR_OPTIONS: dict[str, dict[str, Any]] = {"max-autotune": {"autotune": True}, "sm_80": {"target": "sm_80"}}


def inductor(mode: str) -> Callable[..., Any]:
    if mode in _INDUCTOR_OPTIONS:
        return partial(torch.compile, options=_INDUCTOR_OPTIONS[mode])
    return partial(torch.compile, mode=mode)


class OurCompiler(CountingCompiler):
    """It also notes the ops that ATen computes."""

    def __init__(self, fallback: str, mode: str) -> None:
        super().__init__(fallback, **_OUR_OPTIONS.get(mode, {}))
        self._fallbacks: set[str] = set()

    @property
    def fallbacks(self) -> str | None:
        return ", ".join(sorted(self._fallbacks)) or None

    def _counted(self, module: Module, executable: Executable) -> Executable:
        self._fallbacks.update(call.target for call in module.find(Call) if call.computes)
        return super()._counted(module, executable)
