"""Attention over whole sequences and over a cache, as one call and written out."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from stepwell.cli.benchmark.blocks.block import Block, Factory
from stepwell.cli.benchmark.blocks.kind import Limit, Size, kind

CAP = 30
"""Soft-capped scores stay below this."""

_attention = partial(kind, dtypes=("bf16", "f16"), memory_bound=False)
_SCORES = Limit(1 << 35, 1 << 27)
_LENGTH = Size((1024, 128, 256, 512, 2048, 4096, 8192), power=2, least=16)
_BATCH = Size((1, 2, 4, 8, 16, 32))
_HEADS = Size((8, 2, 4, 12, 16), ragged=False)
_GROUP = Size((1, 1, 4), ragged=False)
_HEAD_SIZE = Size((128, 32, 64, 64, 80, 128, 256), ragged=False, least=256)


def _heads(make: Factory, batch: int, heads: int, group: int, length: int, size: int) -> list[Tensor]:
    """Q, K and V, laid out as a projection leaves them. `group` heads of Q share one of the `heads`."""
    counts = heads * group, heads, heads
    return [make.noise(batch, length, count, size).transpose(1, 2).detach() for count in counts]


def _head_by_head(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The float64 scores of all heads at once would not fit."""

    def run(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
        group, keys, values = q.shape[1] // k.shape[1], k.split(1, 1), v.split(1, 1)
        results = [
            checkpoint(attend, query, keys[n // group], values[n // group], *others, use_reentrant=False)
            for n, query in enumerate(q.split(1, 1))
        ]
        return torch.cat(results, 1)

    return run


def _sdpa(causal: bool, grouped: bool) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)

    return attend


@_attention(
    _SCORES,
    length=_LENGTH,
    batch=_BATCH,
    heads=_HEADS,
    group=_GROUP,
    size=_HEAD_SIZE,
    mask=("none", "none", "causal", "causal", "window", "padding"),
)
def attention(make: Factory, length: int, batch: int, heads: int, group: int, size: int, mask: str) -> Block:
    """A window is an eighth of the length."""
    operands, positions = _heads(make, batch, heads, group, length, size), make.positions(length)
    visible = 0.5 if mask == "causal" else 1.0
    if mask == "window":
        gap = positions[:, None] - positions
        operands.append((gap >= 0) & (gap < max(length // 8, 1)))
    if mask == "padding":
        operands.append(positions < make.integers(length // 4 + 1, length + 1, batch, 1, 1, 1))
    if mask in ("window", "padding"):
        visible = float(operands[-1].float().mean())
    attend = _sdpa(mask == "causal", group > 1)
    flops = 4 * batch * heads * group * length**2 * size * visible
    return Block(attend, tuple(operands), flops=flops, reference=_head_by_head(attend))


@_attention(
    Limit(1 << 28, 1 << 22),
    trains=False,
    length=Size((8192, 512, 1024, 2048, 4096, 32768), least=16),
    batch=_BATCH,
    heads=_HEADS,
    group=_GROUP,
    size=_HEAD_SIZE,
    percent_full=(100, 12, 50),
)
def decode_attention(
    make: Factory, length: int, batch: int, heads: int, group: int, size: int, percent_full: int
) -> Block:
    held = min(max(length * percent_full // 100, 1), length)
    k, v = (make.noise(batch, heads, length, size) for _ in range(2))
    mask = (make.positions(length) < held).expand(batch, 1, 1, -1).contiguous()
    attend = _sdpa(False, group > 1)
    return Block(
        attend,
        (make.noise(batch, heads * group, 1, size), k, v, mask),
        flops=4 * batch * heads * group * held * size,
        unread_bytes=2 * k[:, :, held:].numel() * k.itemsize,
        reference=_head_by_head(attend),
    )


@_attention(Limit(1 << 33, 1 << 27), length=_LENGTH, batch=_BATCH, heads=_HEADS, size=_HEAD_SIZE)
def soft_capped_attention(make: Factory, length: int, batch: int, heads: int, size: int) -> Block:
    divisor = CAP * round(size**0.5)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (CAP * torch.tanh(q @ k.mT / divisor)).softmax(-1) @ v

    operands = tuple(_heads(make, batch, heads, 1, length, size))
    return Block(
        attend, operands, flops=4 * batch * heads * length**2 * size, reference=_head_by_head(attend)
    )


@_attention(
    _SCORES,
    dynamic=False,
    trains_on_cpu=False,
    length=_LENGTH,
    heads=_HEADS,
    size=_HEAD_SIZE,
    document=(1500, 300),
)
def flex_documents(make: Factory, length: int, heads: int, size: int, document: int) -> Block:
    """Causal and soft-capped, over packed documents of one length."""
    positions = make.positions(length)
    documents = positions // document

    def sees(batch: object, head: object, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (documents[i] == documents[j])

    def capped(score: Tensor, batch: object, head: object, i: object, j: object) -> Tensor:
        return CAP * torch.tanh(score / CAP)

    def written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = capped(q @ k.mT * size**-0.5, 0, 0, 0, 0)
        return scores.where(sees(0, 0, positions[:, None], positions), -torch.inf).softmax(-1) @ v

    mask = create_block_mask(sees, None, None, length, length, make.device)
    return Block(
        lambda q, k, v: flex_attention(q, k, v, capped, mask),
        tuple(_heads(make, 1, heads, 1, length, size)),
        flops=4 * heads * size * int((positions % document + 1).sum()),
        reference=_head_by_head(written_out),
    )
