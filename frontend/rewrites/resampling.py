"""`interpolate` as one operator until autograd has seen it, and its gradient without a scatter.

torch would split it into gathers first, whose gradients are atomic additions: four for each element of a
bilinear result. Here each pixel of the input sums over the window of results that read it, a side at a time.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell.frontend.rewrites.grid_sample import cubic_weights
from stepwell.internals.operators import (
    Decompositions,
    named_decompositions,
    replacing_composites,
    resampled_sizes,
)
from stepwell.internals.symbols import are_surely_equal
from stepwell.internals.tensors import suggested_memory_format

aten = torch.ops.aten

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
_EXACT_POSITIONS = 1 << 22
"""In float32, a position may be off by one for each so many."""


@dataclass(frozen=True)
class _Side:
    mode: str
    size: int
    count: int
    """Of the results."""
    factor: float | None
    align_corners: bool

    @property
    def is_irregular(self) -> bool:
        """Whether some of eager's kernels ignore the factor, because the sizes suggest a whole one."""
        wholes = (1, 2) if self.mode == "nearest" else (1,)
        return any(n < (self.factor or n) < n + 0.5 and self.count == n * self.size for n in wholes)

    @property
    def ratio(self) -> tuple[Any, Any]:
        """So many results span so many pixels."""
        if self.align_corners:
            return torch.sym_max(self.count - 1, 1), self.size - 1
        return (self.factor, 1) if self.factor else (self.count, self.size)

    def taps(self, results: Tensor) -> list[tuple[Tensor, Tensor | float]]:
        """The pixels that each result reads, and their weights."""
        step = self.ratio[1] / self.ratio[0]
        if _TAPS[self.mode] == 1:
            return [(((results + (0.5 if self.mode == "nearest-exact" else 0)) * step).floor(), 1.0)]
        x = results * step if self.align_corners else (results + 0.5) * step - 0.5
        if self.mode == "linear":
            x = x.clamp(min=0)
            return [(x.floor(), 1 - (x - x.floor())), (x.floor() + 1, x - x.floor())]
        return [(x.floor() + n, cubic_weights((x - x.floor() - n).abs(), n in (0, 1))) for n in range(-1, 3)]

    def windows(self, pixels: Tensor) -> Tensor:
        """For each pixel, a row of results that includes all that read it."""
        taps, results, span = _TAPS[self.mode], self.ratio[0], torch.sym_max(self.ratio[1], 1)
        shift = 0 if self.align_corners or self.mode == "nearest" else 0.5
        slack = self.count // _EXACT_POSITIONS if self.count >= _EXACT_POSITIONS else 0
        # A rounded position moves a whole weight to the next pixel only where there is one tap.
        lowest, spare = (pixels, 2) if taps == 1 else (pixels - taps // 2 + shift, 1)
        length = math.ceil(taps * results) if self.factor else (taps * results + span - 1) // span
        first: Tensor = (lowest * (results / span) - shift).floor().long() - slack
        return first + torch.arange(length + spare + 2 * slack, device=pixels.device)

    def gradient(self, grad: Tensor, dim: int) -> Tensor:
        for n in (1, 2, 4, 8) if _TAPS[self.mode] == 1 else (1,):
            if are_surely_equal([self.count], [n * self.size]) and self.factor in (None, n):
                return torch.unflatten(grad, dim, (self.size, n)).sum(dim + 1)
        pixels = torch.arange(self.size, dtype=torch.float64, device=grad.device)[:, None]
        results = self.windows(pixels)
        inside = results.clamp(0, self.count - 1)
        is_read, weights = torch.zeros_like(results, dtype=torch.bool), grad.new_zeros(results.shape)
        for tap, weight in self.taps(results.to(grad.dtype)):
            is_here = (tap.long().clamp(0, self.size - 1) == pixels.long()) & (inside == results)
            is_read, weights = is_read | is_here, weights + is_here * weight
        along = (*results.shape, *[1] * (grad.dim() - 1 - dim))
        terms = aten.index(grad, [*[None] * dim, inside]) * weights.view(along)
        return torch.where(is_read.view(along), terms, 0).sum(dim + 1)


def _sides(mode: str, shape: Any, counts: Any, *more: Any) -> list[_Side]:
    align_corners, *factors = more if _TAPS[mode] > 1 else (False, *more)
    factors += [None] * (len(counts) - len(factors))
    return [
        _Side(mode, size, count, None if align_corners else factor, align_corners)
        for size, count, factor in zip(shape[2:], counts, factors, strict=True)
    ]


def _forward(mode: str, stock: Callable[..., Tensor], x: Tensor, counts: Any, *more: Any) -> Any:
    """Eager's kernels disagree on an irregular side, even those of one device. So ATen computes it."""
    if any(side.is_irregular for side in _sides(mode, x.shape, counts, *more)):
        return NotImplemented
    return stock(x, counts, *more)


def _backward(mode: str, grad: Tensor, counts: Any, shape: Any, *more: Any) -> Any:
    sides = _sides(mode, shape, counts, *more)
    if any(side.is_irregular for side in sides):
        return NotImplemented
    total = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for dim, side in enumerate(sides, 2):
        total = side.gradient(total, dim)
    keeps_layout = len(sides) == 2 and mode != "cubic"
    layout = suggested_memory_format(grad) if keeps_layout else torch.contiguous_format
    return total.to(grad.dtype).contiguous(memory_format=layout)


def resampling_decompositions() -> Decompositions:
    stock, table = named_decompositions(_MODES), Decompositions()
    for name, mode in _MODES.items():
        operator = getattr(aten, name).default
        table[operator] = partial(_forward, mode, stock[operator])
        table[getattr(aten, f"{name}_backward").default] = partial(_backward, mode)
    return table


def _with_sizes(operator: Any, x: Tensor, counts: Any, *more: Any) -> Any:
    """What the overload `vec` does in eager, for symbolic sizes too."""
    *flags, factors = more
    return operator(x, resampled_sizes(x.shape, counts, factors), *flags, *(factors or ()))


def keeping_resamplings_whole() -> AbstractContextManager[None]:
    kernels: dict[Any, Callable[..., Any] | None] = {}
    for packet in (getattr(aten, name) for name in _MODES):
        kernels |= {packet.vec: partial(_with_sizes, packet.default), packet.default: None}
    return replacing_composites(kernels)
