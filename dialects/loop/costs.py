"""Costs on a GPU, in clock cycles, which both the passes and the schedulers use."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.loop.ops import Nest

LAUNCH_CYCLES = 3200
"""What one more kernel adds to a chain: its launch, and the way of its input through the L2 cache."""


@dataclass(frozen=True)
class Bounds:
    """The cycles that a memory-bound kernel would take if only one thing held it back."""

    memory: float
    cache: float
    issue: float
    latency: float
    busy: float
    """The share of the multiprocessors that have a block, on average."""

    @property
    def cycles(self) -> float:
        return _together(self.memory, self.cache, self.issue, self.latency)

    @property
    def cycles_if_spread(self) -> float:
        """If the same work were divided among enough blocks, whose tiles waste nothing."""
        return _together(self.memory, self.issue * self.busy)


def _together(*bounds: float) -> float:
    """Two bounds that are close hinder each other a little."""
    return float(sum(bound**4 for bound in bounds) ** 0.25)


Timing = Callable[[Nest], Bounds]
"""The bounds of a memory-bound nest, under the schedule that it would get."""
