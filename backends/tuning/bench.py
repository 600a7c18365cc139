"""Running one kernel's candidates on made-up buffers, as a model would run them."""

import math

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.cuda.runtime import CudaSegment
from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.host.ops import Launch
from stepwell.dialects.loop.ops import Kernel, Store

LAUNCHES, ROUNDS = 10, 4
BEYOND_THE_CACHE = 128 << 20
"""Enough bytes to flush the L2 cache. In a model, only activations are still there, and weights are not."""


class Bench:
    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device = kernel, device
        self.random = torch.Generator(device).manual_seed(0)
        arguments = kernel.body.arguments
        self.memory = {buffer: self._filled(buffer.tensor) for buffer in arguments}
        self.written = {store.buffer: self.memory[store.buffer].clone() for store in kernel.body.find(Store)}
        weights = [arguments[n] for n in kernel.settled]
        self.turns: list[dict[Value, Value]] = [{}]
        weight_bytes = sum(self.memory[weight].nbytes for weight in weights)
        for _ in range(min(LAUNCHES - 1, BEYOND_THE_CACHE // max(weight_bytes, 1))):
            self.turns.append({weight: Value(weight.type) for weight in weights})
            self.memory |= {copy: self.memory[weight].clone() for weight, copy in self.turns[-1].items()}
        self.flush = torch.empty(BEYOND_THE_CACHE, dtype=torch.uint8, device=device)

    def _filled(self, type: Tensor) -> torch.Tensor:
        """Small and positive, so that sums neither cancel nor overflow. Integers are all 1."""
        memory = torch.ones(max(self.kernel.hint(type.span), 1), dtype=TORCH[type.dtype], device=self.device)
        return memory.uniform_(0.01, 0.2, generator=self.random) if type.dtype.is_float else memory

    def run(self, label: str, binary: Binary) -> tuple[float, list[torch.Tensor]]:
        """The microseconds that a launch takes, and what the kernel writes."""
        sizes = tuple(map(self.kernel.hint, self.kernel.sizes))
        turns = (self.turns[n % len(self.turns)] for n in range(LAUNCHES))
        launches = [
            Launch(label, tuple(turn.get(b, b) for b in self.kernel.body.arguments), sizes) for turn in turns
        ]
        for buffer, contents in self.written.items():
            self.memory[buffer].copy_(contents)
        segment = Segment(launches)
        loaded = CudaSegment(segment, {label: binary}, self.device)
        tensors, fastest = [self.memory[buffer] for buffer in segment.buffers], math.inf
        loaded((), tensors)
        results = [self.memory[buffer].clone() for buffer in self.written]
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(1 + ROUNDS):  # the first records a CUDA graph
            self.flush.amax()
            start.record()
            loaded((), tensors)
            end.record()
            end.synchronize()
            fastest = min(fastest, start.elapsed_time(end))
        return 1000 * fastest / LAUNCHES, results
