"""`stepwell bench`, on small models."""

import contextlib
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import transformers as hf

from stepwell import StepwellError
from stepwell.cli.benchmark import measure
from stepwell.cli.benchmark.choosing import Choice
from stepwell.cli.benchmark.measure import Job, Trial
from stepwell.cli.benchmark.processes import run_wave
from stepwell.cli.benchmark.results import Figures, Measurement, Results
from stepwell.cli.benchmark.steps import ChangingLengths, Decoding, Training, Workload
from stepwell.cli.benchmark.time_limit import time_limit
from stepwell.cli.benchmark.workloads import WORKLOADS
from stepwell.internals.tensors import leaves


class Model(torch.nn.Module):
    def __init__(self, then):
        super().__init__()
        self.linear, self.then = torch.nn.Linear(16, 16), then

    @property
    def device(self):
        return self.linear.weight.device

    def forward(self, x):
        return self.then(self, self.linear(x))


def inference(then):
    return lambda device: Workload(
        "a layer", Model(lambda model, y: [then(y)]).to(device), {"x": torch.randn(16, 16, device=device)}
    )


def training(device):
    def loss(model, y):
        return hf.modeling_outputs.MaskedLMOutput(loss=torch.dropout(y, 0.5, model.training).square().sum())

    return Training(
        "a layer", Model(loss).to(device), {"x": torch.randn(8, 16, device=device)}, autocast=False
    )


def decoding(device):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=32, n_head=2)).to(device).eval()
    ids = torch.tensor([[4]], device=device)
    inputs = {"input_ids": ids, "position_ids": ids}
    return Decoding("a small GPT-2", model, inputs, ids.repeat(1, 4), 32, tokens_per_step=1)


def changing_lengths(device):
    clips = [torch.randn(length, 16) for length in range(2, 30)]
    return ChangingLengths("a layer", Model(lambda model, y: [y]), {"x": clips}, repeats_shapes=False)


@pytest.fixture
def bench(command, monkeypatch):
    def run(**workloads):
        for name, build in workloads.items():
            monkeypatch.setitem(WORKLOADS, name, build)
        return command("bench", *workloads, "--without", "inductor", "--rounds", 1)

    return run


@pytest.mark.parametrize("build", [inference(torch.tanh), training, changing_lengths])
def test_the_table_has_times_a_ratio_the_kernels_and_the_check(bench, build):
    result = bench(small=build)
    assert result.exit_code == 0, result.output
    assert re.search(r"small +eager +[\d.]+ +[\d.]+ +[\d.]+x", result.stdout)
    peak = r"\d+ +" if torch.cuda.is_available() else ""
    assert re.search(rf"stepwell +[\d.]+ +[\d.]+ +{peak}[1-9]\d* +ok \(error", result.stdout)
    assert "inductor" not in result.stdout


def test_decoding_is_also_in_tokens_a_second(bench):
    result = bench(small=decoding)
    milliseconds, rate = map(float, re.search(r"stepwell +([\d.]+) +(\d+) .* ok", result.stdout).groups())
    assert rate == pytest.approx(1000 / milliseconds, rel=0.01, abs=1)


@pytest.mark.parametrize(
    ("build", "verdict"), [(inference(torch.tanh), "ok (error"), (training, "only for inference")]
)
def test_an_export_is_timed(command, monkeypatch, build, verdict):
    monkeypatch.setitem(WORKLOADS, "small", build)
    result = command("bench", "small", "--without", "inductor", "--mode", "export", "--rounds", 1)
    assert "stepwell export" in result.stdout and verdict in result.stdout


def test_a_mismatch_is_shown_and_fails_the_run(bench):
    result = bench(drifting=inference(lambda y: y + (1e-4 if torch.compiler.is_compiling() else 0)))
    assert result.exit_code == 1 and "MISMATCH" in result.stdout


@pytest.mark.parametrize(("later", "verdict"), [(0, "ok (error"), (1, "MISMATCH")])
def test_a_near_miss_is_judged_again_on_perturbed_weights(bench, monkeypatch, later, verdict):
    def build(device):
        def drifting(model, y):
            share = torch.where(model.linear.bias[0] == 0.5, 1, later)
            return [y * (1 + share * (7e-7 if torch.compiler.is_compiling() else 0))]

        model = Model(drifting).to(device)
        model.linear.bias.data[0] = 0.5
        return Workload("a layer", model, {"x": torch.randn(16, 16, device=device)})

    monkeypatch.setattr(measure, "perturbed", Mock(wraps=measure.perturbed))
    assert verdict in bench(small=build).stdout
    assert measure.perturbed.call_count >= 32


