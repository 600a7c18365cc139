"""One workload under one compiler, in stages, so that several can compile at once and be timed in turn."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch

from stepwell.accuracy import Sample, judge, perturbed
from stepwell.cli.benchmark.choosing import Choice
from stepwell.cli.benchmark.compilers import OurCompiler, inductor
from stepwell.cli.benchmark.exports import AHEAD_OF_TIME, Exporter
from stepwell.cli.benchmark.results import EAGER, STEPWELL, Compiler, Figures
from stepwell.cli.benchmark.steps import Step, Workload, Wrap
from stepwell.cli.benchmark.time_limit import time_limit
from stepwell.internals.dynamo import tracing_seconds

WARM_UP_STEPS = 4
"""Enough for both compilers to record their CUDA graphs and replay them."""

FIRST_CALL = "the first call"
MOST_PERTURBED = 1 << 25
"""Elements. The inputs and the first weights change every later rounding, and a billion take too long."""


@dataclass(frozen=True)
class Job:
    choice: Choice
    family: str
    mode: str
    """Empty for the usual one."""
    device: str
    rounds: int
    timeout: int = 0
    """Seconds for the first call. With 0, it may take any time."""

    @property
    def label(self) -> str:
        return Compiler(self.family, self.mode).label


@cache
def _set_up_dynamo(device: str) -> None:
    """It does so on first use, which is no cost of the compiler that happens to go first."""
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.zeros(1, device=device))


def _eager(model: Any) -> Any:
    return model


def _inductor(mode: str, workload: Workload) -> Callable[..., Any]:
    """Its CUDA graphs would be recorded anew for every length, and would overwrite a growing cache."""
    return inductor(mode or ("reduce-overhead" if workload.repeats_shapes else "default"))


def _as_vector(results: list[torch.Tensor], device: str = "cpu") -> torch.Tensor:
    """On the CPU it adds nothing to the peak."""
    if not results:
        raise ValueError("the model returns no floating-point tensor to check")
    return torch.cat([result.to(device).flatten() for result in results])


def _warm_results(step: Step, steps_so_far: int = 0) -> torch.Tensor:
    """Those of the same step for every compiler, as a step may depend on the ones before it."""
    for _ in range(1 + WARM_UP_STEPS - steps_so_far):
        step()
    return _as_vector(step())


class _Draws:
    """A workload's results for the accuracy rule. Perturbing it in place needs no new compilation."""

    def __init__(self, workload: Workload, wrap: Wrap, results: torch.Tensor, device: str) -> None:
        self.workload, self.wide = workload, workload.in_float64()
        self.wrap, self.results, self.device = wrap, results, device
        self.originals: dict[str | int, torch.Tensor] = {}
        room = MOST_PERTURBED
        for name, x in workload.floats().items():
            if x.numel() <= room:
                self.originals[name], room = x.data, room - x.numel()
        self.originals = self.originals or {name: x.data for name, x in workload.floats().items()}

    @cached_property
    def steps(self) -> list[Step]:
        """They advance together, as a step may depend on the ones before it."""
        return [
            self.workload.make_step(self.wrap),
            *(x.make_step(_eager) for x in (self.workload, self.wide)),
        ]

    def __call__(self, number: int) -> Sample:
        if not number:
            references = (_warm_results(each.make_step(_eager)) for each in (self.workload, self.wide))
            return Sample(*(each.to(self.device) for each in (self.results, *references)))
        floats, wide = self.workload.floats(), self.wide.floats()
        for name, values in perturbed(self.originals, number).items():
            floats[name].data, wide[name].data = values, values.double()
        if isinstance(self.wrap, Exporter):
            self.wrap.reload_weights()
        return Sample(*(_as_vector(step(), self.device) for step in self.steps))


class Trial:
    def __init__(self, job: Job, has_own_process: bool) -> None:
        self.job, self.has_own_process, self.figures = job, has_own_process, Figures()
        self.description, self.rounds = "", list[float]()
        self.on_gpu = job.device == "cuda"

    def first_call(self) -> None:
        torch.compiler.reset()
        _set_up_dynamo(self.job.device)
        self.workload = workload = self.job.choice.build(self.job.device)
        self.description = workload.description
        if self.job.choice.dynamic:
            self.description += ", with dynamic shapes"
        torch.backends.cudnn.benchmark = workload.repeats_shapes
        self.ours = OurCompiler(workload.fallback, self.job.mode)
        self.wrap = self._wrap()
        self.step = workload.make_step(self.wrap)
        traced_before = tracing_seconds()
        with time_limit(self.job.timeout, FIRST_CALL, ends_process=self.has_own_process):
            self.figures.first_call_s = self._seconds(1)
        self.figures.tracing_s = None if self.job.family == EAGER else tracing_seconds() - traced_before

    def _wrap(self) -> Wrap:
        job = self.job
        if (job.family, job.mode) in AHEAD_OF_TIME:
            return Exporter(job.family, self.workload, job.choice.dynamic)
        compiler = self.ours if job.family == STEPWELL else _inductor(job.mode, self.workload)
        return _eager if job.family == EAGER else partial(compiler, dynamic=job.choice.dynamic or None)

    def warm_up(self) -> None:
        """The peak includes the recording of CUDA graphs, whose replays allocate nothing, and no tuning."""
        if self.on_gpu:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        self.results = _warm_results(self.step, steps_so_far=1)
        self.held = torch.cuda.memory_allocated() if self.on_gpu else 0

    def time_round(self) -> None:
        workload, figures = self.workload, self.figures
        if len(self.rounds) == workload.most_rounds:
            return
        if workload.repeats_shapes:
            self._seconds(workload.steps_per_round)  # The process has been waiting for its turn.
        self.rounds.append(self._seconds(workload.steps_per_round) / workload.steps_per_round)
        seconds = statistics.median(self.rounds)
        figures.step_ms = 1000 * seconds
        figures.tokens_per_second = workload.tokens_per_step and workload.tokens_per_step / seconds
        if self.on_gpu:
            figures.peak_bytes = torch.cuda.max_memory_allocated()
            figures.grown_bytes = torch.cuda.memory_allocated() - self.held

    def count_kernels(self) -> None:
        self.figures.kernels, self.figures.fallbacks = self._kernels(), self.ours.fallbacks

    def release(self) -> None:
        """Other processes need the device's memory for their checks."""
        del self.step
        torch.compiler.reset()
        self.free_memory()

    def free_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def check(self) -> None:
        if self.job.family != STEPWELL and not self.workload.checks_peers:
            return
        torch.backends.cudnn.benchmark = False  # Trying every algorithm in float64 takes seconds a layer.
        checked, results = self.workload.repeatable(), self.results
        if checked is not self.workload:
            results = _warm_results(checked.make_step(self.wrap))
        accuracy = judge(_Draws(checked, self.wrap, results, self.job.device))
        self.figures.error, self.figures.eager_error = accuracy.error, accuracy.eager_error
        self.figures.accurate = accuracy.holds

    def _seconds(self, steps: int) -> float:
        synchronize = torch.get_device_module(self.job.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        synchronize()
        return time.perf_counter() - start

    def _kernels(self) -> int | None:
        """The profiler sees everyone's, but slows all later launches in its process."""
        if self.on_gpu and self.has_own_process:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                self._seconds(1)
            events = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
            if count := len([name for name in events if not name.startswith(("Memcpy", "Memset"))]):
                return count
        is_counted = self.job.family == STEPWELL and not isinstance(self.wrap, Exporter)
        return self.ours.launches_of(self.step) if is_counted else None
