"""Ctrl-C, a dead worker and a dead parent each leave no worker behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from support.backends import compiled

from stepwell import StepwellError
from stepwell.backends.cache import Section
from stepwell.backends.compile import workers
from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.tile.ops import For


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    workers.stop()
    monkeypatch.setattr(workers, "FEWEST_JOBS", 2)
    monkeypatch.setattr(workers, "_count", lambda: 2)
    yield
    workers.stop()


def workers_of(pid=None):
    """loky's tracker of semaphores is a child too, but does no work."""
    children = [child for child in psutil.Process(pid).children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "LokyProcess" in " ".join(child.cmdline())]


def results_of(*jobs):
    found = {}
    workers.run_all(dict(enumerate(jobs)), found.__setitem__)
    return [found[n] for n in range(len(jobs))]


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_worker_that_dies_is_replaced(tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "second try"

    assert results_of(partial(abs, -1), die_once) == [1, "second try"]


def test_a_fault_in_the_ir_comes_back_from_a_worker_as_itself():
    text = (Path(__file__).parents[2] / "dialects/cpu/prefetch.sw").read_text()

    def fail():
        parse_module(text).find(For)[0].require(False, "is broken")

    with pytest.raises(IRError, match="is broken"):
        results_of(fail, partial(abs, -1))


def test_a_job_that_always_kills_its_worker_is_an_error():
    with pytest.raises(StepwellError, match="a worker process died"):
        results_of(partial(os._exit, 1), partial(time.sleep, 600))
    assert workers_of() == []
    assert results_of(partial(abs, -1), partial(abs, -2)) == [1, 2]


def test_ctrl_c_in_a_compile_leaves_the_function_usable(folder, monkeypatch):
    def function(x):
        return x.sum(0), x.cumsum(1), x.t() @ x

    def press_ctrl_c(*_):
        for process in (*workers_of(), psutil.Process()):
            interrupted.append(process)
            process.send_signal(signal.SIGINT)

    run, x, interrupted = compiled(function), torch.ones(30, 20), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts without it.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Section, "write", press_ctrl_c)
        run(x)
    assert (len(interrupted), workers_of()) == (3, [])
    torch.testing.assert_close(run(x), function(x))
    assert len(list((folder / "kernels").iterdir())) >= 3


def test_ctrl_c_with_many_jobs_waiting_ends_the_pool_cleanly(monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    crashes, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with pytest.raises(KeyboardInterrupt):
        workers.run_all(dict.fromkeys(range(5000), partial(time.sleep, 0.001)), press_ctrl_c)
    assert (crashes, workers_of()) == ([], [])
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_small_backward_graph_is_compiled_before_it_is_needed(folder, monkeypatch):
    def function(x, w):
        return (x @ w).tanh().cumsum(0)

    def run_now(job, finish):
        run_ahead(job, lambda result: (finish(result), finished.set()))
        assert finished.wait(120)

    run_ahead, finished = workers.run_ahead, threading.Event()
    monkeypatch.setattr(workers, "run_ahead", run_now)
    workers.start(int)
    inputs = [torch.randn(9, 9, requires_grad=True) for _ in range(2)]
    loss = compiled(function)(*inputs).sum()
    before = set((folder / "kernels").iterdir())
    gradients = torch.autograd.grad(loss, inputs)
    assert set((folder / "kernels").iterdir()) == before
    torch.testing.assert_close(gradients, torch.autograd.grad(function(*inputs).sum(), inputs))


def test_busy_workers_leave_when_their_parent_is_killed(tmp_path):
    source = f"""
import pathlib, time
from stepwell.backends.compile import workers
workers._count, started = lambda: 2, pathlib.Path({str(tmp_path / "started")!r})
workers.run_all(dict.fromkeys(range(20), lambda: (started.touch(), time.sleep(600))), print)
"""
    parent = subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.DEVNULL)
    wait_until((tmp_path / "started").exists)
    orphans = workers_of(parent.pid)
    parent.kill()
    parent.wait()
    assert len(orphans) == 2
    wait_until(lambda: not any(map(is_alive, orphans)))


def test_a_child_of_multiprocessing_ends_without_waiting_for_idle_workers():
    source = """
import multiprocessing
from stepwell.backends.compile import workers
workers._count, workers.IDLE_SECONDS = lambda: 2, 3600
jobs = dict.fromkeys(range(20), int)
child = multiprocessing.get_context("fork").Process(target=workers.run_all, args=(jobs, max))
child.start()
child.join(120)
child.kill()
raise SystemExit(child.exitcode != 0)
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
