"""Attention's backward pass as one kernel of five products, and the heads that it sums on the way."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.assembly import assert_products_run_freely
from support.hopper import halves
from support.lowered import GPU_TARGETS, check_training, forms_of
from support.ptx import thread_by_thread

from stepwell.dialects.loop.fusion import crossed
from stepwell.frontend.aten import attention
from stepwell.frontend.aten.builder import OpBuilder
from stepwell.lowering.schedules.gpu import chain

HOPPER = GPU_TARGETS[:2]


@pytest.fixture(autouse=True)
def at_small_sizes(monkeypatch):
    monkeypatch.setattr(crossed, "FEWEST_TERMS", 64)
    monkeypatch.setattr(attention, "_KEYS_FOR_A_GPU", 256)
    monkeypatch.setattr(OpBuilder, "on_cpu", False)


def attending(causal):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def operands(heads, shared, rows, keys, size):
    queries, others = (1, heads, rows, size), (1, shared, keys, size)
    return halves(queries, others, others, queries)


def scatters(record):
    return record.text["gpu"].count("{adds = true}")


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize(
    ("sizes", "causal"),
    [((4, 2, 256, 256, 128), True), ((2, 2, 76, 200, 104), False), ((3, 1, 300, 190, 128), True)],
    ids=str,
)
def test_the_gradient_of_the_queries_is_scattered(sizes, causal, target):
    record = check_training(attending(causal), operands(*sizes), target)
    assert scatters(record) == 1
    assert record.text["gpu"].count("tile.kernel @attention_gradient") == 1


@pytest.mark.parametrize("target", HOPPER)
def test_any_batch(target):
    arguments = [x.repeat(3, 1, 1, 1) for x in operands(2, 1, 148, 148, 128)]

    def attend(*xs):
        for x in xs:
            for dim in (1, 2, 3):
                torch._dynamo.mark_static(x, dim)
        return attending(True)(*xs)

    assert scatters(check_training(attend, arguments, target, dynamic=True)) == 1


@pytest.mark.parametrize("target", HOPPER)
def test_a_mask_and_consumers_that_feed_themselves(target):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    *tensors, upstream = operands(1, 1, 312, 200, 128)
    with patch.object(chain, "_can_hand_over", lambda kernel: False):
        assert scatters(check_training(attend, [*tensors, torch.rand(1, 200) < 0.7, upstream], target))


def test_thread_by_thread():
    with thread_by_thread():
        assert scatters(check_training(attending(True), operands(1, 1, 132, 132, 128), "emulator"))


def test_its_main_loop_keeps_to_the_registers(tmp_path):
    assert assert_products_run_freely("attention_128_causal_train", tmp_path) == 2


@pytest.mark.parametrize("target", HOPPER)
def test_the_deterministic_form_has_no_atomics(target):
    torch.use_deterministic_algorithms(True)
    try:
        assert not scatters(check_training(attending(False), operands(1, 1, 132, 132, 128), target))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("target", [*HOPPER, *forms_of("sm_80")])
def test_one_block_sums_the_heads_that_share_a_key(target):
    record = check_training(attending(True), operands(6, 2, 100, 100, 64), target)
    assert "summed_heads = 3" in record.text["graph"]
    assert record.text["gpu"].count("tile.kernel @sum") == 1
