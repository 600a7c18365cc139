"""Ways to compile in tests."""

import pytest
import torch

from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.verifier import verify
from stepwell.dialects.graph.interpreter import interpret
from stepwell.dialects.graph.passes import PASSES
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
"""The devices that this machine can test."""

on_each_device = pytest.mark.parametrize("device", DEVICES)


class Interpreted:
    """A stand-in for `torch.compile` that runs graphs in the reference interpreter, and keeps them."""

    def __init__(self, fallback="error", passes=True, reparse=True):
        self.graphs = []
        self._backend = make_backend(Options(fallback=fallback), self._compile_graph)
        self._passes, self._reparse = passes, reparse

    def __call__(self, function, **settings):
        torch.compiler.reset()
        return torch.compile(function, backend=self._backend, **settings)

    def ops(self, kind, graph=-1):
        return self.graphs[graph].module.find(kind)

    def _compile_graph(self, imported, settings):
        module = imported.module
        verify(module)
        if self._passes:
            PASSES.run(module, (), lambda name: verify(module))
        self.graphs.append(imported)
        func = (parse_module(str(module)) if self._reparse else module).first
        return lambda sizes, inputs: interpret(func, sizes, inputs)


def compiled(function, fallback="error", **settings):
    """`torch.compile` as users call it."""
    torch.compiler.reset()
    return torch.compile(function, backend="stepwell", options={"fallback": fallback}, **settings)
