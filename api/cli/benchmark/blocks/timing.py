"""The time that the device spends on a step, and the least that it could."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from stepwell.internals.spin import spin

STEPS = 10
"""In a round, unless that would take longer than `ROUND_SECONDS`."""
ROUND_SECONDS = 0.02
HEAD_START_CYCLES = 12_000_000
"""The GPU spins for about 7 ms while the host queues a round, so that the host's time does not count."""
LONGEST_HEAD_START = 8 * HEAD_START_CYCLES
"""A step that waits for the GPU uses up any head start."""


def _cpu_round(step: Callable[[], object], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


class _GpuRounds:
    def __init__(self) -> None:
        self.cycles = HEAD_START_CYCLES

    def __call__(self, step: Callable[[], object], steps: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        spin(self.cycles)
        start.record()
        for _ in range(steps):
            step()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        if host_was_late and self.cycles < LONGEST_HEAD_START:
            self.cycles *= 2
            return self(step, steps)
        return float(start.elapsed_time(end)) / 1000 / steps


def seconds_per_step(step: Callable[[], object], device: str, rounds: int) -> float:
    """The median round."""
    time_round = _GpuRounds() if device == "cuda" else _cpu_round
    for _ in range(2):  # The allocator settles, and CUDA graphs are recorded.
        step()
    steps = min(max(int(ROUND_SECONDS / max(time_round(step, 1), 1e-9)), 1), STEPS)
    return statistics.median(time_round(step, steps) for _ in range(rounds))


@cache
def _bytes_per_second(device: str) -> float:
    source = torch.rand(1 << 27 if device == "cuda" else 1 << 25, device=device)
    return 2 * source.nbytes / seconds_per_step(partial(torch.empty_like(source).copy_, source), device, 3)


@cache
def _flops_per_second(device: str) -> float:
    side, dtype = (4096, torch.float16) if device == "cuda" else (768, torch.float32)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / seconds_per_step(partial(torch.mm, a, b.T), device, 3)


def floor_seconds(moved_bytes: int, flops: float, factor_bytes: int, device: str) -> float:
    """The peaks are those of torch's copy and matmul. Tensor cores double theirs with half the bits."""
    moving = moved_bytes / _bytes_per_second(device)
    if not flops:
        return moving
    speed_up = 2 / factor_bytes if device == "cuda" else 1
    return max(moving, flops / (_flops_per_second(device) * speed_up))
