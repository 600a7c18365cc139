"""Taking trials through their stages. Those of a wave compile side by side, and are timed one at a time."""

import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import joblib

from stepwell.cli.benchmark.compilers import WORKER_VARIABLES
from stepwell.cli.benchmark.measure import FIRST_CALL, Job, Trial
from stepwell.cli.benchmark.plan import MOST_CHECKED
from stepwell.cli.benchmark.results import EAGER, Figures, describe_failure
from stepwell.cli.benchmark.time_limit import overdue

CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "STEPWELL_CACHE_DIR")
FEWEST_WORKERS = 4
"""The slowest compiler has the cores to itself in the end, and should still use several."""
_DIED = "its process died"

Outcome = tuple[str, Figures]
"""The workload's description, and the figures so far."""

_trials: dict[Job, Trial] = {}


def _advance(job: Job, has_own_process: bool, *stages: Callable[[Trial], None]) -> Outcome:
    warnings.filterwarnings("ignore", "`(past_key_values|gradient_checkpointing_enable)` is deprecated")
    trial = _trials.setdefault(job, Trial(job, has_own_process))
    trial.figures.failure = None
    try:
        for stage in stages:
            stage(trial)
    except Exception as error:  # One compiler's failure should not cost the other figures.
        trial.figures.failure = describe_failure(error)
    if trial.figures.failure:
        trial.free_memory()
    return trial.description, trial.figures


class _Runner:
    """Runs one job's stages, in a process of its own or in this one."""

    def __init__(self, job: Job, environment: dict[str, str], process: ProcessPoolExecutor | None) -> None:
        self.job, self.environment, self.process = job, environment, process
        self.outcome: Outcome = "", Figures()
        self.pending: Future[Outcome] | None = None
        self.started = time.monotonic()

    def start(self, *stages: Callable[[Trial], None]) -> None:
        with patch.dict(os.environ, self.environment):  # A process starts with its first stage.
            if self.outcome[1].failure:
                return
            if self.process:
                self.pending = self.process.submit(_advance, self.job, True, *stages)
            else:
                self.outcome = _advance(self.job, False, *stages)

    def wait(self) -> None:
        try:
            self.outcome = self.pending.result() if self.pending else self.outcome
        except BrokenProcessPool:
            limit, (description, figures) = self.job.timeout, self.outcome
            is_overdue = figures.first_call_s is None and 0 < limit <= time.monotonic() - self.started
            self.outcome = (
                description,
                replace(figures, failure=overdue(limit, FIRST_CALL) if is_overdue else _DIED),
            )
        self.pending = None

    def finish(self) -> None:
        """Even an idle process holds a gigabyte of the device's memory."""
        if self.process:
            self.process.shutdown()


@contextmanager
def _runners(environments: dict[Job, dict[str, str]], in_processes: bool) -> Iterator[list[_Runner]]:
    spawn = multiprocessing.get_context("spawn")
    runners = [
        _Runner(job, environment, ProcessPoolExecutor(1, spawn) if in_processes else None)
        for job, environment in environments.items()
    ]
    try:
        yield runners
    finally:
        _trials.clear()
        _finish(runners)


def _together(runners: Sequence[_Runner], *stages: Callable[[Trial], None]) -> None:
    for runner in runners:
        runner.start(*stages)
    _in_threads(_Runner.wait, runners)


def _in_threads(action: Callable[[_Runner], None], runners: Sequence[_Runner]) -> None:
    with ThreadPoolExecutor(len(runners) + 1) as threads:
        list(threads.map(action, runners))


def _finish(runners: Sequence[_Runner]) -> None:
    _in_threads(_Runner.finish, runners)  # Each takes seconds to exit.


def _check(runners: Sequence[_Runner]) -> None:
    """A check that fails in company may have run out of memory, so it runs again by itself."""
    timed = [runner for runner in runners if runner.job.family != EAGER and not runner.outcome[1].failure]
    _finish([runner for runner in runners if runner not in timed])
    for start in range(0, len(timed), MOST_CHECKED):
        _together(timed[start : start + MOST_CHECKED], Trial.check, Trial.free_memory)
    failed = [runner for runner in timed if runner.outcome[1].failure not in (None, _DIED)]
    _finish([runner for runner in timed if runner not in failed])
    for runner in failed if len(timed) > 1 else ():
        runner.outcome[1].failure = None
        _together([runner], Trial.check, Trial.free_memory)


def _environment(folder: Path, sharers: int) -> dict[str, str]:
    """Empty caches, so that a first call compiles everything, and a share of the cores for its workers."""
    caches = {name: str(folder / name.lower()) for name in CACHE_VARIABLES}
    cores = joblib.cpu_count()
    workers = str(max(2 * cores // max(sharers, 1), min(cores, FEWEST_WORKERS)))
    return caches | dict.fromkeys(WORKER_VARIABLES if sharers > 2 else (), workers)


def run_wave(
    jobs: Sequence[Job], in_processes: bool, warm: bool, announce: Callable[[str], None]
) -> Iterator[dict[Job, Outcome]]:
    """It gives the figures once they are timed, and again once they are checked, which can take minutes."""
    with tempfile.TemporaryDirectory(prefix="stepwell-bench-", ignore_cleanup_errors=True) as root:
        compiling = len([job for job in jobs if job.family != EAGER])
        environments = {job: _environment(Path(root, str(n)), compiling) for n, job in enumerate(jobs)}
        with _runners(environments, in_processes) as runners:
            announce("first calls")
            _together(runners, Trial.first_call, Trial.warm_up)
            # The workers of a compiler that failed may still be busy.
            _finish([runner for runner in runners if runner.outcome[1].failure])
            for choice in dict.fromkeys(job.choice for job in jobs):
                announce(f"timing {choice.text}")
                # Rivals take turns, as a machine's speed drifts.
                for runner in [each for each in runners if each.job.choice == choice] * jobs[0].rounds:
                    _together([runner], Trial.time_round)
            yield {runner.job: runner.outcome for runner in runners}
            announce("checking the results")
            _together(runners, Trial.count_kernels, Trial.release)
            _check(runners)
        outcomes = {runner.job: runner.outcome for runner in runners}
        again = [job for job in jobs if warm and job.family != EAGER and not outcomes[job][1].failure]
        with _runners({job: environments[job] for job in again}, in_processes=True) as runners:
            if runners:
                announce("first calls with warm caches")
            _together(runners, Trial.first_call)
        for runner in runners:
            figures, later = outcomes[runner.job][1], runner.outcome[1]
            figures.warm_first_call_s, figures.failure = later.first_call_s, later.failure
            figures.warm_tracing_s = later.tracing_s
    yield outcomes