def test_a_failure_to_compile_is_shown_and_the_other_workloads_still_run(bench):
    result = bench(unsupported=inference(torch.linalg.eigvalsh), small=inference(torch.relu))
    assert result.exit_code == 1
    assert "FAILED" in result.stdout and "eigh" in result.stdout and "ok (error" in result.stdout


def test_the_workloads_are_listed_in_the_help_and_after_a_wrong_name(command):
    result, help = command("bench", "gpt3"), command("bench", "--help").stdout
    assert result.exit_code == 1 and "'gpt3' is not a workload" in result.stderr
    assert all(name in result.stderr and name in help for name in WORKLOADS)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_builds_with_inputs_that_its_model_takes(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", Mock())  # It is no dependency.
    workload = Choice.parse(f"{name}:batch=3,length=8").build("meta")
    assert workload.inputs.keys() <= inspect.signature(workload.model.forward).parameters.keys()
    assert len(leaves(workload.inputs)[0]) == 3


def test_a_quantized_workload_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(StepwellError, match="pip install torchao"):
        Choice.parse("llama_int8_decode").build("meta")


@pytest.mark.parametrize("name", ["moe_prefill:length=4", "llama_train:batch=1,length=4"])
def test_a_modern_workload_agrees_with_its_float64_copy(name):
    workload = Choice.parse(name).build("cpu")
    steps = (each.make_step(lambda model: model) for each in (workload, workload.in_float64()))
    for got, exact in zip(*(step() for step in steps), strict=True):
        assert exact.dtype == torch.float64 and (got - exact).norm() < 1e-4 * exact.norm()


def test_the_fallbacks_of_a_workload_that_allows_them_are_listed(bench):
    result = bench(small=lambda device: replace(inference(torch.linalg.eigvalsh)(device), fallback="allow"))
    assert result.exit_code == 0 and re.search(r"stepwell left to ATen: \S*eigh", result.stdout)


OWN_MODEL = """
import torch

def build(device, batch=2):
    return torch.nn.Bilinear(4, 4, 3).to(device), tuple(torch.randn(2, batch, 4, device=device))

class Squared(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()

def loss(device):
    return Squared(4, 3), torch.randn(5, 4)

def forgetful(device):
    return torch.nn.ReLU()
"""


def test_a_compiler_that_runs_out_of_time_costs_no_other_figures(command, monkeypatch, tmp_path):
    def stubborn(graph, inputs):
        while True:
            with contextlib.suppress(Exception):
                time.sleep(1)

    monkeypatch.setitem(WORKLOADS, "small", inference(torch.tanh))
    monkeypatch.setattr(measure, "_inductor", lambda *_: partial(torch.compile, backend=stubborn))
    monkeypatch.setattr(measure, "time_limit", partial(limit_the_second_call, itertools.count()))
    result = command("bench", "small", "--timeout", 1, "--rounds", 1, "--json", tmp_path / "a.json")
    assert result.exit_code == 0, result.output
    figures = json.loads((tmp_path / "a.json").read_text())["workloads"]["small"]["compilers"]
    assert figures["inductor"]["failure"] == "the first call took more than 1 s"
    assert figures["stepwell"]["accurate"] and figures["eager"]["step_ms"] > 0


def limit_the_second_call(calls, seconds, doing, ends_process):
    """That is Inductor's. The others must not depend on the machine's speed."""
    return time_limit(seconds if next(calls) == 1 else 0, doing, ends_process)


def test_a_users_model_is_timed_saved_and_drawn(command, tmp_path):
    (script := tmp_path / "my $model$.py").write_text(OWN_MODEL)
    name, files = (
        f"{script}:build:batch=5,dynamic",
        ("--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg"),
    )
    result = command("bench", name, "--without", "inductor", "--rounds", 1, *files)
    assert result.exit_code == 0, result.output
    figures = json.loads((tmp_path / "a.json").read_text())["workloads"][name]["compilers"]
    assert figures["stepwell"]["accurate"] and figures["eager"]["step_ms"] > 0
    assert name in (tmp_path / "a.svg").read_text()
    assert command("bench", tmp_path / "a.json").stdout == result.stdout


def test_a_users_model_trains(command, tmp_path):
    (script := tmp_path / "own.py").write_text(OWN_MODEL)
    name = f"{script}:loss:train"
    result = command("bench", name, "--without", "inductor", "--rounds", 1, "--json", tmp_path / "a.json")
    assert result.exit_code == 0, result.output
    measurement = json.loads((tmp_path / "a.json").read_text())["workloads"][name]
    assert measurement["description"] == "Squared, forward and backward"
    assert measurement["compilers"]["stepwell"]["accurate"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t5:batch=0", "none of batch=N, length=N and dynamic"),
        ("t5:train", "none of batch=N, length=N and dynamic"),
        ("own.py:build:train --without inductor", "must return its loss"),
        ("absent.py:build", "there is no file absent.py"),
        ("own.py", "write own.py:FUNCTION"),
        ("own.py:other --without inductor", "own.py does not define other"),
        ("own.py:forgetful --without inductor", "must return a torch.nn.Module, and its inputs"),
        ("t5 --chart chart.txt", "ends in one of .svg"),
        ("t5 --json nowhere/a.json", "there is no folder nowhere"),
        ("t5 --compare own.py", "own.py is not a file from `stepwell bench --json`"),
        ("absent.json", "cannot read absent.json"),
        ("t5 a.json", "not both"),
    ],
)
def test_a_mistake_is_named(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_MODEL)
    result = command("bench", *arguments.split())
    assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        ({"step_ms": 2.1}, " ok"),
        ({"step_ms": 2.3}, "REGRESSION: slower"),
        ({"peak_bytes": 1200}, "REGRESSION: more memory"),
        ({"accurate": False}, "REGRESSION: fails"),
        ({"step_ms": "2,1"}, "step_ms is '2,1'"),
        ({"step_ms": 10**400}, "step_ms is too large"),
        ({"peak_bytes": -(10**400)}, "peak_bytes is too large"),
    ],
)
def test_only_our_own_regressions_are_flagged(command, tmp_path, ours, message):
    def written(name, encoding, eager, ours):
        compilers = {"eager": eager, "stepwell": {"step_ms": 2, "peak_bytes": 1000, "accurate": True} | ours}
        workloads = {"t5": {"description": "", "compilers": compilers}}
        stored = {"format": 1, "machine": "", "method": "", "workloads": workloads}
        (tmp_path / name).write_text(json.dumps(stored), encoding)
        return tmp_path / name

    old, new = (
        written("old.json", "utf-16", {"step_ms": 5}, {}),
        written("new.json", "utf-8-sig", {"step_ms": 9}, ours),
    )
    result = command("bench", "--compare", old, new)
    assert result.exit_code == (0 if message == " ok" else 1) and message in result.output


