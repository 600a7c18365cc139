"""A block: one function with its operands."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
MATRIX_LAYOUTS = ("row_major", "row_major", "row_major", "column_major", "padded")
IMAGE_LAYOUTS = ("nhwc", "nhwc", "nchw")
"""A choice that is repeated is drawn more often."""


@dataclass(frozen=True)
class Block:
    function: Callable[..., Any]
    """It returns one tensor, or nothing if it updates its operands."""
    operands: tuple[Any, ...]
    _: KW_ONLY
    flops: float = 0
    """Of the products in the forward pass."""
    factor_bytes: int | None = None
    """The size of an element of those products, if it is not that of the block's dtype."""
    unread_bytes: int = 0
    """How much of the operands the result does not depend on."""
    trained: int | None = None
    """How many leading operands get gradients in training. By default, all that are floats do."""
    updated: int = 0
    """How many leading operands, each a list, are updated in place."""
    eager: Callable[..., Any] | None = None
    """What eager runs, where torch has something faster than `function`."""
    reference: Callable[..., Any] | None = None
    """What runs in float64, where eager's function cannot, or would need too much memory."""
    ambiguous: Callable[..., Tensor] | None = None
    """From float64 operands, the elements of the result that lie on a threshold, and may fall either way."""
    precision: torch.dtype | None = None
    """Whose ulps the accuracy rule counts, if not the result's."""


@dataclass(frozen=True)
class Factory:
    """Makes random operands."""

    device: str
    dtype: torch.dtype

    def noise(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype or self.dtype)

    def weight(self, *shape: int) -> Tensor:
        return self.noise(*shape, scale=torch.Size(shape[1:]).numel() ** -0.5)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(low, high, shape, device=self.device, dtype=dtype)

    def positions(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def matrix(self, layout: str, rows: int, columns: int) -> Tensor:
        if layout == "column_major":
            return self.noise(columns, rows).T.detach()
        if layout == "padded":
            return self.noise(rows, columns + 64)[:, :columns].detach()
        return self.noise(rows, columns)


def in_layout(layout: str, images: Tensor) -> Tensor:
    """The layout "nhwc" is channels last, for any number of spatial dimensions."""
    if layout == "nchw":
        return images
    if images.dim() == 3:
        return images.mT.contiguous().mT.detach()
    return images.to(memory_format=torch.channels_last if images.dim() == 4 else torch.channels_last_3d)


def upcast(x: Tensor) -> Tensor:
    """As `float()`, but it keeps the digits of the float64 reference."""
    return x if x.dtype == torch.float64 else x.float()
