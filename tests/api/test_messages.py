"""The mistakes that a new user is most likely to make each get one message that says what to do."""

import sys

import pytest
import torch

import stepwell
from stepwell.backends.compile.driver import compile_module
from stepwell.lowering.settings import Settings


def test_an_unknown_option():
    compiled = torch.compile(lambda x: x + 1, backend="stepwell", options={"fallbacks": "error"})
    with pytest.raises(
        RuntimeError, match="'fallbacks' is not an option of Stepwell; choose from 'fallback'"
    ):
        compiled(torch.ones(3))


def test_cuda_without_the_extra(monkeypatch):
    module = stepwell.parse(stepwell.inspect(lambda x: x + 1, (torch.ones(3),)).ir("graph"))
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(stepwell.StepwellError, match=r"needs Numba CUDA.*pip install .*\[cu13\]"):
        compile_module(module, Settings("sm_90", "cuda:0"))


def test_an_unsupported_op_when_fallbacks_are_errors():
    def spectrum(x):
        return torch.linalg.eigvalsh(x)

    with pytest.raises(RuntimeError) as raised:
        torch.compile(spectrum, backend="stepwell", options={"fallback": "error"})(torch.eye(3))
    assert f"eigh.default at {__file__}:{spectrum.__code__.co_firstlineno + 1}" in str(raised.value)
    assert "options={'fallback': 'allow'}" in str(raised.value)
