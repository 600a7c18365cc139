"""Fitting the constants of the cost model of memory-bound kernels to recorded timings."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from stepwell.backends.tuning.timings import Timed
from stepwell.dialects.core.arrays import Array
from stepwell.dialects.targets.gpu import Gpu
from stepwell.lowering.schedules.gpu.streaming_cost import FITTED, Constants, Counts, bounds, registers
from stepwell.lowering.schedules.gpu.streaming_work import Work
from stepwell.lowering.schedules.shape import KernelShape

CYCLES_IN_A_MICROSECOND = 1755
"""The clock by which the targets' records count."""
LEVEL, REGISTERS, PRIOR = 0.3, 0.3, 0.1
"""What an error weighs in a kernel's mean time, in its registers and in straying from the last constants.
One in the differences between a kernel's schedules weighs 1, since those decide."""
OUTLIER = 0.05
"""Errors beyond this count by their size, and not by its square."""
STEPS = 60


class Fit:
    def __init__(self, timings: Sequence[Timed], gpu: Gpu) -> None:
        works = [(Work(KernelShape(timed.kernel)), timed.trials) for timed in timings]
        rows = [astuple(work.counts(trial.schedule)) for work, trials in works for trial in trials]
        self.gpu, self.counts = gpu, Counts(*np.array(rows, float).T)
        trials = [trial for timed in timings for trial in timed.trials]
        self.cycles = CYCLES_IN_A_MICROSECOND * np.array([trial.microseconds for trial in trials])
        self.registers = np.array([trial.registers for trial in trials])
        self.kernel = np.repeat(range(len(timings)), [len(timed.trials) for timed in timings])
        """The kernel of each trial, by number."""
        fastest = np.array([min(trial.microseconds for trial in timed.trials) for timed in timings])
        # How slow a hopeless schedule is matters little.
        self.weights = CYCLES_IN_A_MICROSECOND * fastest[self.kernel] / self.cycles

    def estimates(self, constants: Constants) -> Array:
        return np.asarray(bounds(self.counts, self.gpu, constants).cycles)

    def error(self, constants: Constants) -> float:
        """The factor by which an estimate is off, in geometric mean."""
        return float(np.exp(np.abs(np.log(self.estimates(constants) / self.cycles)).mean()))

    def regrets(self, constants: Constants) -> Array:
        """For each kernel with several trials, the time of the one that the model prefers, over the least."""
        estimates, times = self.estimates(constants), self.cycles
        several = (self.kernel == n for n in np.flatnonzero(np.bincount(self.kernel) > 1))
        return np.array([times[own][estimates[own].argmin()] / times[own].min() for own in several])

    def _residuals(self, logarithms: Array, start: Array) -> Array:
        constants = Constants(*np.exp(logarithms))
        errors = np.log(bounds(self.counts, self.gpu, constants, self.registers).cycles / self.cycles)
        level = np.bincount(self.kernel, errors * self.weights) / np.bincount(self.kernel, self.weights)
        parts = (
            self.weights * (errors - level[self.kernel]),
            LEVEL * level[self.kernel],
            REGISTERS * np.log(registers(self.counts, constants) / self.registers),
        )
        residuals = np.concatenate(parts)
        softened = residuals / (1 + (residuals / OUTLIER) ** 2) ** 0.25
        return np.concatenate([softened, PRIOR * (logarithms - start)])

    def best(self, constants: Constants = FITTED) -> Constants:
        """By Levenberg and Marquardt's method, on logarithms, which keeps the constants positive."""
        point = start = np.log(astuple(constants))
        residuals, damping, unit = self._residuals(point, start), 1.0, np.eye(len(point))
        for _ in range(STEPS):
            slopes = np.array([self._residuals(point + 1e-3 * e, start) - residuals for e in unit]) / 1e-3
            tried = point - np.linalg.solve(slopes @ slopes.T + damping * unit, slopes @ residuals).clip(
                -1, 1
            )
            if (new := self._residuals(tried, start)) @ new < residuals @ residuals:
                point, residuals, damping = tried, new, damping / 3
            else:
                damping *= 5
        return Constants(*(float(f"{x:.3g}") for x in np.exp(point)))
