"""`aot_compile` and `save_cache_artifacts` bring a compiled function to a process with an empty cache."""

import os
import subprocess
import sys

import pytest
import torch
from support.eager import LOOSE, same

import stepwell
from stepwell.frontend import precompiled

FUNCTION = """
import torch
def function(x, w, total):
    total.add_(x.detach().sum())
    return (x @ w).softmax(0)
def step(run, rows):
    torch.manual_seed(0)
    x, w, total = torch.randn(rows, 4), torch.randn(4, 3, requires_grad=True), torch.zeros(())
    y = run(x, w, total)
    return y, total, *torch.autograd.grad(y[0].sum(), w)
"""
SERVER = """
import torch
from shipped import function, step
torch.compiler.load_cache_artifacts(open("artifacts", "rb").read())
run = torch.compile(function, backend="stepwell")
import stepwell.backends.compile.driver as driver
driver.build_module = None  # Nothing may be compiled.
torch.testing.assert_close(step(run, 5), step(function, 5))
loaded = torch.compiler.load_compiled_function(open("function", "rb"))
torch.testing.assert_close(step(loaded, 9), step(function, 9))
"""


def aot_compiled(function, *args, **settings):
    torch.compiler.reset()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(function, backend="stepwell", fullgraph=True, **settings).aot_compile((args, {}))


def test_a_new_process_compiles_nothing(tmp_path, monkeypatch):
    (tmp_path / "shipped.py").write_text(FUNCTION)
    monkeypatch.syspath_prepend(tmp_path)
    from shipped import function, step

    torch.compiler.reset()
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        step(torch.compile(function, backend="stepwell"), 5)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    arguments = torch.randn(7, 4), torch.randn(4, 3, requires_grad=True), torch.zeros(())
    aot_compiled(function, *arguments, dynamic=True).save_compiled_function(str(tmp_path / "function"))
    empty = {
        "STEPWELL_CACHE_DIR": str(tmp_path / "ours"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torchs"),
    }
    server = subprocess.run(
        [sys.executable, "-c", SERVER], cwd=tmp_path, env=os.environ | empty, capture_output=True, text=True
    )
    assert server.returncode == 0, server.stderr


def add_into(x, y):
    return x.add_(y.flip(0)) * 2


def test_inputs_that_overlap_in_a_new_way_are_refused():
    run, x = aot_compiled(add_into, torch.ones(4), torch.ones(4)), torch.randn(6)
    same(run(x[:4].clone(), x[2:]), add_into(x[:4].clone(), x[2:]), **LOOSE)
    with pytest.raises(stepwell.StepwellError, match="pass clones"):
        run(x[:4], x[2:])


def test_another_version_is_refused(tmp_path, monkeypatch):
    aot_compiled(add_into, torch.ones(4), torch.ones(4)).save_compiled_function(str(tmp_path / "f"))
    monkeypatch.setattr(precompiled, "compiler_version", lambda: "another")
    with pytest.raises(stepwell.StepwellError, match="another version"), (tmp_path / "f").open("rb") as file:
        torch.compiler.load_compiled_function(file)
