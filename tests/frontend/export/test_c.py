"""Exported models, linked by a C compiler and called with no help from Python or torch."""

import ctypes
import runpy
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from itertools import groupby
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import tiny_models
from support.backends import DEVICES
from support.c_models import STRICT, CModel, cc, shared_library
from support.eager import EXACT, LOOSE, same
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import stepwell
from stepwell.backends.c.status import Status
from stepwell.cli import app

EXAMPLE = Path(__file__).parents[3] / "examples" / "c"


@pytest.fixture
def build(tmp_path, stand_in_gpu):
    def build(model, args, shapes=None, target="cpu"):
        stepwell.export(model, args, path := tmp_path / "model.stepwell", None, shapes, target)
        stepwell.export_c(path)
        return CModel(tmp_path, None if target == "cpu" else stand_in_gpu)

    return build


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 8), nn.Linear(8, 8)
        self.layer.weight.data = self.layer.weight.data.t()

    def forward(self, ids, total):
        x = self.layer(self.table(ids)).softmax(0).atan()
        (x,) = torch.while_loop(lambda x: x.max() > 0.01, lambda x: (x.cumsum(1) / 20,), (x,))
        x = torch.cond(ids[0] > 4, lambda: x * 100, lambda: x.flip(0) * -100)
        return {"columns": x.t(), "*/ total": total.add_(x.sum(0))[1:], "count": 2 * ids.shape[0]}


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@torch.no_grad()
def test_results_are_eagers_and_lie_in_the_callers_memory(build, target):
    model, shapes = Network(), ({0: 2 * Dim("half", min=2, max=20) + 1}, None)
    built = build(model, (torch.arange(5), torch.zeros(8)), shapes, target)
    for ids in (torch.tensor([8, 1, 3, 3, 0]), torch.arange(7)):
        totals, outputs = torch.ones(2, 8), (torch.empty(8, len(ids)), torch.empty(7))
        assert built.run([len(ids)], ids, totals[0], *outputs) == 0
        *tensors, count = model(ids, totals[1]).values()
        same([*outputs, totals[0]], [*tensors, totals[1]], **LOOSE)
        assert built.plan(len(ids))[5:11] == [32 * len(ids), 8, len(ids), 28, 7, count]


def test_results_that_share_memory_in_eager_each_get_their_own(build):
    def function(x):
        y = x.sin()
        return y.t(), y.t(), y @ y.t(), x

    x, outputs = torch.randn(3, 4), [torch.zeros(shape) for shape in ((4, 3), (4, 3), (3, 3), (3, 4))]
    assert build(function, (x,)).run([], x, *outputs) == 0
    same(outputs, function(x), **LOOSE)


def lookup(x, ids):
    return x[ids].cumsum(0).softmax(0)


def test_each_mistake_has_its_status_and_spoils_nothing(build):
    x, ids, out = torch.randn(6), torch.tensor([1, 2, 0, 3]), torch.empty(4)
    built = build(lookup, (x, ids), (None, {0: 2 * Dim("half", max=4)}))
    assert [built.run([n], x, ids, out) for n in (-2, 3, 10, 1 << 62)] == [Status.BAD_SIZES] * 4
    assert built.run([4], x, None, out) == Status.NULL_POINTER
    assert built.run([4], torch.randn(7)[1:], ids, out) == Status.MISALIGNED
    assert built.run([4], x, ids, x) == Status.OVERLAP
    assert built.run([4], x, ids, out, short_by=1) == Status.SMALL_WORKSPACE
    assert built.run([4], x, ids + 3, out) == Status.INDEX
    assert built.run([4], x, ids, out) == Status.OK
    same(out, lookup(x, ids), **LOOSE)
    built.library.model_close(built.code)
    assert built.run([4], x, ids, out) == Status.NOT_OPEN


def test_two_threads_call_at_once(build):
    def function(x):
        return (x @ x).clamp(-2, 2).cumsum(0) @ x

    built = build(function, (torch.ones(200, 200),))

    def work(x):
        for _ in range(20):
            out = torch.empty(200, 200)
            assert built.run([], x, out) == 0
            same(out, function(x), **EXACT)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, torch.randint(-1, 2, (2, 200, 200)).float()))


@torch.no_grad()
def test_a_size_of_one_has_its_own_program_and_buffers_are_updated(build):
    class Forking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return self.calls.add_(1) * (-x if x.shape[0] == 1 else x.cumsum(0))

    built, model = build(Forking(), (torch.ones(4),), ({0: Dim("n")},)), Forking()
    for x in map(torch.randn, (3, 1, 5)):
        out = torch.empty(len(x))
        assert built.run([len(x)], x, out) == 0
        same(out, model(x), **LOOSE)


def test_an_old_driver_is_refused(build, stand_in_gpu):
    built, stand_in_gpu.version = build(lambda x: x.sin(), (torch.ones(4),), target="sm_90"), 12020
    assert built.library.model_open(built.code) == Status.WRONG_MACHINE


@pytest.mark.parametrize(
    ("function", "output", "message"),
    [
        (torch.linalg.matrix_exp, "model", r"leaves aten\.linalg_matrix_exp\.default to ATen"),
        (torch.rand_like, "model", "draws random numbers"),
        (torch.sin, "my model", "no identifier"),
        (torch.sin, "missing/model", "folder is missing"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, function, output, message):
    stepwell.export(lambda x: function(x), (torch.ones(2, 2),), path := tmp_path / "f.stepwell")
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.export_c(path, tmp_path / output)
    assert list(tmp_path.iterdir()) == [path]


def test_the_command_writes_models_that_link_together(tmp_path):
    stepwell.export(lambda x: x.sin(), (torch.ones(2),), path := tmp_path / "f.stepwell")
    for name in "ab":
        assert CliRunner().invoke(app, ["export-c", str(path), "-o", str(tmp_path / name)]).exit_code == 0
    library = shared_library(tmp_path, "-include", "a.h", "-include", "b.h", "a.o", "b.o")
    assert library.a_open((ctypes.c_int64 * 1)()) == library.b_open((ctypes.c_int64 * 1)()) == 0


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_the_example_transcribes_as_eager_does(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    config = tiny_models.wav2vec2()[0].config
    config.vocab_size = 32
    model, script = hf.Wav2Vec2ForCTC(config).eval(), runpy.run_path(EXAMPLE / "export_wav2vec2.py")
    script["export"](model, "cpu" if device == "cpu" else "sm_90")
    samples = (torch.randn(1500) * 3000).short()
    with wave.open("speech.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.numpy().tobytes())
    libraries = ["-fopenmp", "-lm"] if device == "cpu" else [f"-I{cuda_headers()}", "-l:libcuda.so.1"]
    cc(*STRICT, "-I.", EXAMPLE / "transcribe.c", "wav2vec2.o", *libraries, "-o", "transcribe", cwd=tmp_path)
    letters = (n for n, _ in groupby(script["Transcriber"](model)(samples).tolist()) if n > 3)
    wanted = "".join(" ETAONIHSRDLUMWCFGYPBVK'XJQZ"[n - 4] for n in letters)
    assert wanted and subprocess.check_output(["./transcribe", "speech.wav"], text=True) == wanted + "\n"


def cuda_headers():
    return (
        next(file for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h").locate().parent
    )
