"""Matrix products, and the layers that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import Block, Factory, upcast
from stepwell.cli.benchmark.blocks.kind import MULTIPLICATIONS, VOCABULARY, WIDTH, Limit, Size, kind

ROWS = Size((4096, 1, 8, 32, 128, 512, 1024, 2048, 8192, 16384))
HIDDEN = Size((3072, 512, 1024, 2048, 4096, 8192, 11008, 14336))
MODEL_WIDTH = Size((768, 256, 512, 1024, 2048, 4096), ragged=False)
EXPERTS = Size((128, 8, 32, 64), ragged=False)


def stacked(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Several layers in a row, so that no weight stays in the L2 cache."""

    def run(x: Tensor, layers: Sequence[Sequence[Tensor]]) -> Tensor:
        for weights in layers:
            x = layer(x, *weights)
        return x

    return run


@kind(MULTIPLICATIONS, memory_bound=False, m=ROWS, n=WIDTH, k=WIDTH, layout=("nt", "nt", "nn", "tn"))
def product(make: Factory, m: int, n: int, k: int, layout: str) -> Block:
    """ "t" marks a transposed operand: a linear layer is "nt", and its weight's gradient is "tn"."""
    a = make.noise(k, m) if layout == "tn" else make.noise(m, k)
    b = make.weight(n, k) if layout == "nt" else make.noise(k, n, scale=k**-0.5)
    functions: dict[str, Callable[..., Tensor]] = {"nt": F.linear, "nn": torch.mm, "tn": lambda a, b: a.T @ b}
    return Block(functions[layout], (a, b), flops=2 * m * n * k)


_SMALL = Size((128, 16, 32, 64, 256, 512, 1024))


@kind(Limit(1 << 33, 1 << 27), memory_bound=False, batch=Size((96, 8, 32, 512)), m=_SMALL, n=_SMALL, k=_SMALL)
def batched_product(make: Factory, batch: int, m: int, n: int, k: int) -> Block:
    operands = make.noise(batch, m, k), make.noise(batch, k, n, scale=k**-0.5)
    return Block(torch.bmm, operands, flops=2 * batch * m * n * k)


@kind(
    Limit(1 << 33, 1 << 26),
    memory_bound=False,
    trains=False,
    rows=Size((32, 1, 4, 16, 64), least=32),
    width=Size((8192, 1024, 2048, 4096), power=2),
    layers=(4,),
)
def linear_layers(make: Factory, rows: int, width: int, layers: int) -> Block:
    operands = make.noise(rows, width), [(make.weight(width, width),) for _ in range(layers)]
    return Block(stacked(F.linear), operands, flops=2 * layers * rows * width**2)


@kind(MULTIPLICATIONS, memory_bound=False, rows=ROWS, width=MODEL_WIDTH, hidden=HIDDEN)
def mlp(make: Factory, rows: int, width: int, hidden: int) -> Block:
    def run(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        return x + F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down, down_bias)

    weights = make.weight(hidden, width), make.noise(hidden), make.weight(width, hidden), make.noise(width)
    return Block(run, (make.noise(rows, width), *weights), flops=4 * rows * width * hidden)


@kind(MULTIPLICATIONS, memory_bound=False, rows=ROWS, width=MODEL_WIDTH, hidden=HIDDEN)
def swiglu(make: Factory, rows: int, width: int, hidden: int) -> Block:
    def run(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    weights = make.weight(hidden, width), make.weight(hidden, width), make.weight(width, hidden)
    return Block(run, (make.noise(rows, width), *weights), flops=6 * rows * width * hidden)


@kind(
    MULTIPLICATIONS,
    memory_bound=False,
    rows=Size((8192, 512, 1024, 2048, 4096)),
    width=replace(MODEL_WIDTH, choices=(768, 512, 1024, 2048)),
    vocabulary=VOCABULARY,
)
def linear_cross_entropy(make: Factory, rows: int, width: int, vocabulary: int) -> Block:
    operands = make.noise(rows, width), make.weight(vocabulary, width), make.integers(0, vocabulary, rows)
    return Block(
        lambda x, weight, labels: F.cross_entropy(upcast(F.linear(x, weight)), labels),
        operands,
        flops=2 * rows * width * vocabulary,
    )


@kind(
    Limit(1 << 43, 1 << 32),
    dtypes=("bf16",),
    memory_bound=False,
    trains=False,
    rows=Size((16384, 2048, 4096)),
    experts=EXPERTS,
    n=Size((1536, 768), ragged=False, least=96),
    k=Size((2048, 1024), ragged=False, least=64),
)
def grouped_experts(make: Factory, rows: int, experts: int, n: int, k: int) -> Block:
    def one_by_one(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        groups = x.tensor_split(ends[:-1].tolist())
        return torch.cat([F.linear(group, weight) for group, weight in zip(groups, weights, strict=True)])

    ends = make.integers(0, experts, rows).bincount(minlength=experts).cumsum(0).int()
    return Block(
        lambda x, weights, ends: torch.ops.aten._grouped_mm.default(x, weights.mT, ends),
        (make.noise(rows, k), make.weight(experts, n, k), ends),
        flops=2 * rows * n * k,
        reference=one_by_one,
    )


@kind(
    Limit(1 << 32, 1 << 26),
    memory_bound=False,
    trains=False,
    rows=Size((32, 2, 8)),
    experts=EXPERTS,
    n=Size((1536, 512, 768)),
    k=Size((2048, 1024)),
)
def gathered_experts(make: Factory, rows: int, experts: int, n: int, k: int) -> Block:
    chosen = torch.randperm(max(rows, experts), device=make.device)[:rows] % experts
    return Block(
        lambda x, weights, chosen: torch.bmm(weights[chosen], x),
        (make.noise(rows, k, 1), make.weight(experts, n, k), chosen),
        flops=2 * rows * n * k,
        unread_bytes=max(experts - rows, 0) * n * k * make.dtype.itemsize,
    )
