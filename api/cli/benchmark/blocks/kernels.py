"""A block's kernels, each timed alone, as early launch makes their times in a profile overlap."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stepwell.backends.compile.driver import Executable, lower_module
from stepwell.cli.benchmark.results import KernelFigures
from stepwell.dialects.core.module import Module
from stepwell.frontend.backend import make_backend
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.options import Options
from stepwell.lowering.settings import Settings
from stepwell.report import Report
from stepwell.report.recording import Recording
from stepwell.report.timing import Stopwatch


def _briefly(schedule: Mapping[str, object]) -> str:
    settings = (f"{name}={value}" for name, value in schedule.items() if value and name != "target")
    return " ".join(re.sub(r"[' ]|,(?=\))", "", setting) for setting in settings)


class KernelTimer:
    """Unlike `stepwell.inspect`, it sees a backward pass, and times again when the device is quiet."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._recording = Recording()
        self._recording.stopwatch = self._stopwatch = Stopwatch()
        self.function = torch.compile(function, backend=make_backend(Options(), self._compile), dynamic=False)

    def _compile(self, imported: Imported, settings: Settings) -> Executable:
        lowered = Module(*(op.clone({}) for op in imported.module))
        with self._recording.recorder(lowered, settings) as recorder:
            lower_module(lowered, settings, recorder)
        return self._stopwatch.compile(imported.module, settings)

    def prepare(self, step: Callable[[], object]) -> None:
        """Does all the compiling, also that for counting registers. `step` calls `function`."""
        step()
        self._stopwatch.seconds.clear()  # Others are using the device, so no peak may be measured yet.
        self._figures()

    def measure(self, step: Callable[[], object]) -> list[KernelFigures]:
        step()
        return self._figures()

    def _figures(self) -> list[KernelFigures]:
        return [
            KernelFigures(
                kernel.name,
                kernel.launches,
                kernel.seconds and 1000 * kernel.seconds,
                kernel.roofline_seconds and 1000 * kernel.roofline_seconds,
                kernel.bytes,
                kernel.flops,
                kernel.registers,
                kernel.spills,
                ", ".join(kernel.operators),
                _briefly(kernel.schedule),
            )
            for kernel in Report(self._recording).kernels
        ]
