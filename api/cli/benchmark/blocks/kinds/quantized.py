"""Products of 8-bit and 4-bit operands."""

from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import Block, Factory
from stepwell.cli.benchmark.blocks.kind import MULTIPLICATIONS, Limit, Size, kind
from stepwell.cli.benchmark.blocks.kinds.products import stacked

INT4_GROUP = 128
"""How many weights share a scale."""
FP8_MAX = 448

_quantized = partial(kind, dtypes=("bf16",), memory_bound=False, trains=False)
_WEIGHTS = Limit(1 << 32, 1 << 23)
_FEW_ROWS = Size((1, 4, 16, 32), least=32)
_SIDE = Size((8192, 1024, 2048, 4096), ragged=False, least=32)


@_quantized(_WEIGHTS, rows=_FEW_ROWS, width=Size((8192, 2048, 4096), power=2), layers=(6,))
def int8_layers(make: Factory, rows: int, width: int, layers: int) -> Block:
    def layer(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, weight.to(x.dtype) * scale[:, None])

    weights = [
        (make.integers(-127, 128, width, width, dtype=torch.int8), make.noise(width).abs() / 73 / width**0.5)
        for _ in range(layers)
    ]
    return Block(stacked(layer), (make.noise(rows, width), weights), flops=2 * layers * rows * width**2)


@_quantized(Limit(1 << 18, 1 << 8), rows=_FEW_ROWS, groups=Size((64, 16, 32), power=2), layers=(8,))
def int4_layers(make: Factory, rows: int, groups: int, layers: int) -> Block:
    def layer(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        weight = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, INT4_GROUP).to(x.dtype)
        return F.linear(x, ((weight - 8) * scale).flatten(1))

    width = groups * INT4_GROUP
    weights = [
        (
            make.integers(0, 256, width, width // 2, dtype=torch.uint8),
            make.noise(width, groups, 1).abs() / 4.64 / width**0.5,
        )
        for _ in range(layers)
    ]
    return Block(stacked(layer), (make.noise(rows, width), weights), flops=2 * layers * rows * width**2)


@_quantized(MULTIPLICATIONS, m=_SIDE, n=_SIDE, k=_SIDE)
def int8_matmul(make: Factory, m: int, n: int, k: int) -> Block:
    """The operands have seven bits, as with all eight, eager's own result is wrong on some CPUs."""
    dtype = make.dtype
    return Block(
        lambda a, b: torch.ops.aten._int_mm.default(a, b.T).to(dtype) / 1000,
        tuple(make.integers(-63, 64, rows, k, dtype=torch.int8) for rows in (m, n)),
        flops=2 * m * n * k,
        factor_bytes=1,
        reference=lambda a, b: F.linear(a.double(), b.double()) / 1000,
    )


@_quantized(MULTIPLICATIONS, m=_SIDE, n=_SIDE, k=_SIDE)
def fp8_matmul(make: Factory, m: int, n: int, k: int) -> Block:
    def run(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
        scale = x.abs().amax(1, keepdim=True).float() / FP8_MAX
        product = partial(torch.ops.aten._scaled_mm.default, (x / scale).to(weight.dtype), weight.T)
        if x.is_cpu:  # There, torch 2.11 takes one scale for a whole tensor.
            result = (
                product(scale.new_ones(()), scale.new_ones(()), out_dtype=scale.dtype) * scale * weight_scale
            )
        else:
            result = product(scale, weight_scale, out_dtype=x.dtype)
        return cast(Tensor, result).to(x.dtype)

    weight, scale = make.noise(n, k, dtype=torch.float8_e4m3fn), make.noise(1, n, dtype=torch.float32).abs()
    return Block(
        run,
        (make.noise(m, k), weight, scale),
        flops=2 * m * n * k,
        factor_bytes=1,
        reference=lambda x, weight, weight_scale: F.linear(x, weight) * weight_scale,
    )
