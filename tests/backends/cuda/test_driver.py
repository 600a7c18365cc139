"""What a segment asks of the CUDA driver. A stand-in takes the calls, so most of this needs no GPU."""

import pytest
import torch
from support.lowered import lower_text
from support.stand_in_gpu import GREEN, PRIMARY, Driver, install

import stepwell
from stepwell.backends.compile.kernels import compile_kernels
from stepwell.backends.cuda import driver, runtime
from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.gpu.ops import TensorMap
from stepwell.dialects.host.memory_planning import segments
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Settings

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


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(runtime, "_allocate", lambda *_: torch.empty(16))
    return install(Driver(), monkeypatch)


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
