"""`stepwell bench` with processes of its own, and on a whole `generate()`."""

import json
import subprocess
import sys

import transformers as hf
from support.backends import on_each_device

from stepwell.cli.benchmark import workloads
from stepwell.cli.benchmark.blocks.trial import BlockTrial
from stepwell.cli.benchmark.blocks.worker import ProcessWorker, Task
from stepwell.cli.benchmark.choosing import Choice
from stepwell.cli.benchmark.measure import Job
from stepwell.cli.benchmark.processes import run_wave
from stepwell.cli.benchmark.results import BlockFigures, Compiler, Figures

MODELS = """
import contextlib, os, time, torch

def layer(device):
    return torch.nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)

def fatal(device):
    os._exit(9)

class Deaf(torch.nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1)

def deaf(device):
    return Deaf(), torch.randn(4, device=device)
"""


def test_processes_compile_together_and_one_that_dies_costs_only_its_own_figures(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    arguments = (
        "models.py:layer models.py:fatal --jobs 3 --warm --without inductor --rounds 1 --json run.json"
    )
    command = [sys.executable, "-m", "stepwell", "bench", *arguments.split()]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1 and "its process died" in ran.stdout, ran.stderr
    figures = json.loads((tmp_path / "run.json").read_text())["workloads"]["models.py:layer"]["compilers"]
    assert figures["stepwell"]["accurate"] and figures["stepwell"]["warm_first_call_s"] > 0
    assert 0 < figures["stepwell"]["warm_tracing_s"] < figures["stepwell"]["warm_first_call_s"]
    assert figures["eager"]["step_ms"] > 0 and figures["eager"]["warm_first_call_s"] is None


def test_a_first_call_that_no_exception_stops_ends_at_the_time_limit(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    arguments = "models.py:deaf --jobs 1 --timeout 2 --without eager --without inductor"
    command = [sys.executable, "-m", "stepwell", "bench", *arguments.split()]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ran.returncode == 1 and "the first call took more than 2 s" in ran.stdout, ran.stderr


@on_each_device
def test_generation_is_compiled_and_checked(device, monkeypatch):
    def small(device, positions):
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=32, n_head=2)).eval()

    monkeypatch.setattr(workloads, "_gpt2", small)
    job = Job(Choice.parse("gpt2_generate:batch=2,length=4"), "stepwell", "", device, rounds=2)
    *_, outcomes = run_wave([job], in_processes=False, warm=False, announce=print)
    _, figures = outcomes[job]
    assert figures.passed and figures.kernels > 4 and figures.tokens_per_second > 0, figures


STUCK = """
import time
from stepwell.cli.benchmark.blocks.spec import Spec

class Stuck(Spec):
    def build(self, device, seed=0):
        time.sleep(600)
"""


def test_a_block_that_hangs_ends_its_worker_at_the_time_limit(tmp_path, monkeypatch):
    (tmp_path / "stuck_block.py").write_text(STUCK)
    monkeypatch.syspath_prepend(tmp_path)
    from stuck_block import Stuck

    worker, spec = ProcessWorker("cpu", rounds=1, timeout=1), Stuck.parse("softmax", "cpu")
    task = worker.run(Task("", spec, BlockTrial.compile, Compiler("eager", ""), Figures(), BlockFigures()))
    assert task.failure == "the stage 'compile' took more than 1 s"
    assert task.is_fatal and worker.process is None


@on_each_device
def test_an_export_decodes_with_a_static_cache(device, monkeypatch):
    small = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=32, n_head=2)).to(device).eval()
    monkeypatch.setattr(workloads, "_gpt2", lambda device, positions: small)
    job = Job(Choice.parse("gpt2_decode:length=4"), "stepwell", "export", device, 1)
    *_, outcomes = run_wave([job], False, False, print)
    _, figures = outcomes[job]
    assert figures.passed, figures.failure
