"""Reports of code that cannot be passed to `inspect`."""

import os
import subprocess
import sys

import pytest
import torch

import stepwell
from stepwell.report.watching import report_at_exit


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def compiled(function, **arguments):
    return torch.compile(function, backend="stepwell", **arguments)


def location(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_training_in_a_block_gives_both_graphs_and_real_results():
    x = torch.linspace(0, 1, 11, requires_grad=True)
    with stepwell.watch() as report:
        compiled(lambda x: x.sin().sum())(x).backward()
    compiled(lambda x: x.tan())(x)
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert report.graphs == ("forward", "backward_1")
    assert "sin" in report.ir("cpu") and "define" in report.ir("llvm") and "tan" not in report.ir("graph")


def test_breaks_recompiles_and_frames_left_in_eager():
    def broken(x):
        y = x + 1
        print(end="")
        return y

    def looping(x):
        for _ in range(2):
            if x.sum() > 0:
                x = -x
        return x

    with stepwell.watch() as report:
        for size in (3, 4):
            compiled(broken, dynamic=False)(torch.ones(size))
        compiled(looping)(torch.ones(3))
    (graph_break,), (recompile, *_), (frame,) = report.graph_breaks, report.recompiles, report.eager_frames
    assert graph_break.source == location(broken, 2) and "print" in graph_break.reason
    assert recompile.source == location(broken) and "expected 3, actual 4" in recompile.reason
    assert frame.source == location(looping, 2) and "looping: Data-dependent" in frame.reason
    assert all(title in str(report) for title in ("Graph breaks", "Recompiles", "Frames left in eager"))


def test_a_frame_past_the_recompile_limit_is_named():
    def picky(x, word):
        return x + len(word)

    with stepwell.watch() as report, torch._dynamo.config.patch(recompile_limit=1):
        for word in ("a", "b"):
            compiled(picky)(torch.ones(3), word)
    (frame,) = report.eager_frames
    assert frame.source == location(picky) and "limit" in frame.reason


def test_cache_hits(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    for hits in (0, 1):
        torch.compiler.reset()
        with stepwell.watch() as report:
            compiled(lambda x: x.cos())(torch.ones(3))
        assert [kernel.cached for kernel in report.kernels] == [hits]
        assert f"cache hits: {hits} of 1" in str(report)


def test_it_says_when_nothing_was_compiled():
    with stepwell.watch() as report:
        torch.ones(3).sin()
    assert str(report).startswith("Nothing was compiled") and not report.kernels


SCRIPT = """
import torch
function = torch.compile(lambda x: x.cos(), backend="stepwell")
function(torch.ones(3))
"""


def test_the_environment_variable_needs_no_change_to_a_script(tmp_path):
    environment = {**os.environ, "STEPWELL_REPORT": "report.html", "RANK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"(1 graph(s)) is in {tmp_path / 'report.1.html'}" in done.stderr
    assert (tmp_path / "report.1.html").read_text().startswith("<!doctype html>")


@pytest.mark.parametrize("destination", ["1", "report.txt"])
def test_the_report_at_exit_says_when_nothing_was_compiled(destination, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atexit.register", (handlers := []).append)
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    report_at_exit(destination)
    handlers.pop()()
    assert "nothing was compiled" in capsys.readouterr().err.lower()
    with pytest.raises(stepwell.StepwellError, match="STEPWELL_REPORT must be"):
        report_at_exit("missing/report.html")
