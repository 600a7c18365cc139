"""What a segment asks of the CUDA driver. A stand-in takes the calls, so most of this needs no GPU."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

import pytest
import torch
from support.lowered import lower_text

import stepwell
from stepwell.backends.compile.kernels import compile_kernels
from stepwell.backends.cuda import driver, runtime
from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.gpu.ops import TensorMap
from stepwell.dialects.host.memory_planning import segments
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Settings

PRIMARY, GREEN = 100, 200

CHAIN = """stepwell 1
graph.func @f sizes(a, b, c) (%x: f32[a]{1}, %y: f32[b]{1}, %z: f32[c]{1}) {
  %p = neg %x
  %q = abs %y
  %r = exp %z
  %u = graph.materialize %p : f32[a]{1}
  %v = graph.materialize %q : f32[b]{1}
  %w = graph.materialize %r : f32[c]{1}
  return %u, %v, %w
}"""
PRODUCT = """stepwell 1
graph.func @f {sizes} (%a: f16[{rows}, 64]{{64, 1}}, %b: f16[64, 64]{{64, 1}}) {{
  %product = graph.matmul %a, %b
  %rounded = cast %product to f16
  %result = graph.materialize %rounded : f16[{rows}, 64]{{64, 1}}
  return %result
}}"""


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

    def cuGraphDestroy(self, graph): ...

    cuGraphExecDestroy = cuGraphDestroy

    def cuFuncSetAttribute(self, function, attribute, value): ...

    cuGraphExecKernelNodeSetParams_v2 = cuTensorMapEncodeTiled = cuFuncSetAttribute


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(runtime, "current_stream", lambda device: 0)
    monkeypatch.setattr(runtime, "_allocate", lambda *_: torch.empty(16))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for name in ("_primary_context", "_load"):
        monkeypatch.setattr(runtime, name, getattr(runtime, name).__wrapped__)
    return Driver()


@pytest.fixture
def load(fake, monkeypatch):
    """Gives a function that runs the text's only segment on the stand-in, given the sizes."""
    loaded = []

    def load(text):
        library, module, settings = fake.library(), stepwell.parse(text), Settings("sm_90")
        monkeypatch.setattr(driver, "library", lambda: library)
        Pipeline(settings).to_loops(module)
        (segment,) = map(Segment, segments(module.last))
        loaded.append(
            runtime.CudaSegment(segment, compile_kernels(module, settings, (9, 0)), torch.device("cuda:0"))
        )
        tensors = [torch.empty(16) for _ in segment.buffers]
        return lambda *sizes: loaded[-1](sizes, tensors)

    yield load
    loaded.clear()  # The graphs go while the stand-in is still there.


@pytest.mark.parametrize("sizes", [(5, 5, 5), (0, 5, 5), (5, 0, 5), (0, 0, 5)], ids=str)
def test_only_a_kernel_that_follows_one_of_its_segment_is_a_dependent_launch(fake, load, sizes):
    run, followers = load(CHAIN), sizes.count(5) - 1
    run(*sizes)
    assert fake.dependent == [False] + [True] * followers
    run(*sizes)
    assert (fake.edges, fake.replays) == (["programmatic"] * followers, 1)


def test_a_driver_without_programmatic_edges_runs_kernels_one_after_another(fake, load):
    fake.version = 12020
    run = load(CHAIN)
    run(5, 5, 5), run(5, 5, 5)
    assert (fake.dependent, fake.edges, fake.replays) == ([False] * 3, ["plain"] * 2, 1)


def test_a_driver_that_is_too_old_is_named(fake, load):
    fake.version = 11080
    with pytest.raises(stepwell.StepwellError, match=r"supports CUDA 11\.8"):
        load(CHAIN)


@pytest.mark.parametrize("first", [PRIMARY, GREEN])
def test_kernels_run_in_the_callers_context(fake, load, first):
    fake.context = first
    run = load(CHAIN)
    for context in (GREEN, PRIMARY, PRIMARY, GREEN, GREEN, PRIMARY):
        fake.context = context
        run(5, 5, 5)
        assert fake.context == context
    assert (fake.functions, fake.replays) == ([GREEN] * 3 + [PRIMARY] * 3 + [GREEN] * 6, 2)


def test_a_thread_without_a_context_gets_the_primary_one(fake, load):
    run, fake.context = load(CHAIN), 0
    run(5, 5, 5)
    assert (fake.context, fake.functions) == (PRIMARY, [PRIMARY] * 3)


@pytest.mark.parametrize(("rows", "maps"), [(2**30, 3), (2**31 + 512, 1)])
def test_tma_is_left_out_where_its_coordinates_do_not_reach(rows, maps):
    module, _ = lower_text(PRODUCT.format(sizes="", rows=rows))
    assert sum(isinstance(op, TensorMap) for op in module.walk()) == maps


def test_a_symbolic_size_beyond_tmas_coordinates_is_an_error(fake, load):
    with pytest.raises(stepwell.StepwellError, match="TMA can address"):
        load(PRODUCT.format(sizes="sizes(n)", rows="n"))(2**31 + 512)
    assert not fake.functions
