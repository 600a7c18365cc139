"""A process that holds some blocks' trials, and that a crash, a trap or a hang may end."""

import logging
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.cli.benchmark.blocks.trial import BlockTrial
from stepwell.cli.benchmark.results import BlockFigures, Compiler, Figures, describe_failure
from stepwell.cli.benchmark.time_limit import overdue, time_limit
from stepwell.dialects.core.errors import StepwellError

Stage = Callable[[BlockTrial, Compiler, Figures, BlockFigures], None]

EXIT_SECONDS = 5


@dataclass
class Task:
    """One stage of one block under one compiler. It comes back with what it measured, or with a failure."""

    name: str
    spec: Spec
    stage: Stage
    compiler: Compiler
    figures: Figures
    shared: BlockFigures
    failure: str | None = None
    is_fatal: bool = False
    """Whether the worker is lost, with all that it had compiled."""

    @property
    def doing(self) -> str:
        return f"the stage {self.stage.__name__!r}"


class LocalWorker:
    """Runs tasks in this process."""

    def __init__(self, device: str, rounds: int, timeout: int) -> None:
        self.device, self.rounds, self.timeout = device, rounds, timeout
        self.trials: dict[str, BlockTrial] = {}

    def run(self, task: Task) -> Task:
        try:
            with time_limit(self.timeout, task.doing):
                if task.name not in self.trials:
                    self.trials[task.name] = BlockTrial(task.spec, self.device, self.rounds)
                task.stage(self.trials[task.name], task.compiler, task.figures, task.shared)
        except Exception as error:
            task.failure = describe_failure(error)
        try:
            torch.get_device_module(self.device).synchronize()
            if task.name in self.trials:
                self.trials[task.name].free_memory()
        except Exception as error:  # After a trap, every call of CUDA in the process fails.
            task.failure, task.is_fatal = task.failure or describe_failure(error), True
        return task

    def stop(self, patience: float = 0) -> None:
        self.trials.clear()


def _serve(connection: Connection, device: str, rounds: int) -> None:
    logging.getLogger("stepwell").setLevel(logging.ERROR)  # The results list the fallbacks.
    worker = LocalWorker(device, rounds, timeout=0)
    connection.send(None)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(worker.run(connection.recv()))


class ProcessWorker:
    """Runs tasks in a process of its own, which it starts when it needs one."""

    def __init__(self, device: str, rounds: int, timeout: int) -> None:
        self.device, self.rounds, self.timeout = device, rounds, timeout
        self.process: multiprocessing.process.BaseProcess | None = None

    def _start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.connection, theirs = spawn.Pipe()
        process = spawn.Process(target=_serve, args=(theirs, self.device, self.rounds), daemon=True)
        process.start()
        self.process = process
        theirs.close()
        try:
            self.connection.recv()  # Importing torch is no part of a task's time.
        except EOFError:
            raise StepwellError("a worker died as it started; try fewer --jobs") from None

    def run(self, task: Task) -> Task:
        if not self.process:
            self._start()
        try:
            self.connection.send(task)
            if self.connection.poll(self.timeout):
                task = self.connection.recv()
            else:
                task.failure, task.is_fatal = overdue(self.timeout, task.doing), True
        except (EOFError, OSError):
            task.failure, task.is_fatal = f"its process died in {task.doing}", True
        if task.is_fatal:
            self.stop(patience=0)
        return task

    def stop(self, patience: float = EXIT_SECONDS) -> None:
        """An idle process exits when its pipe closes, and cleans up after itself."""
        if process := self.process:
            self.process = None
            self.connection.close()
            process.join(patience)
            process.kill()
            process.join()
