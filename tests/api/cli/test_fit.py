"""`stepwell fit`, and the constants that it gave."""

import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stepwell.backends.tuning import timings
from stepwell.backends.tuning.fitting import CYCLES_IN_A_MICROSECOND, Fit
from stepwell.cli import app
from stepwell.dialects.targets.gpu import GPUS
from stepwell.lowering.schedules.gpu.streaming_cost import FITTED

RECORDED = Path(__file__).parents[3] / "benchmarks" / "h100_timings.jsonl.xz"
H100 = GPUS["sm_90"]


@cache
def recorded():
    return timings.read(RECORDED)


def fit(path):
    return CliRunner().invoke(app, ["fit", str(path)])


def test_the_constants_fit_the_recorded_timings():
    assert Fit(recorded(), H100).error(FITTED) < 1.27


def test_a_fit_finds_a_slower_memory():
    some, slower = recorded()[::12], replace(FITTED, loading=2 * FITTED.loading)
    times = Fit(some, H100).estimates(slower) / CYCLES_IN_A_MICROSECOND
    made_up = [
        each._replace(trials=[each.trials[0]._replace(microseconds=time)])
        for each, time in zip(some, times, strict=True)
    ]
    assert Fit(made_up, H100).best().loading == pytest.approx(slower.loading, rel=0.15)


def test_the_command_prints_errors_and_constants(tmp_path):
    kernel, (trial,) = recorded()[0]
    slower = trial._replace(schedule=replace(trial.schedule, warps=1), microseconds=2 * trial.microseconds)
    timings.append(path := tmp_path / "few.jsonl.xz", recorded()[1:9])
    timings.append(path, [timings.Timed(kernel, [trial, slower])])
    done = fit(path)
    assert done.exit_code == 0
    for expected in ("10 timings of 9 kernels", "the preferred schedule takes", "launch: float = "):
        assert expected in done.output


@pytest.mark.parametrize(
    ("contents", "problem"),
    [(b"text", "cannot read"), (lzma.compress(b'{"format": 2}'), "format 2"), (lzma.compress(b""), "has 0")],
)
def test_a_file_that_cannot_be_used(tmp_path, contents, problem):
    (path := tmp_path / "bad.jsonl.xz").write_bytes(contents)
    done = fit(path)
    assert done.exit_code == 1
    assert problem in " ".join(done.output.split())
