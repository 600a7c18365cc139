"""`stepwell bench`, on small models."""

import inspect
import re

import pytest
import torch
import transformers as hf

from stepwell.benchmark.steps import Decoding, Training, Workload
from stepwell.benchmark.workloads import WORKLOADS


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
    return Decoding("a small GPT-2", model, {"input_ids": ids, "position_ids": ids}, ids.repeat(1, 4), 32)


@pytest.fixture
def bench(command, monkeypatch):
    def run(**workloads):
        for name, build in workloads.items():
            monkeypatch.setitem(WORKLOADS, name, build)
        return command("bench", *workloads, "--without", "inductor", "--rounds", 1)

    return run


@pytest.mark.parametrize("build", [inference(torch.tanh), training, decoding])
def test_the_table_has_times_a_ratio_the_kernels_and_the_check(bench, build):
    result = bench(small=build)
    assert result.exit_code == 0, result.output
    assert re.search(r"small +eager +[\d.]+ +[\d.]+ +[\d.]+x", result.stdout)
    assert re.search(r"stepwell +[\d.]+ +[\d.]+ +[1-9]\d* +ok \(error", result.stdout)
    assert "inductor" not in result.stdout


def test_a_mismatch_is_shown_and_fails_the_run(bench):
    result = bench(drifting=inference(lambda y: y + 1e-4 * torch.compiler.is_compiling()))
    assert result.exit_code == 1 and "MISMATCH" in result.stdout


def test_a_failure_to_compile_is_shown_and_the_other_workloads_still_run(bench):
    result = bench(unsupported=inference(torch.linalg.eigvalsh), small=inference(torch.relu))
    assert result.exit_code == 1
    assert "FAILED" in result.stdout and "eigh" in result.stdout and "ok (error" in result.stdout


def test_the_workloads_are_listed_in_the_help_and_after_a_wrong_name(command):
    result, help = command("bench", "gpt3"), command("bench", "--help").stdout
    assert result.exit_code == 1 and "'gpt3' is not a workload" in result.stderr
    assert all(name in result.stderr and name in help for name in WORKLOADS)


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_builds_with_inputs_that_its_model_takes(name):
    with torch.device("meta"):
        workload = WORKLOADS[name]("meta")
    assert workload.inputs.keys() <= inspect.signature(workload.model.forward).parameters.keys()
