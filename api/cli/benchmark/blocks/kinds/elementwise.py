"""Pointwise chains, and copies that change a layout."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import MATRIX_LAYOUTS, Block, Factory, in_layout, upcast
from stepwell.cli.benchmark.blocks.kind import BATCH, CHANNELS, SIDE, TOKENS, WIDTH, Limit, Size, kind

_CHAINS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "bias_gelu": (lambda x, bias: F.gelu(x + bias), ("row",)),
    "silu_gate": (lambda x, y: F.silu(x) * y, ("matrix",)),
    "scale_residual": (lambda x, y, scale: x + y * scale, ("matrix", "row")),
    "modulate": (lambda x, scale, shift: x * (1 + scale) + shift, ("row", "row")),
    "row_gate": (lambda x, y, gate: torch.lerp(x, y, gate.sigmoid()), ("matrix", "column")),
    "snake": (lambda x: x + x.sin() ** 2, ()),
    "mish": (lambda x: x * F.softplus(x).tanh(), ()),
}
"""Each function, and the shapes of its operands after the first."""
_SEVERAL_OPERANDS = Limit(1 << 26, 1 << 21)


@kind(_SEVERAL_OPERANDS, rows=TOKENS, width=WIDTH, chain=(*_CHAINS,), layout=MATRIX_LAYOUTS)
def pointwise(make: Factory, rows: int, width: int, chain: str, layout: str) -> Block:
    function, others = _CHAINS[chain]
    shapes = {"matrix": (rows, width), "row": (width,), "column": (rows, 1)}
    return Block(
        function, (make.matrix(layout, rows, width), *(make.noise(*shapes[each]) for each in others))
    )


_LENGTH = Size((8192, 128, 512, 1024, 2048, 4096))
_SEQUENCES = Size((2, 1, 4, 8, 32))
_HEADS = Size((32, 8, 12, 16), ragged=False)


@kind(
    _SEVERAL_OPERANDS,
    length=_LENGTH,
    batch=_SEQUENCES,
    heads=_HEADS,
    pairs=Size((64, 32), ragged=False, least=32),
    form=("halves", "halves", "complex"),
)
def rotary(make: Factory, length: int, batch: int, heads: int, pairs: int, form: str) -> Block:
    def by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def as_complex(x: Tensor, turn: Tensor) -> Tensor:
        turned = torch.view_as_complex(upcast(x).unflatten(-1, (-1, 2))) * turn
        return torch.view_as_real(turned).flatten(3).to(x.dtype)

    x, angles = make.noise(batch, length, heads, 2 * pairs), make.noise(length, 1, pairs, dtype=torch.float32)
    if form == "complex":
        return Block(as_complex, (x, torch.polar(torch.ones_like(angles), angles)))
    angles = angles.repeat(1, 1, 2).to(make.dtype)
    return Block(by_halves, (x, angles.cos(), angles.sin()), trained=1)


@kind(trains=False, rows=TOKENS, width=WIDTH)
def transpose(make: Factory, rows: int, width: int) -> Block:
    return Block(lambda x: x.T.contiguous(), (make.noise(rows, width),))


@kind(trains=False, batch=BATCH, channels=CHANNELS, side=SIDE, to=("nhwc", "nchw"))
def change_layout(make: Factory, batch: int, channels: int, side: int, to: str) -> Block:
    x = in_layout("nchw" if to == "nhwc" else "nhwc", make.noise(batch, channels, side, side))
    memory_format = torch.channels_last if to == "nhwc" else torch.contiguous_format
    return Block(lambda x: x.contiguous(memory_format=memory_format), (x,))


@kind(_SEVERAL_OPERANDS, rows=TOKENS, width=WIDTH, parts=Size((2, 3, 4, 8), ragged=False, least=2))
def concatenate(make: Factory, rows: int, width: int, parts: int) -> Block:
    operands = tuple(make.noise(rows, width) for _ in range(parts))
    return Block(lambda *tensors: torch.cat([x.relu() for x in tensors], -1), operands)
