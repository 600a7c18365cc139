"""What the flags of `stepwell bench` ask for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stepwell.cli.benchmark.results import EAGER, INDUCTOR, STEPWELL, Compiler

MOST_CHECKED = 3
"""At once, as each check needs a run in float64."""


@dataclass(frozen=True)
class Sweep:
    count: int
    seed: int
    kinds: Sequence[str]
    memory_bound: bool


@dataclass(frozen=True)
class Plan:
    without: Collection[str]
    inductor_modes: Sequence[str]
    modes: Sequence[str]
    rounds: int
    jobs: int | None
    """How many processes compile at once. With 0, all runs in this one. None is the usual number."""
    warm: bool
    timeout: int
    blocks: bool = False
    """Whether the names are those of blocks."""
    sweep: Sweep | None = None
    kernels: bool = False

    def compilers(self) -> list[Compiler]:
        inductor = [Compiler(INDUCTOR, "" if mode == "usual" else mode) for mode in self.inductor_modes]
        ours = [Compiler(STEPWELL, "" if mode == "default" else mode) for mode in self.modes]
        every = dict.fromkeys([Compiler(EAGER, ""), *inductor, *ours])
        return [each for each in every if each.family not in self.without]
