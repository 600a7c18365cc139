"""A stand-in for the CUDA driver, so that all the host's code for a GPU runs without one."""

import contextlib
import ctypes
import gc
import itertools
from types import SimpleNamespace

import networkx as nx
import numpy as np
import torch

import stepwell
from stepwell.backends.compile import kernels
from stepwell.backends.compile.driver import build_module, load_module
from stepwell.backends.cuda import driver, runtime
from stepwell.backends.runtime.interpreted import run_kernel
from stepwell.dialects.core.arrays import NUMPY
from stepwell.dialects.core.index import evaluate
from stepwell.internals.tensors import ALLOCATORS
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Settings

PRIMARY, GREEN = 100, 200


def word(address, offset=0, type=ctypes.c_uint64):
    return type.from_address(address + offset)


class Driver:
    """Each method is one of the C functions. Modules and functions take the handle of their context."""

    def __init__(self):
        self.version, self.context, self.handles = 13000, PRIMARY, itertools.count(1000)
        self.dependent, self.functions, self.edges, self.replays = [], [], [], 0

    def library(self):
        def native(method):
            words = [ctypes.c_void_p] * (method.__code__.co_argcount - 1)
            callback = ctypes.CFUNCTYPE(ctypes.c_int, *words)(lambda *given: method(*given) or 0)
            return ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))  # untyped, as in a CDLL

        library = SimpleNamespace(**{n: native(getattr(self, n)) for n in dir(self) if n.startswith("cu")})
        if self.version < 12030:
            del library.cuGraphAddDependencies_v2
        return library

    def cuDriverGetVersion(self, out):
        word(out, type=ctypes.c_int).value = self.version

    def cuDevicePrimaryCtxRetain(self, out, device):
        word(out).value = PRIMARY

    def cuCtxGetCurrent(self, out):
        word(out).value = self.context

    def cuCtxSetCurrent(self, context):
        self.context = context

    def cuCtxGetId(self, context, out):
        word(out).value = context

    def cuModuleLoadData(self, out, cubin):
        word(out).value = self.context

    def cuModuleGetFunction(self, out, module, name):
        word(out).value = module

    def cuLaunchKernelEx(self, configuration, function, parameters, extra):
        self.functions.append(function)
        self.dependent.append(word(configuration, 48, ctypes.c_uint32).value == 1)

    def cuGraphCreate(self, out, flags):
        word(out).value = next(self.handles)

    def cuGraphAddKernelNode_v2(self, out, graph, dependencies, count, description):
        word(out).value = next(self.handles)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        word(out).value = next(self.handles)

    def cuGraphAddDependencies(self, graph, earlier, later, count):
        self.edges.append("plain")

    def cuGraphAddDependencies_v2(self, graph, earlier, later, edge, count):
        self.edges.append("programmatic")

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1

    def cuMemcpyDtoHAsync_v2(self, destination, source, count, stream):
        ctypes.memmove(destination, source, count)

    def cuGraphDestroy(self, graph): ...

    cuGraphExecDestroy = cuModuleUnload = cuStreamSynchronize = cuGraphDestroy

    def cuFuncSetAttribute(self, function, attribute, value): ...

    cuGraphExecKernelNodeSetParams_v2 = cuTensorMapEncodeTiled = cuFuncSetAttribute


class EmulatingDriver(Driver):
    """It runs each launch in the emulator, with the CPU's memory as the device's."""

    def __init__(self):
        super().__init__()
        self.kernels, self.loaded, self.graphs, self.launches = {}, {}, {}, 0
        self.order = nx.DiGraph()

    def keep_kernels(self, monkeypatch):
        """The emulator cannot read cubins, so it keeps each kernel as it is sent to be compiled."""
        sources = kernels._sources

        def noting(module, settings):
            found = sources(module, settings)
            for text in found.values():
                Pipeline(settings).to_tiles(lowered := stepwell.parse(text))
                self.kernels[lowered.first.label] = lowered.first
            return found

        monkeypatch.setattr(kernels, "_sources", noting)

    def compile(self, imported, settings):
        """For `make_backend`. It takes a graph that was traced on the CPU down the whole way for a GPU."""
        binaries = build_module(imported.module, Settings("sm_90"), (9, 0))
        return load_module(imported.module, binaries, torch.device("cuda:0"))

    def _launch(self, function, parameters):
        kernel = self.loaded[function]
        count = len(kernel.sizes) + len(kernel.body.arguments)
        return kernel, [word(word(parameters, 8 * n).value).value for n in range(count)]

    def _run(self, kernel, words):
        sizes, memory = dict(zip(kernel.sizes, words, strict=False)), []
        for buffer, address in zip(kernel.body.arguments, words[len(sizes) :], strict=True):
            length = evaluate(buffer.tensor.span, sizes) * buffer.dtype.bytes
            memory.append(np.frombuffer((ctypes.c_char * length).from_address(address), NUMPY[buffer.dtype]))
        run_kernel(kernel, list(sizes.values()), memory)

    def cuModuleGetFunction(self, out, module, name):
        word(out).value = handle = next(self.handles)
        self.loaded[handle] = self.kernels[ctypes.string_at(name).decode()]

    def cuLaunchKernelEx(self, configuration, function, parameters, extra):
        self.launches += 1
        self._run(*self._launch(function, parameters))

    def cuGraphAddKernelNode_v2(self, out, graph, dependencies, count, description):
        word(out).value = node = next(self.handles)
        self.cuGraphExecKernelNodeSetParams_v2(graph, node, description)

    def cuGraphExecKernelNodeSetParams_v2(self, graph, node, description):
        launch = self._launch(word(description).value, word(description, 40).value)
        self.graphs.setdefault(graph, {})[node] = launch

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        word(out).value = graph

    def cuGraphAddDependencies(self, graph, earlier, later, count):
        self.order.add_edge(word(earlier).value, word(later).value)

    def cuGraphAddDependencies_v2(self, graph, earlier, later, edge, count):
        self.cuGraphAddDependencies(graph, earlier, later, count)

    def cuGraphLaunch(self, graph, stream):
        """The latest node that may run does, so that a missing edge shows."""
        self.replays += 1
        nodes = self.graphs.get(graph, {})
        self.order.add_nodes_from(nodes)
        for node in nx.lexicographical_topological_sort(self.order.subgraph(nodes), key=lambda node: -node):
            self._run(*nodes[node])


def install(stand_in, monkeypatch):
    """All but the library itself, which depends on the version that a test chooses."""
    monkeypatch.setattr(runtime, "current_stream", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("_primary_context", "_load"):
        monkeypatch.setattr(runtime, name, getattr(runtime, name).__wrapped__)
    return stand_in


@contextlib.contextmanager
def emulated_gpu(monkeypatch):
    stand_in = install(EmulatingDriver(), monkeypatch)
    stand_in.keep_kernels(monkeypatch)
    library = stand_in.library()
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(runtime, "_allocate", ALLOCATORS["cpu"])
    monkeypatch.setitem(ALLOCATORS, "cuda", ALLOCATORS["cpu"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    yield stand_in
    torch.compiler.reset()
    gc.collect()  # The graphs go while the stand-in is still there.
