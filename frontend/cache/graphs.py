"""Whole graphs on disk, so that a new process skips AOTAutograd and our passes.

There are two kinds of entry. What tracing gave is found by the fingerprint of Dynamo's graph. A host
program is found by the text of its graph, so it also serves graphs that have to be traced every time. It
comes with the keys of its kernels, whose text takes longer to parse than their code takes to load.
"""

import json
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import fx

from stepwell.backends.cache import GRAPHS
from stepwell.backends.compile.driver import Executable, capability_of, load_module
from stepwell.backends.compile.kernels import cached_kernels, circumstances, kernel_keys
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_module, parse_unverified
from stepwell.dialects.core.printer import print_ops
from stepwell.dialects.host.ops import Program
from stepwell.frontend.cache.fingerprint import Uncacheable, fingerprint, machine
from stepwell.frontend.cache.variants import Variant, float32_products
from stepwell.frontend.diagnostics.watchers import WATCHERS
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.options import Options
from stepwell.internals.boundary import Assumptions, Boundary
from stepwell.internals.floats import Restart, constant_floats, restart_with_constants
from stepwell.internals.symbols import SizeGuards
from stepwell.internals.tracing import is_plain_call
from stepwell.lowering import extensions
from stepwell.lowering.settings import Settings

log = logging.getLogger("stepwell.cache")


def is_usable() -> bool:
    """Not while anyone wants to see the passes run, or has added to them."""
    return not (WATCHERS or extensions.in_use() or os.environ.get("STEPWELL_DUMP"))


class Portable:
    """An imported graph that can be pickled, and compiled more than once. It is parsed only if need be."""

    def __init__(self, imported: Imported) -> None:
        self.text = print_ops(imported.module, with_sources=True)
        self.outline = replace(imported, module=Module())
        self.follows_flags = bool(float32_products(imported))
        self._unused = [imported]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unused": []}

    def take(self) -> Imported:
        return self._unused.pop() if self._unused else replace(self.outline, module=parse_module(self.text))


@dataclass(frozen=True)
class Tracing:
    boundary: Boundary
    assumptions: Assumptions
    graphs: dict[str, Portable]
    guards: str
    """What the graphs take for granted about symbolic sizes."""


def _as_text(record: Options | Settings) -> str:
    return json.dumps(asdict(record), sort_keys=True, default=lambda names: sorted(map(str, names)))


class TracingEntry:
    """The cache's entry for one graph of Dynamo's. Make it before anything changes that graph."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self.key, self.guards = "", SizeGuards(graph)
        try:
            if is_plain_call(graph, inputs):
                self.key = GRAPHS.key_of("tracing", _as_text(options), *fingerprint(graph, inputs))
        except Uncacheable as reason:
            log.info("A graph is traced every time, as %s", reason)

    def read(self) -> Tracing | None:
        """Does to Dynamo what tracing would have done: gives it guards, or has it start again."""
        entry = self.key and GRAPHS.read(self.key)
        match pickle.loads(entry) if entry else None:
            case set() as floats:
                restart_with_constants(floats)
            case Tracing() as tracing if self.guards.install(tracing.guards):
                return tracing
        return None

    @contextmanager
    def noting_restarts(self) -> Iterator[None]:
        try:
            yield
        except Restart:
            if self.key:
                GRAPHS.write(self.key, pickle.dumps(constant_floats()))
            raise

    def write(
        self, boundary: Boundary, assumptions: Assumptions, graphs: dict[str, Callable[[], Portable]]
    ) -> None:
        if not self.key:
            return
        try:
            if (guards := self.guards.expression()) is None:
                raise Uncacheable("it relies on a number that is not among its inputs")
            if not all(view.can_be_pickled for view in boundary.views):
                raise Uncacheable("torch cannot store how one of its outputs is a view")
            tracing = Tracing(boundary, assumptions, {kind: make() for kind, make in graphs.items()}, guards)
            constants = (x for graph in tracing.graphs.values() for x in graph.outline.convention.constants)
            if any(type(constant) is not torch.Tensor for constant in constants):
                raise Uncacheable("it holds a Python object")
            GRAPHS.write(self.key, pickle.dumps(tracing))
        except Exception as error:  # What is wrong with a backward graph is raised if it is ever needed.
            log.info("A graph is traced every time, as it cannot be stored: %s", error)


def cached_program(
    graph: Portable,
    variant: Variant,
    settings: Settings,
    compile_graph: Callable[[Imported, Settings], Executable],
) -> tuple[Module, Executable]:
    """A module that has the host program, and what runs it."""
    device = torch.device(settings.device)
    hardware = machine(), circumstances(settings, capability_of(device))
    key = GRAPHS.key_of("program", graph.text, repr(variant), _as_text(settings), *hardware)
    if entry := GRAPHS.read(key):
        text, keys = json.loads(entry)
        if len(binaries := cached_kernels(keys)) == len(keys):
            module = parse_unverified(text)
            return module, load_module(module, binaries, device)
    imported = variant.applied_to(graph.take())
    executable, module = compile_graph(imported, settings), imported.module
    text = print_ops(module.find(Program), with_sources=True)
    GRAPHS.write(key, json.dumps((text, kernel_keys(module, settings, capability_of(device)))).encode())
    return module, executable
