"""An optimizer's step over the parameters of a GPT-2 of any size. Eager runs torch's fused kernel."""

from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from stepwell.cli.benchmark.blocks.block import Block, Factory
from stepwell.cli.benchmark.blocks.kind import VOCABULARY, Limit, Size, kind

POSITIONS = 1024


def _shapes(layers: int, width: int, vocabulary: int) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    linears = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    layer = [*norm, *norm, *(shape for weight in linears for shape in (weight, weight[1:]))]
    return [(vocabulary, width), (POSITIONS, width), *layer * layers, *norm]


def _adamw(
    weights: list[Tensor],
    means: list[Tensor],
    variances: list[Tensor],
    gradients: list[Tensor],
    steps: list[Tensor],
    fused: bool = False,
) -> None:
    """Dynamo gives a compiled `AdamW.step` these flags. The fused kernel takes only float32 steps."""
    adamw(
        weights,
        gradients,
        means,
        variances,
        [],
        [step.float() for step in steps] if fused else steps,
        foreach=not fused,
        capturable=not fused,
        fused=fused,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=1e-3,
        weight_decay=0.01,
        eps=1e-8,
        maximize=False,
    )


def _sgd(weights: list[Tensor], momenta: list[Tensor], gradients: list[Tensor], fused: bool = False) -> None:
    sgd(
        weights,
        gradients,
        list(momenta),
        foreach=not fused,
        fused=fused,
        weight_decay=1e-4,
        momentum=0.9,
        lr=1e-3,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )


@kind(
    Limit(1 << 37, 1 << 27),
    dtypes=("f32",),
    trains=False,
    dynamic=False,
    layers=Size((1, 2), ragged=False),
    width=Size((768, 256, 512, 1024), power=2, ragged=False),
    vocabulary=VOCABULARY,
    rule=("adamw", "adamw", "sgd"),
)
def optimizer(make: Factory, layers: int, width: int, vocabulary: int, rule: str) -> Block:
    def tensors() -> list[Tensor]:
        return [make.noise(*shape) for shape in _shapes(layers, width, vocabulary)]

    if rule == "sgd":
        return Block(_sgd, (tensors(), tensors(), tensors()), updated=2, eager=partial(_sgd, fused=True))
    variances = [x.square_().add_(0.1) for x in tensors()]
    steps = [torch.full((), 100.0, device=make.device) for _ in variances]
    operands = tensors(), tensors(), variances, tensors(), steps
    return Block(_adamw, operands, updated=3, eager=partial(_adamw, fused=True))