def test_deeply_nested_json_is_refused(command, tmp_path):
    (path := tmp_path / "deep.json").write_text("[" * 200_000)
    result = command("bench", path)
    assert result.exit_code == 1 and "nested too deeply" in result.output


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_results_are_printed_in_any_locale(tmp_path, encoding):
    ours = {"stepwell": Figures(step_ms=2, accurate=True)}
    Results("caf\xe9 \ud800", "", {"t5": Measurement("2 \xd7 8", ours)}).save(path := tmp_path / "run.json")
    done = subprocess.run(
        [sys.executable, "-m", "stepwell", "bench", "--compare", path, path],
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert ("caf\\xe9" if encoding == "ascii" else "caf\xe9") in done.stdout.decode(encoding)


def test_a_check_that_ran_out_of_memory_runs_again(monkeypatch):
    checks, usual = [], Trial.check

    def crowded(trial):
        checks.append(trial.job.choice.name)
        if len(checks) == 1:
            raise torch.OutOfMemoryError("others hold it")
        usual(trial)

    monkeypatch.setattr(Trial, "check", crowded)
    for name in ("first", "second"):
        monkeypatch.setitem(WORKLOADS, name, inference(torch.relu))
    jobs = [Job(Choice.parse(name), "stepwell", "", "cpu", 1) for name in ("first", "second")]
    *_, outcomes = run_wave(jobs, in_processes=False, warm=False, announce=lambda stage: None)
    assert checks == ["first", "second", "first"]
    assert [(figures.failure, figures.accurate) for _, figures in outcomes.values()] == [(None, True)] * 2
