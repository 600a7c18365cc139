"""Kernels assemble for the GPUs and CPUs that no test runs on, and fit them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.hopper import halves
from support.lowered import (
    Record,
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    forms_of,
    run_and_check,
)

import stepwell
from stepwell.backends.compile.driver import lower_module
from stepwell.backends.cpu import runtime
from stepwell.backends.cuda import toolchain
from stepwell.backends.llvm import machine
from stepwell.dialects.gpu.allocation import shared_bytes
from stepwell.dialects.targets.cpu import Cpu
from stepwell.dialects.targets.gpu import GPUS, Feature, gpus_for
from stepwell.dialects.tile.ops import Kernel
from stepwell.lowering.schedules import choose
from stepwell.lowering.settings import Settings

# What a block may have, in KB, from the table of compute capabilities in the CUDA programming guide.
SHARED_MEMORY = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (10, 0): 227, (12, 0): 99}
each_capability = pytest.mark.parametrize(
    "capability",
    [
        pytest.param(each, marks=() if each in ((8, 6), (12, 0)) else pytest.mark.slow)
        for each in SHARED_MEMORY
    ],
    ids=str,
)


def general(x, index):
    picked = x[index].bfloat16().tanh()
    spread = torch.zeros_like(x).index_add(0, index, x[: len(index)])
    return picked.softmax(-1), picked.amax(0), x.cumsum(1), spread, F.dropout(x.float().sin() / 3, 0.5)


def products(x, w, image, filters, q, wide):
    attended = [F.scaled_dot_product_attention(y, y, y, is_causal=True) for y in (q, wide)]
    convolved = F.conv2d(image, filters, padding=1), F.conv2d(image, filters[:, :1], padding=1, groups=64)
    return F.gelu(x @ w), x.float() @ w.float(), *convolved, *attended


def graphs_of(function, *inputs):
    return stepwell.inspect(function, inputs, target="cpu").ir("graph")


@pytest.fixture(scope="module")
def general_graph():
    return graphs_of(general, *halves((300, 200)), torch.arange(100))


@pytest.fixture(scope="module")
def product_graphs():
    inputs = halves(
        (2048, 128), (128, 1024), (1, 64, 20, 20), (64, 64, 3, 3), (1, 2, 200, 64), (1, 1, 200, 256)
    )
    inputs[-1].requires_grad_()
    backward = graphs_of(lambda y: F.scaled_dot_product_attention(y, y, y).sum().backward(), inputs[-1])
    return graphs_of(products, *(x.detach() for x in inputs)), backward


def lowered(text, settings):
    module, record = stepwell.parse(text), Record()
    lower_module(module, settings, record)
    return module.find(Kernel), record


def test_general_kernels_assemble_for_turing(general_graph):
    kernels, record = lowered(general_graph, Settings("sm_75"))
    assert len(kernels) >= 5
    assert all(toolchain.assemble(ptx, (7, 5)).startswith(b"\x7fELF") for ptx in record.code["ptx"])


@each_capability
def test_every_kind_of_kernel_assembles_and_fits(capability, general_graph, product_graphs):
    limit = SHARED_MEMORY[capability] * 1024
    own = gpus_for(capability)[0]
    settings = Settings(own.name, gpu=replace(own, shared_bytes=limit))
    code = []
    for text in (general_graph, *product_graphs):
        kernels, record = lowered(text, settings)
        assert max(map(shared_bytes, kernels)) <= limit
        code += record.code["ptx"]
    assert all(toolchain.assemble(ptx, capability).startswith(b"\x7fELF") for ptx in code)
    assert sum(all(word in ptx for word in ("cp.async", "ldmatrix", "mma.sync")) for ptx in code) >= 5


def gated(x, w, v):
    return F.silu(F.linear(x, w)) * F.linear(x, v)


@each_capability
def test_a_large_product_has_no_producers_and_fits(capability):
    gpu = replace(gpus_for(capability)[0], shared_bytes=SHARED_MEMORY[capability] * 1024, multiprocessors=128)
    text = graphs_of(F.linear, *(torch.empty(4096, 4096, dtype=torch.half) for _ in range(2)))
    (kernel,), record = lowered(text, Settings(gpu.name, gpu=gpu))
    assert kernel.schedule.self_fed and shared_bytes(kernel) <= gpu.shared_bytes
    assert "gpu.role" not in record.text["gpu"]
    assert ("gpu.tma_load" if gpu.has(Feature.TMA) else "gpu.copy_async") in record.text["gpu"]
    assert toolchain.assemble(*record.code["ptx"], capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("target", [*forms_of("sm_80"), *forms_of("sm_120")])
@pytest.mark.parametrize(("function", "weights"), [(F.linear, 1), (gated, 2)], ids=["linear", "gated"])
def test_warps_that_feed_themselves_are_right_at_any_k(target, function, weights, monkeypatch):
    """Two blocks take several tiles each, and the shortest K has fewer steps than slots."""
    candidates = choose.gpu_candidates

    def self_fed(*arguments):
        usual = next(each for each in candidates(*arguments) if each.warps == 8)
        return iter([replace(usual, self_fed=True, resident_blocks=2)])

    def operands(k):
        return [x.to(device_of(target)) for x in halves((600, k), *[(264, k)] * weights)]

    monkeypatch.setattr(choose, "gpu_candidates", self_fed)
    compiled, record = compile_recording(function, target, dynamic=True)
    for k in (328, 40, 8, 1000):
        assert_as_accurate_as_eager(compiled, function, operands(k))
    assert "_ahead" in record.text["gpu"] and "gpu.role" not in record.text["gpu"]


@pytest.mark.parametrize(
    ("triple", "cpu", "vector"),
    [
        ("x86_64-unknown-linux-gnu", Cpu("skylake-avx512", "", 64, 32), "%zmm"),
        ("aarch64-unknown-linux-gnu", Cpu("neoverse-n1", "+neon", 16, 32), "fmla"),
    ],
    ids=["avx512", "neon"],
)
def test_code_for_other_cpus(triple, cpu, vector, general_graph, product_graphs, monkeypatch):
    monkeypatch.setattr(choose, "host_cpu", lambda: cpu)
    target, assembly = machine.target_machine(triple, cpu.name, cpu.features), ""
    for text in (general_graph, product_graphs[0]):
        for code in lowered(text, Settings("cpu"))[1].code["llvm"]:
            assembly += target.emit_assembly(machine.parse(code, target))
    assert vector in assembly
    # Their schedules are right on this CPU too.
    run_and_check(
        lambda x, w: F.linear(x, w).softmax(-1), [torch.randn(40, 600), torch.randn(70, 600)], "cpu"
    )


def test_without_openmp_one_thread_gives_the_results(monkeypatch):
    monkeypatch.setattr(runtime, "_parallel_region", lambda: 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    run_and_check(lambda x: (x @ x).softmax(0), [torch.randn(300, 300) / 17], "cpu")


@pytest.mark.parametrize(("multiprocessors", "launches"), [(20, 1), (108, 2)])
def test_a_product_is_split_only_where_it_leaves_multiprocessors_idle(multiprocessors, launches):
    text = graphs_of(torch.mm, torch.empty(512, 4096), torch.empty(4096, 512))
    gpu = replace(GPUS["sm_80"], multiprocessors=multiprocessors)
    assert lowered(text, Settings("sm_80", gpu=gpu))[1].launches == launches


def test_a_gpu_newer_than_the_assembler_gets_the_code_of_its_major_version(general_graph):
    ptx = lowered(general_graph, Settings("sm_80"))[1].code["ptx"][0]
    assert toolchain.assemble(ptx, (12, 7)) == toolchain.assemble(ptx, (12, 0))
    assert toolchain.assemble(ptx, (8, 6)) != toolchain.assemble(ptx, (8, 0))
    with pytest.raises(stepwell.StepwellError, match=r"knows no GPU of compute capability 27\.1"):
        toolchain.assemble(ptx, (27, 1))
