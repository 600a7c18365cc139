"""Every schedule that tuning may pick gives the same results, and tuning's records."""

import json
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from support.backends import on_each_device
from support.hopper import assembler_log, halves, pinned
from support.lowered import GPU_TARGETS, assert_as_accurate_as_eager, forms_of, run_and_check

import stepwell
from stepwell.backends.tuning import records, search
from stepwell.dialects.loop.ops import Kernel
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates
from stepwell.lowering.settings import Settings


def activated(x, weight, bias, residual):
    return F.gelu(F.linear(x, weight, bias)) + residual


def gated(x, weight, bias):
    value, gate = F.linear(x, weight, bias).chunk(2, -1)
    return value * F.silu(gate)


def depthwise(x, weight):
    return F.conv1d(x.mT, weight, padding=3, groups=len(weight)).mT.contiguous()


def normed_vector(x, gain, weight):
    return F.layer_norm(x + 1, x.shape[-1:], gain) @ weight


PROGRAMS = {
    activated: [(150, 72), (203, 72), (203,), (150, 203)],
    gated: [(2, 70, 72), (208, 72), (208,)],
    depthwise: [(2, 37, 72), (72, 1, 7)],
    normed_vector: [(1, 200), (200,), (200, 88)],
    F.scaled_dot_product_attention: [(1, 2, 150, 40)] * 3,
}


def candidates(shape, gpu):
    """For one multiprocessor, so that even a small product has several output tiles for each block."""
    return gpu_candidates(shape, replace(gpu, multiprocessors=1))


@pytest.mark.sampled
@pytest.mark.parametrize("target", [*GPU_TARGETS, "emulator_sm_80", *forms_of("sm_120")])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_each_candidate_is_right(function, target, monkeypatch):
    for rank in range(search.MOST_CANDIDATES):
        monkeypatch.setattr(
            choose,
            "gpu_candidates",
            lambda *given, n=rank: reversed([*islice(candidates(*given), n + 1)]),
        )
        assert run_and_check(function, halves(*PROGRAMS[function]), target).launches == 1


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_epilogue_warps_take_a_wide_tile_without_spilling(target, monkeypatch):
    def widest(shape, *machine):
        wanted = (s for s in candidates(shape, *machine) if s.finishing_warps and s.warps == 8)
        yield max(wanted, key=lambda schedule: sum(schedule.tile.values()))

    monkeypatch.setattr(choose, "gpu_candidates", widest)
    record = run_and_check(activated, halves((300, 136), (512, 136), (512,), (300, 512)), target)
    assert record.text["gpu"].count("gpu.role") == 3
    log = assembler_log(record.code["ptx"][0])
    assert " 0 bytes spill stores" in log
    assert "Potential Performance Loss" not in log


RECORD_OF_VERSION_1 = (
    b'{"version": 1, "kernel": "matmul_5be01375", "device": "NVIDIA H100 80GB HBM3", "schedule":'
    b' "{target = sm_90, grid = [i0, i1], tile = {k0: 64, i0: 128, i1: 192}, rows = i0, warps = 8,'
    b' stages = 8, resident_blocks = 132, finishing_warps = 4}", "microseconds": 30.5}'
)


def test_a_record_of_version_1_opens_whole():
    record = records.Record.deserialised(RECORD_OF_VERSION_1)
    assert record.schedule.tile == {"k0": 64, "i0": 128, "i1": 192}
    assert json.loads(record.serialised()) == json.loads(RECORD_OF_VERSION_1)
    assert records.Record.deserialised(RECORD_OF_VERSION_1.replace(b'"version": 1', b'"version": 99')) is None


def test_tuning_keeps_the_fastest_and_measures_once(monkeypatch, tmp_path):
    """Only the device is made up."""
    measured = []

    class Bench:
        def __init__(self, kernel, device):
            pass

        def run(self, label, binary):
            measured.append(label)
            return (1.0 if label.endswith("_2") else 2.0), [torch.ones(3)]

    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(search, "Bench", Bench)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "some GPU")
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    text, settings = stepwell.inspect(torch.mm, halves((256, 64), (64, 256))).ir("loop"), Settings("sm_90")
    for _ in range(2):
        module = stepwell.parse(text)
        (kernel,) = module.find(Kernel)
        third = search.candidates(kernel, settings)[2].schedule
        search.tune(module, settings, lambda variants: {each.label: None for each in variants})
        assert kernel.schedule == third
        assert len(measured) == search.MOST_CANDIDATES


@on_each_device
def test_tuned_kernels_are_right(device):
    def block(x, weight):
        return F.layer_norm(F.gelu(x @ weight), weight.shape[1:])

    arguments = [x.to(device) for x in halves((1000, 256), (256, 384))]
    torch.compiler.reset()
    tuned = torch.compile(block, backend="stepwell", mode="max-autotune")
    assert_as_accurate_as_eager(tuned, block, arguments)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("strip", "dynamic"), [(2, False), (5, False), (3, True)])
def test_strips_cover_the_whole_grid(target, strip, dynamic):
    with pinned(m=64, n=64, strip=strip, resident_blocks=5):
        record = run_and_check(torch.bmm, halves((2, 300, 32), (2, 32, 232)), target, dynamic=dynamic)
    assert f"strip = {strip}" in record.text["gpu"]


@pytest.mark.parametrize(("rows", "has_strips"), [(512, False), (4096, True)])
def test_only_operands_that_both_outgrow_the_cache_are_read_in_strips(rows, has_strips):
    operands = torch.empty(rows, 4096, dtype=torch.float16), torch.empty(4096, 4096, dtype=torch.float16)
    assert ("strip = " in stepwell.inspect(F.linear, operands, target="sm_90").ir("loop")) == has_strips


@pytest.mark.parametrize(
    ("m", "k", "n", "has_partial_sums"),
    [
        (128, 3072, 768, False),
        (128, 384, 6144, False),
        (20000, 128, 128, False),
        (24, 8192, 768, True),
        (24, 512, 34000, True),
        (8, 128, 34000, True),
    ],
    ids=["short-parts", "few-parts", "short", "long-parts", "long", "thin"],
)
def test_only_short_sums_of_a_wide_product_take_one_run(m, k, n, has_partial_sums):
    product = stepwell.inspect(torch.mm, (torch.empty(m, k), torch.empty(k, n))).kernels[0]
    assert bool(product.schedule["block"]) == has_partial_sums
