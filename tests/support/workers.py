"""Processes for long sweeps. A crash, a trap or a hang costs one task, and a new process."""

import faulthandler
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from queue import SimpleQueue

SECONDS_FOR_A_TASK = 300
TASKS_FOR_A_PROCESS = 60
"""torch caches something of every graph that it traces, so a process grows and slows down."""


def restart_the_clock():
    """A task of many parts calls this after each, so that only a part that hangs ends it."""
    faulthandler.dump_traceback_later(SECONDS_FOR_A_TASK, exit=True)


def _attempt(task, *arguments):
    logging.disable(logging.CRITICAL)
    faulthandler.enable()
    restart_the_clock()
    try:
        return task(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Workers:
    """Several threads may call `run` at once, and each gets a process to itself."""

    def __init__(self, count):
        self.idle = SimpleQueue()
        for _ in range(count):
            self.idle.put(self._started())

    @staticmethod
    def _started():
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, max_tasks_per_child=TASKS_FOR_A_PROCESS)

    def run(self, task, *arguments):
        worker = self.idle.get()
        try:
            return worker.submit(_attempt, task, *arguments).result()
        except Exception:
            worker.shutdown(wait=False)
            worker = self._started()
            raise
        finally:
            self.idle.put(worker)
