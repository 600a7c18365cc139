"""The op table: how each ATen operator is built from graph ops, in one file for each family."""

from stepwell.frontend.aten import (  # noqa: F401  (importing a family fills the table)
    activations,
    attention,
    creation,
    grouped,
    histograms,
    indexing,
    linear,
    norms,
    ordering,
    pointwise,
    pooling,
    quantized,
    random,
    reductions,
    saved_tensors,
    views,
)
from stepwell.frontend.aten.table import LOWERINGS, lowering_of, lowerings_of

__all__ = ["LOWERINGS", "lowering_of", "lowerings_of"]
