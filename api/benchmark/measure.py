"""Timing one workload under each compiler, and checking Stepwell's results."""

import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch

from stepwell.accuracy import Accuracy
from stepwell.benchmark.steps import Step, Workload, Wrap
from stepwell.counting import CountingCompiler

STEPS_PER_ROUND = 8
WARM_UP_STEPS = 4
"""Enough for both compilers to record their CUDA graphs and replay them."""

EAGER, INDUCTOR, STEPWELL = "eager", "inductor", "stepwell"
PEERS: dict[str, Wrap] = {
    EAGER: lambda model: model,
    INDUCTOR: partial(torch.compile, mode="reduce-overhead"),
}


@dataclass(frozen=True)
class Timing:
    first_call_seconds: float
    step_milliseconds: float


@dataclass
class Measurement:
    """Each compiler that ran has a timing or a failure."""

    description: str
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, Exception] = field(default_factory=dict)
    kernels: int | None = None
    accuracy: Accuracy | None = None

    @property
    def passed(self) -> bool:
        return self.accuracy is not None and self.accuracy.holds


def _seconds(step: Step, times: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(times):
        step()
    synchronize()
    return time.perf_counter() - start


def _warm_up(step: Step, device: str) -> tuple[float, torch.Tensor]:
    """The seconds that the first call takes, and the results of the first warm call as one vector."""
    first_call_seconds = _seconds(step, 1, device)
    _seconds(step, WARM_UP_STEPS, device)
    return first_call_seconds, torch.cat([result.flatten() for result in step()])


def _time(step: Step, device: str, rounds: int) -> tuple[Timing, torch.Tensor]:
    torch.compiler.reset()
    first_call_seconds, results = _warm_up(step, device)
    median = statistics.median(_seconds(step, STEPS_PER_ROUND, device) for _ in range(rounds))
    return Timing(first_call_seconds, 1000 * median / STEPS_PER_ROUND), results


def _accuracy(workload: Workload, results: torch.Tensor, compiler: Wrap, device: str) -> Accuracy:
    def results_of(variant: Workload, wrap: Wrap) -> torch.Tensor:
        return _warm_up(variant.make_step(wrap), device)[1]

    if (checked := workload.repeatable()) is not workload:
        torch.compiler.reset()
        results = results_of(checked, compiler)
    eager = PEERS[EAGER]
    return Accuracy.of(results, results_of(checked, eager), results_of(checked.in_float64(), eager))


def measure(
    workload: Workload, device: str, peers: Collection[str], rounds: int, announce: Callable[[str], None]
) -> Measurement:
    measurement, compiler = Measurement(workload.description), CountingCompiler()
    for name, wrap in ({name: PEERS[name] for name in peers} | {STEPWELL: compiler}).items():
        announce(f"timing {name}")
        try:
            step = workload.make_step(wrap)
            measurement.timings[name], results = _time(step, device, rounds)
            if name == STEPWELL:
                announce("checking the results")
                measurement.kernels = compiler.launches_of(step)
                measurement.accuracy = _accuracy(workload, results, compiler, device)
        except Exception as error:  # One compiler's failure should not cost the other figures.
            measurement.failures[name] = error
    return measurement
