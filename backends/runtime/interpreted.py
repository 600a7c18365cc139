"""Running a segment's kernels through the interpreter of whatever level they have reached."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepwell.backends.emulator.block import Emulator
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.dialects.core.arrays import NUMPY, Array, from_torch, span_of
from stepwell.dialects.core.function import Function
from stepwell.dialects.core.index import Symbol, evaluate
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.loop import interpreter as loop
from stepwell.dialects.tile import interpreter as tile
from stepwell.dialects.tile.ops import Kernel as TileKernel

POISON = 0xFF
"""Unwritten scratch reads as NaN or -1."""


def _span(type: Tensor, sizes: Mapping[Symbol, int]) -> int:
    return int(evaluate(type.span, sizes)) if evaluate(type.numel, sizes) else 0


def flat_memory(tensor: Any) -> Array:
    return from_torch(tensor.detach().as_strided([span_of(tensor)], [1]))


def run_kernel(kernel: Function, sizes: Sequence[int], memory: Sequence[Array]) -> None:
    arguments = (
        dict(zip(kernel.sizes, sizes, strict=True)),
        dict(zip(kernel.body.arguments, memory, strict=True)),
    )
    if isinstance(kernel, TileKernel):
        (tile.Interpreter if kernel.schedule.target == "cpu" else Emulator)(kernel, *arguments).run()
    else:
        loop.interpret(kernel.body, *arguments)


def load_segment(segment: Segment, kernels: Mapping[str, Function]) -> Run:
    def run(size_values: tuple[int, ...], tensors: Sequence[Any]) -> None:
        sizes = dict(zip(segment.sizes, size_values, strict=True))
        memory = dict(zip(segment.buffers, map(flat_memory, tensors), strict=True))
        arena = np.full(evaluate(segment.arena_bytes, sizes), POISON, np.uint8)
        for buffer, alloc in segment.parts.items():
            start, length = evaluate(alloc.offset, sizes), _span(alloc.type, sizes) * buffer.dtype.bytes
            memory[buffer] = memory.get(segment.whole_of(buffer), arena)[start : start + length].view(
                NUMPY[buffer.dtype]
            )
        for launch in segment.launches:
            own_sizes = [evaluate(size, sizes) for size in launch.sizes]
            run_kernel(kernels[launch.kernel], own_sizes, [memory[buffer] for buffer in launch.buffers])

    return run
