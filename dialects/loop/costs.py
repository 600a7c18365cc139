"""Costs on a GPU, in clock cycles, which both the passes and the schedulers use."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.loop.ops import Nest

LAUNCH_CYCLES = 3200
"""What one more kernel adds to a chain: its launch, and the way of its input through the L2 cache."""
CLEAR_GAIN = 1.2
"""Estimates are off by about this factor, so only a larger one overrules the usual choice."""


@dataclass(frozen=True)
class Bounds:
    """The time of a kernel."""

    cycles: float
    cycles_if_spread: float
    """If the same work were divided among enough blocks, whose tiles waste nothing."""
    memory: float
    """If only memory held it back."""


Timing = Callable[[Nest], Bounds]
"""The bounds of a nest, under the schedule that it would get."""
