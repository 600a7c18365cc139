"""Worker processes, which LLVM needs to use several cores: llvmlite holds one lock for a whole process.

They are loky's, and so neither fork this process nor import the user's script.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from stepwell.dialects.core.errors import StepwellError

Name = TypeVar("Name")
Result = TypeVar("Result")

FEWEST_JOBS = 12
"""With fewer, starting worker processes costs more than it saves."""
MOST_WORKERS = 16
IDLE_SECONDS = 120
ATTEMPTS = 2


def _serve(parent: int) -> None:
    """Ctrl-C reaches every process of a terminal, and only the parent should act on it."""

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _count() -> int:
    """A daemon, such as a DataLoader's worker, may have no children."""
    return 1 if multiprocessing.current_process().daemon else min(int(joblib.cpu_count()), MOST_WORKERS)


@cache
def _pool(owner: int) -> Any:
    """A forked child cannot use its parent's pool, so each process has its own."""
    # A child of multiprocessing waits for its own children before loky's exit handler would stop them.
    multiprocessing.util.Finalize(None, stop, exitpriority=100)
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return ProcessPoolExecutor(
        _count(), timeout=IDLE_SECONDS, initializer=_serve, initargs=(owner,), env=one_thread
    )


def stop() -> None:
    """Kills the workers. The next jobs start new ones."""
    if _are_started():
        pool = _pool(os.getpid())
        _pool.cache_clear()
        # Killing forgets the waiting jobs but not their numbers, and loky's thread dies looking one up.
        with pool._work_ids.mutex:
            pool._work_ids.queue.clear()
        pool.shutdown(kill_workers=True)


def _are_started() -> bool:
    return _pool.cache_info().currsize > 0


def start(prepare: Callable[[], object]) -> None:
    """Lets the workers get ready on spare cores, ahead of their first jobs."""
    if _count() > 1 and not _are_started():
        for _ in range(_count()):
            _pool(os.getpid()).submit(prepare)


def run_ahead(job: Callable[[], Result], finish: Callable[[Result], None]) -> None:
    """For work that may be needed later, if there are workers. Should it fail, it will fail again then."""

    def ended(future: Future[Result]) -> None:
        if not future.cancelled() and not future.exception():
            finish(future.result())

    if _are_started():
        with suppress(BrokenProcessPool):
            _pool(os.getpid()).submit(job).add_done_callback(ended)


def run_all(jobs: Mapping[Name, Callable[[], Result]], finish: Callable[[Name, Result], None]) -> None:
    """Starts the jobs in order, and hands each result to `finish` as it comes. Jobs must pickle."""
    if len(jobs) < (2 if _are_started() else FEWEST_JOBS) or _count() == 1:
        for name, job in jobs.items():
            finish(name, job())
        return
    unfinished = dict(jobs)
    for _ in range(ATTEMPTS):
        try:
            futures = {_pool(os.getpid()).submit(job): name for name, job in unfinished.items()}
            for future in as_completed(futures):
                finish(futures[future], future.result())
                del unfinished[futures[future]]
            return
        except BrokenProcessPool as error:
            stop()
            death = error
        except BaseException:
            stop()
            raise
    raise StepwellError(
        "a worker process died while compiling, and so did one that replaced it. If memory is short, "
        "set LOKY_MAX_CPU_COUNT to allow fewer workers; with 1, this process compiles by itself"
    ) from death
