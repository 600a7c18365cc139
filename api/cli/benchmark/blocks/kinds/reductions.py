"""Norms, softmax, losses, plain reductions and scans."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import (
    IMAGE_LAYOUTS,
    MATRIX_LAYOUTS,
    Block,
    Factory,
    in_layout,
    upcast,
)
from stepwell.cli.benchmark.blocks.kind import BATCH, CHANNELS, SIDE, TOKENS, VOCABULARY, WIDTH, Size, kind

_AXES = {"rows": 1, "columns": 0, "all": (0, 1)}
"""What is reduced: each row, each column, or all."""
_ANY_WIDTH = Size((*WIDTH.choices, 8, 32, 32768, 131072), least=2)
_ANY_ROWS = Size((*TOKENS.choices, 8, 64, 1 << 20), least=2)


@kind(rows=TOKENS, width=WIDTH, residual=("no", "yes"))
def layer_norm(make: Factory, rows: int, width: int, residual: str) -> Block:
    def run(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor | None = None) -> Tensor:
        return F.layer_norm(x if skip is None else x + skip, (width,), weight, bias)

    skip = [make.noise(rows, width)] if residual == "yes" else []
    return Block(run, (make.noise(rows, width), make.noise(width), make.noise(width), *skip))


@kind(rows=TOKENS, width=WIDTH, form=("call", "written_out"))
def rms_norm(make: Factory, rows: int, width: int, form: str) -> Block:
    def run(x: Tensor, weight: Tensor) -> Tensor:
        if form == "call":
            return F.rms_norm(x, (width,), weight, 1e-6)
        wide = upcast(x)
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return Block(run, (make.noise(rows, width), make.noise(width)))


@kind(batch=BATCH, channels=CHANNELS, side=SIDE, layout=IMAGE_LAYOUTS)
def batch_norm(make: Factory, batch: int, channels: int, side: int, layout: str) -> Block:
    """With the batch's own statistics, and a ReLU."""

    def normalized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, True)

    x = in_layout(layout, make.noise(batch, channels, side, side))
    return Block(
        lambda *operands: normalized(*operands).relu(),
        (x, make.noise(channels), make.noise(channels)),
        ambiguous=lambda *operands: normalized(*operands).abs() < 1e-4,
    )


@kind(
    batch=BATCH,
    groups=Size((32, 32, 8), ragged=False, least=8),
    group_size=Size((10, 2, 4, 8, 16, 20, 40), ragged=False),
    side=SIDE,
    layout=IMAGE_LAYOUTS,
)
def group_norm(make: Factory, batch: int, groups: int, group_size: int, side: int, layout: str) -> Block:
    """With a SiLU."""
    channels = groups * group_size
    x = in_layout(layout, make.noise(batch, channels, side, side))
    return Block(
        lambda x, weight, bias: F.silu(F.group_norm(x, groups, weight, bias)),
        (x, make.noise(channels), make.noise(channels)),
    )


@kind(rows=_ANY_ROWS, width=_ANY_WIDTH, op=("softmax", "log_softmax"), over=("rows", "rows", "columns"))
def softmax(make: Factory, rows: int, width: int, op: str, over: str) -> Block:
    function, axis = getattr(torch, op), _AXES[over]
    return Block(lambda x: function(x, axis), (make.noise(rows, width),))


@kind(rows=Size((2048, 64, 512, 1024, 4096, 8192)), vocabulary=VOCABULARY, smoothing=("no", "no", "yes"))
def cross_entropy(make: Factory, rows: int, vocabulary: int, smoothing: str) -> Block:
    share = 0.1 if smoothing == "yes" else 0.0
    return Block(
        lambda logits, labels: F.cross_entropy(upcast(logits), labels, label_smoothing=share),
        (make.noise(rows, vocabulary), make.integers(0, vocabulary, rows)),
    )


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "var": torch.var,
    "logsumexp": torch.logsumexp,
    "norm": lambda x, axes: torch.linalg.vector_norm(x, 2, axes),
}


@kind(
    rows=_ANY_ROWS,
    width=_ANY_WIDTH,
    op=(*_REDUCTIONS,),
    over=("rows", "rows", "columns", "columns", "all"),
    layout=MATRIX_LAYOUTS,
)
def reduce(make: Factory, rows: int, width: int, op: str, over: str, layout: str) -> Block:
    function, axes = _REDUCTIONS[op], _AXES[over]
    return Block(lambda x: function(x, axes), (make.matrix(layout, rows, width),))


@kind(rows=_ANY_ROWS, width=_ANY_WIDTH, over=("rows", "rows", "columns"), layout=MATRIX_LAYOUTS)
def cumsum(make: Factory, rows: int, width: int, over: str, layout: str) -> Block:
    axis = 1 if over == "rows" else 0
    return Block(lambda x: x.cumsum(axis), (make.matrix(layout, rows, width),))
