"""Ways to compile in tests."""

import pytest
import torch

from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.verifier import verify
from stepwell.dialects.graph.interpreter import interpret
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Observer

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
"""The devices that this machine can test."""

on_each_device = pytest.mark.parametrize("device", DEVICES)


def interpret_imported(imported, settings):
    """Runs the graph passes, and then the reference interpreter on what the module's text parses to."""
    verify(imported.module)
    Pipeline(settings, Observer()).run_level(imported.module, "graph")
    func = parse_module(str(imported.module)).last
    return lambda sizes, inputs: interpret(func, sizes, inputs)


class Interpreted:
    """A stand-in for `torch.compile` that stops at the graph dialect, and keeps the graphs."""

    def __init__(self, fallback="error"):
        self.graphs = []
        self._backend = make_backend(Options(fallback=fallback), self._compile_graph)

    def __call__(self, function, **settings):
        torch.compiler.reset()
        return torch.compile(function, backend=self._backend, **settings)

    def ops(self, kind):
        return [op for graph in self.graphs for op in graph.module.find(kind)]

    def _compile_graph(self, imported, settings):
        self.graphs.append(imported)
        return interpret_imported(imported, settings)


def compiled(function, fallback="error", **settings):
    """`torch.compile` as users call it."""
    torch.compiler.reset()
    return torch.compile(function, backend="stepwell", options={"fallback": fallback}, **settings)
