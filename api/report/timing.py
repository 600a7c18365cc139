"""Timing each kernel alone, on the data of a real call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stepwell.backends.compile.driver import Executable, LoadSegment, compile_module
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.dialects.core.arrays import span_of
from stepwell.dialects.core.module import Module
from stepwell.dialects.host.ops import Launch
from stepwell.dialects.loop.ops import Kernel, Load, Store
from stepwell.lowering.settings import Observer, Settings

REPEATS = 8
ROUNDS = 3


def fastest(
    calls: Sequence[Callable[[], object]], device: torch.device, prepare: Callable[[], object]
) -> float:
    """The seconds that one of the calls takes, in the best of a few rounds.

    On a GPU they are replayed as a CUDA graph, which keeps Python's time out of the figure.
    """

    def run_all() -> None:
        for call in calls:
            call()

    def on_cpu() -> float:
        start = time.perf_counter()
        run_all()
        return time.perf_counter() - start

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def best(measure: Callable[[], float]) -> float:
        return min((prepare(), measure())[1] for _ in range(ROUNDS)) / len(calls)

    prepare()
    calls[0]()
    if device.type != "cuda":
        return best(on_cpu)
    with torch.cuda.device(device):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            run_all()
        return best(on_gpu)


def _copy(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], object]]:
    """A tensor with the same strides, and what makes its values those of `tensor`."""
    source = tensor.detach().as_strided([span_of(tensor)], [1])
    memory = torch.empty_like(source)
    return memory.as_strided(tensor.shape, tensor.stride()), partial(memory.copy_, source)


class _Updates(Observer):
    """Finds the buffers that each kernel would change again if it ran twice."""

    reads_code = False

    def __init__(self) -> None:
        self.positions: dict[str, list[int]] = {}

    def changed(self, level: str, step: str, module: Module) -> None:
        for kernel in module:
            if isinstance(kernel, Kernel):
                loaded = {load.buffer for load in kernel.body.find(Load)}
                updated = {s.buffer for s in kernel.body.find(Store) if s.combiner or s.buffer in loaded}
                self.positions[kernel.label] = [
                    n for n, b in enumerate(kernel.body.arguments) if b in updated
                ]


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.devices: dict[str, torch.device] = {}
        self._updates = _Updates()

    def compile(self, module: Module, settings: Settings) -> Executable:
        """An executable that gives the usual results, and times each kernel when it first comes to it."""
        # Without arenas, a launch can be a segment by itself.
        settings = replace(settings, skip_passes=settings.skip_passes | {"plan-memory"})
        return compile_module(module, settings, self._updates, self._load)

    def _load(self, load: LoadSegment, segment: Segment) -> Run:
        parts = [(part := Segment([launch]), load(part)) for launch in segment.launches]

        def run(size_values: tuple[int, ...], tensors: Sequence[Any]) -> None:
            sizes = dict(zip(segment.sizes, size_values, strict=True))
            held = dict(zip(segment.buffers, tensors, strict=True))
            for part, run_part in parts:
                launch = partial(run_part, tuple(sizes[size] for size in part.sizes))
                self._time(part, launch, held)
                launch([held[buffer] for buffer in part.buffers])

        return run

    def _time(self, part: Segment, run: Callable[[Sequence[Any]], None], held: dict[Any, Any]) -> None:
        launch: Launch = part.launches[0]
        if (
            launch.kernel in self.seconds or not launch.buffers
        ):  # A check of sizes has none, and so no device.
            return
        # A kernel that came as tiles may update any of its buffers.
        positions = self._updates.positions.get(launch.kernel, range(len(launch.buffers)))
        wholes = list(map(part.whole_of, launch.buffers))  # A saved tensor may be part of a bundle.
        copies = [{wholes[n]: _copy(held[wholes[n]]) for n in positions} for _ in range(REPEATS)]
        calls = [partial(run, [own[b][0] if b in own else held[b] for b in part.buffers]) for own in copies]
        device = self.devices[launch.kernel] = held[wholes[0]].device
        self.seconds[launch.kernel] = fastest(
            calls, device, lambda: [refill() for own in copies for _, refill in own.values()]
        )
