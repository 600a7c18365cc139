"""The cache of kernels on disk."""

import pytest
import torch
from support.backends import compiled

from stepwell.backends.llvm import machine


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The kernels that LLVM is asked to compile, starting from an empty cache."""
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    seen, compile_kernel = [], machine.compile_kernel
    monkeypatch.setattr(machine, "compile_kernel", lambda text: seen.append(text) or compile_kernel(text))
    return seen


def run(function, *shape):
    x = torch.randn(shape)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_the_same_work_compiles_once_whatever_it_is_called(compilations):
    run(lambda x: x.sin() * 2, 40)
    run(lambda other: other.sin().mul(2), 40)
    assert len(compilations) == 1
    run(lambda x: x.sin() * 3, 40)
    run(lambda x: x.sin() * 2, 41)
    assert len(compilations) == 3


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-9], lambda entry: entry[:200] + b"\xff" + entry[201:], lambda _: b""]
)
def test_a_damaged_entry_is_compiled_again(compilations, tmp_path, damage):
    run(torch.sin, 40)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    run(torch.sin, 40)
    run(torch.sin, 40)
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_gives_one_warning(compilations, tmp_path, caplog):
    (tmp_path / "kernels").write_text("a file, where the folder should be")
    run(torch.sin, 40)
    run(torch.cos, 40)
    assert caplog.text.count("kernels are not cached") == 1
