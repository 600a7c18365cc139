"""Importing this declares every kind of block."""

from stepwell.cli.benchmark.blocks.kind import KINDS
from stepwell.cli.benchmark.blocks.kinds import (  # noqa: F401
    attention,
    convolutions,
    elementwise,
    indexing,
    optimizers,
    products,
    quantized,
    reductions,
)

__all__ = ["KINDS"]
