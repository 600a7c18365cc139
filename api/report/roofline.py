"""The least time that a kernel could take, by the peaks that are measured on its device."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from stepwell.dialects.core.remarks import Estimate, Unit
from stepwell.dialects.core.types import DType
from stepwell.dialects.host.interpreter import TORCH
from stepwell.report.costs import Cost
from stepwell.report.timing import REPEATS, Stopwatch, fastest

LARGE_COPY = 1 << 27
"""In bytes. It fits no cache."""
LAUNCH_SECONDS = 1e-6
"""About what an empty kernel takes, in a CUDA graph or as a call on the CPU."""


class Roofline(NamedTuple):
    seconds: float
    bound: str


@cache
def _bytes_per_second(device: torch.device, size: int) -> float:
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    copies = [partial(target.copy_, source)] * (2 if size == LARGE_COPY else REPEATS)
    return 2 * size / fastest(copies, device, lambda: None)


@cache
def _flops_per_second(device: torch.device, dtype: DType, tf32: bool) -> float:
    if tf32:  # Tensor cores take TF32 at half their rate for 16 bits.
        return _flops_per_second(device, DType.F16, False) / 2
    if dtype.bytes == 1 and device.type == "cuda":  # And 8 bits at twice that rate.
        return _flops_per_second(device, DType.F16, False) * 2
    n, dtype = (4096, dtype) if device.type == "cuda" else (512, dtype.widened)
    a, b, out = torch.ones(3, n, n, dtype=TORCH[dtype], device=device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return 2 * n * n * n / fastest([partial(torch.mm, a, b, out=out)] * 2, device, lambda: None)


class Rooflines:
    def __init__(self, stopwatch: Stopwatch, costs: Mapping[str, Cost]) -> None:
        self._costs, self._devices = costs, stopwatch.devices
        self._reached = defaultdict[tuple[torch.device, DType, bool], float](float)
        for kernel, seconds in stopwatch.seconds.items():
            if kernel in costs and not costs[kernel].is_masked:
                kind = self._arithmetic(kernel)
                self._reached[kind] = max(self._reached[kind], costs[kernel].flops / seconds)

    def _arithmetic(self, kernel: str) -> tuple[torch.device, DType, bool]:
        return self._devices[kernel], self._costs[kernel].dtype, self._costs[kernel].tf32

    def _peak_flops(self, kernel: str) -> float:
        """torch's matmul is far from the peak of some CPUs, so a kernel that beats it raises the roof."""
        kind = self._arithmetic(kernel)
        return max(_flops_per_second(*kind), self._reached[kind])

    def _peak_bytes(self, kernel: str) -> float:
        """Kernels are timed with warm caches, which speed up a copy of their own size as well."""
        own = min(1 << max(self._costs[kernel].bytes.bit_length() - 2, 0), LARGE_COPY)
        return max(_bytes_per_second(self._devices[kernel], size) for size in (own, LARGE_COPY))

    def of(self, kernel: str) -> Roofline:
        cost = self._costs[kernel]
        moving, computing = cost.bytes / self._peak_bytes(kernel), cost.flops / self._peak_flops(kernel)
        seconds, bound = max((moving, "memory"), (computing, "compute"))
        return Roofline(seconds, bound if seconds >= LAUNCH_SECONDS else "launch")

    def in_seconds(self, kernel: str, estimate: Estimate) -> float:
        if estimate.unit is Unit.FLOPS:
            return estimate.amount / self._peak_flops(kernel)
        kilohertz = torch.cuda.get_device_properties(self._devices[kernel]).clock_rate
        return estimate.amount / (1e3 * float(kilohertz))
