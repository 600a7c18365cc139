"""Taking blocks through their stages. Workers compile side by side, and are then timed one at a time."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import joblib
import torch

from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.cli.benchmark.blocks.trial import BlockTrial
from stepwell.cli.benchmark.blocks.worker import LocalWorker, ProcessWorker, Stage, Task
from stepwell.cli.benchmark.compilers import WORKER_VARIABLES
from stepwell.cli.benchmark.plan import MOST_CHECKED, Plan
from stepwell.cli.benchmark.results import STEPWELL, BlockFigures, Compiler, Figures, Measurement

Worker = LocalWorker | ProcessWorker

TIMEOUT = 150
"""Seconds for one stage, unless the user gives a limit. Tuning gets four times as long."""
WORKER_BYTES = 5 << 30
"""Of a GPU's memory, for a context and the block that is being compiled."""
MOST_WORKERS = 16
BLOCKS_PER_WORKER = 16
"""In one wave, so that a long sweep saves results as it goes, and a crash loses little."""
_KERNEL_STAGES = BlockTrial.compile_kernels, BlockTrial.time_kernels


def _usual_workers(device: str) -> int:
    most = torch.cuda.get_device_properties(device).total_memory // WORKER_BYTES if device == "cuda" else 4
    return max(min(int(joblib.cpu_count()), int(most), MOST_WORKERS), 1)


class Scheduler:
    def __init__(
        self, specs: Mapping[str, Spec], device: str, plan: Plan, announce: Callable[[str], None]
    ) -> None:
        self.specs, self.plan, self.announce = specs, plan, announce
        self.compilers = plan.compilers()
        self.ours = [each for each in self.compilers if each.family == STEPWELL]
        self.measurements = {
            name: Measurement(str(spec), {each.label: Figures() for each in self.compilers}, BlockFigures())
            for name, spec in specs.items()
        }
        tunes = any(each.mode == "max-autotune" for each in self.compilers)
        settings = device, plan.rounds, plan.timeout or (4 * TIMEOUT if tunes else TIMEOUT)
        count = min(_usual_workers(device) if plan.jobs is None else plan.jobs, len(specs))
        workers: list[Worker] = [ProcessWorker(*settings) for _ in range(count)]
        self.held: dict[Worker, list[str]] = {each: [] for each in workers or [LocalWorker(*settings)]}
        """The blocks that each worker has compiled and not finished."""
        self.waiting = deque(specs)
        self.crowded_out: set[str] = set()
        """The blocks that have had their second chance at the device's memory."""
        self.checking = threading.Semaphore(MOST_CHECKED)
        self.is_stopping = False

    def run(self, save: Callable[[dict[str, Measurement]], None]) -> None:
        """Inductor keeps its cache, which makes a second run quick. Ours could hold stale tuning records."""
        with (
            tempfile.TemporaryDirectory(prefix="stepwell-bench-", ignore_cleanup_errors=True) as cache,
            patch.dict(os.environ, dict.fromkeys(WORKER_VARIABLES, "1"), STEPWELL_CACHE_DIR=cache),
        ):
            while self.waiting:
                try:
                    self._wave(lambda: save(self._results()))
                finally:
                    self._on_each_worker(lambda worker: worker.stop())

    def _results(self) -> dict[str, Measurement]:
        return {
            name: measurement
            for name, measurement in self.measurements.items()
            if any(each.step_ms or each.failure for each in measurement.compilers.values())
        }

    def _wave(self, save: Callable[[], None]) -> None:
        self.announce(f"compiling {len(self.waiting)} block(s) in {len(self.held)} process(es)")
        self._on_each_worker(self._compile)
        self.announce("timing")
        for worker, names in self.held.items():
            for name in list(names):
                self._advance(worker, name, BlockTrial.time, self.compilers)
                if self.plan.kernels:
                    self._advance(worker, name, BlockTrial.time_kernels, self.ours[:1])
            save()
        self.announce("checking the results")
        self._on_each_worker(self._check)
        save()

    def _on_each_worker(self, action: Callable[[Worker], None]) -> None:
        if len(self.held) == 1:  # A local worker's time limit needs the main thread.
            return action(next(iter(self.held)))
        with ThreadPoolExecutor(len(self.held)) as threads:
            try:
                list(threads.map(action, self.held))
            except BaseException:
                self.is_stopping = True
                for worker in self.held:
                    worker.stop(patience=0)
                raise

    def _compile(self, worker: Worker) -> None:
        with suppress(IndexError):  # Another thread may take the last block.
            while len(self.held[worker]) < BLOCKS_PER_WORKER and not self.is_stopping:
                self.held[worker].append(name := self.waiting.popleft())
                self._advance(worker, name, BlockTrial.compile, self.compilers)
                if self.plan.kernels:
                    self._advance(worker, name, BlockTrial.compile_kernels, self.ours[:1])

    def _check(self, worker: Worker) -> None:
        for name in list(self.held[worker]):
            with self.checking:
                self._advance(worker, name, BlockTrial.check, self.ours)
            if name in self.held[worker]:
                self.held[worker].remove(name)
        worker.stop()  # The others' checks may need its memory.

    def _advance(self, worker: Worker, name: str, stage: Stage, compilers: Sequence[Compiler]) -> None:
        """What fails is given up, unless memory ran short. A lost worker's other blocks start again."""
        measurement, lists_kernels = self.measurements[name], stage in _KERNEL_STAGES
        for compiler in compilers:
            figures, shared = measurement.compilers[compiler.label], measurement.block
            assert shared is not None
            if name not in self.held[worker] or self.is_stopping:
                return
            if figures.failure or (lists_kernels and shared.kernels_failure):
                continue
            task = worker.run(Task(name, self.specs[name], stage, compiler, figures, shared))
            if "out of memory" in (task.failure or "") and name not in self.crowded_out:
                self.crowded_out.add(name)
                task.failure = None
                self.held[worker].remove(name)
                self.waiting.append(name)
            measurement.compilers[compiler.label], measurement.block = task.figures, task.shared
            if lists_kernels:
                task.shared.kernels_failure = task.failure
            else:
                task.figures.failure = task.failure
            if task.is_fatal:
                self.announce(f"{name} with {compiler.label}: {task.failure or 'out of memory'}")
                self.waiting.extend(self.held[worker])
                self.held[worker].clear()
