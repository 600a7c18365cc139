"""Clusters, handed-over registers, lagging products and turns, each pinned on small kernels."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.hopper import assert_runs_freely, halves, pinned
from support.lowered import GPU_TARGETS, check_training, run_and_check

from stepwell.backends.cuda import toolchain
from stepwell.dialects.core.points import KernelMisbehaved
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.passes import PASSES
from stepwell.dialects.tile.ops import For

HOPPER = GPU_TARGETS[:2]


def layer(x, weight, bias, residual):
    return F.gelu(F.linear(x, weight, bias)) * residual


def layer_inputs(rows=760):
    return halves((rows, 200), (248, 200), (248,), (rows, 248))


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize(
    "plan",
    [
        {"m": 128, "n": 64, "along": "m", "resident_blocks": 4},
        {"m": 64, "n": 128, "along": "n", "resident_blocks": None, "stages": 1},
        {"m": 192, "n": 64, "along": "m", "resident_blocks": 6, "stages": 3, "strip": 2},
        {"m": 128, "n": 128, "along": "n", "resident_blocks": 2, "finishing_warps": 8, "registers": 104},
    ],
    ids=str,
)
def test_a_cluster_fetches_its_common_operand_once(plan, target):
    with pinned(**plan):
        record = run_and_check(layer, layer_inputs(), target)
    assert len(set(re.findall(r"gpu.tma_load (%\d+).*multicast = true", record.text["gpu"]))) == 1
    assert ("setmaxnreg" in record.code["ptx"][0]) == ("registers" in plan)
    assert_runs_freely(record)


def gate(x, up, down):
    return F.silu(F.linear(x, up)) * F.linear(x, down)


def convolution(x, weight):
    return F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1).relu()


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize(
    ("function", "arguments", "plan"),
    [
        (layer, layer_inputs(100), {"m": 128, "n": 128, "k": 64, "stages": 1}),
        (layer, layer_inputs(60), {"m": 64, "n": 64, "k": 32, "cluster_size": 8}),
        (gate, halves((70, 328), (72, 328), (72, 328)), {"m": 64, "n": 64, "k": 64, "cluster_size": 4}),
        (convolution, halves((1, 8, 8, 192), (32, 3, 3, 192)), {"m": 64, "n": 32, "k": 64}),
    ],
    ids=["one slot", "a block without steps", "two products", "three loops"],
)
def test_a_cluster_along_k_shares_one_output_tile(function, arguments, plan, target):
    with pinned(along="k", resident_blocks=None, **plan):
        record = run_and_check(function, arguments, target, skip=["split-products"])
    assert "gpu.reduce_scatter" in record.text["gpu"]
    assert_runs_freely(record)


def test_a_cluster_does_not_divide_a_softmax(caplog):
    with pinned(m=64, along="k", resident_blocks=None), caplog.at_level("DEBUG", "stepwell.schedules"):
        run_and_check(F.scaled_dot_product_attention, halves(*[(1, 1, 200, 64)] * 3), "emulator")
    assert "does more than sum products" in caplog.text


def test_a_symbolic_side_pairs_only_along_the_other(caplog):
    for along, pairs in (("n", True), ("m", False)):
        arguments = layer_inputs(300)
        for x in (arguments[0], arguments[3]):
            torch._dynamo.mark_dynamic(x, 0)
        with pinned(m=64, n=128, along=along), caplog.at_level("DEBUG", "stepwell.schedules"):
            record = run_and_check(layer, arguments, "emulator", dynamic=None)
        assert ("gpu.cluster" in record.text["gpu"]) == pairs
    assert "not known to be a multiple of 2" in caplog.text


def _free_only_locally(kernel):
    for arrive in (op for op in kernel.body.find(gpu.Arrive) if op.cluster):
        arrive.cluster = False
        arrive.barriers.op.arrivals = arrive.arrivals


def _end_early(kernel):
    for loop in kernel.body.find(For):
        if loop.counter.name.startswith("drained"):
            loop.erase()


def _start_alone(kernel):
    for barrier in kernel.body.find(gpu.Barrier):
        barrier.cluster = False


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_free_only_locally, "race in shared memory"),
        (_end_early, "may still arrive"),
        (_start_alone, "race in shared memory"),
    ],
)
def test_the_emulator_catches_a_missing_wait_between_blocks(fault, message, monkeypatch):
    usual = PASSES.passes["allocate-shared"]

    def faulty(module):
        usual.run(module)
        fault(module.find(gpu.Cluster)[0].parent.owner)

    monkeypatch.setitem(PASSES.passes, "allocate-shared", replace(usual, run=faulty))
    with pinned(m=128, n=64, k=64, along="m", stages=2), pytest.raises(KernelMisbehaved, match=message):
        run_and_check(layer, layer_inputs(), "emulator")


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def windowed(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


LAGGING = {"lag": True, "take_turns": True, "stages": 2}


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize(
    "plan",
    [
        {"m": 128, "k": 128, "registers": 240, "along": 0},
        {"m": 192, "k": 64, "registers": 160, "resident_blocks": 3},
    ],
    ids=str,
)
def test_attention_multiplies_its_values_a_step_late(plan, target):
    with pinned(**LAGGING, **plan):
        record = run_and_check(causal, halves((1, 4, 400, 64), (1, 2, 400, 64), (1, 2, 400, 64)), target)
    assert "{in_flight = 1}" in record.text["gpu"] and "gpu.take_turn" in record.text["gpu"]
    assert_runs_freely(record)


def test_products_do_not_lag_behind_a_ring_of_one_slot():
    with pinned(m=64, k=64, lag=True, stages=1):
        record = run_and_check(causal, halves(*[(1, 1, 200, 64)] * 3), "emulator")
    assert "in_flight = 1" not in record.text["gpu"]


@pytest.mark.parametrize("target", HOPPER)
def test_a_lagging_loop_may_have_no_steps(target):
    rows, columns = torch.arange(256)[:, None], torch.arange(1280)
    mask = (rows >= 128) & ((3 * rows - columns).abs() < 100)
    with pinned(m=128, k=128, registers=240, **LAGGING):
        record = run_and_check(windowed, [*halves((1, 2, 256, 64), *[(1, 2, 1280, 64)] * 2), mask], target)
    assert "any_step" in record.text["gpu"]
    assert_runs_freely(record)


@pytest.mark.parametrize("target", HOPPER)
def test_gradients_lag_though_both_products_read_one_slot(target):
    with pinned(m=128, k=64, registers=240, **LAGGING):
        record = check_training(causal, halves(*[(1, 2, 300, 64)] * 4), target)
    assert "in_flight = 3" in record.text["gpu"]
    assert_runs_freely(record)


def test_only_the_kernels_that_hand_over_registers_go_to_ptxas():
    with pinned(m=128, n=128, registers=232):
        (handing_over,) = run_and_check(layer, layer_inputs(128), "emulator").code["ptx"]
    with pinned(m=128, n=128):
        (plain,) = run_and_check(layer, layer_inputs(128), "emulator").code["ptx"]
    assert toolchain.as_whole_program(plain) is None
    assert toolchain.assemble(handing_over, (9, 0)) == toolchain.as_whole_program(handing_over)[0]
