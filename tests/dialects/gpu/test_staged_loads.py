"""Biases, residuals and attention's numbers for each row reach a product's warps through shared memory."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.hopper import assert_runs_freely, halves, pinned
from support.lowered import GPU_TARGETS, check_training, run_and_check
from support.ptx import thread_by_thread

pytestmark = pytest.mark.parametrize("target", GPU_TARGETS[:2])


def residual_first(x, weight, bias, residual):
    return residual + F.linear(x, weight, bias[3:]).relu()


@pytest.mark.parametrize(
    ("k", "fields"), [(200, {}), (48, {}), (200, {"along": "m"}), (200, {"finishing_warps": 4})], ids=str
)
def test_an_epilogue_reads_its_operands_from_shared_memory(k, fields, target):
    with pinned(m=128, n=64, resident_blocks=2, **fields):
        record = run_and_check(residual_first, halves((500, k), (120, k), (123,), (500, 120)), target)
    assert record.text["gpu"].count("tile.load") == (2 if "finishing_warps" in fields else 0)
    assert_runs_freely(record)


def test_threads_find_their_elements_of_a_vector_that_starts_anywhere(target):
    operands = halves((300, 32), (72, 32), (75,), (300, 72))
    with (
        pinned(m=128, n=48, resident_blocks=1),
        thread_by_thread() if target == "emulator" else nullcontext(),
    ):
        assert "tile.load" not in run_and_check(residual_first, operands, target).text["gpu"]


@pytest.mark.parametrize("fields", [{"registers": 232, "lag": True}, {"self_fed": True}], ids=str)
@pytest.mark.parametrize("rows", [1, 150])
def test_attention_fetches_its_mask_with_the_keys(rows, fields, target):
    keys = 197 if rows == 1 else 224
    mask = torch.rand(2, 1, rows, keys) > 0.3
    operands = [*halves((2, 1, 150, 64), (2, 1, keys, 64), (2, 1, keys, 64)), mask]
    with pinned(m=128, k=64, stages=2, resident_blocks=None, **fields):
        record = run_and_check(F.scaled_dot_product_attention, operands, target)
    assert "gpu.read" in record.text["gpu"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_keys_gradient_fetches_the_numbers_of_rows_of_any_length(dynamic, target):
    record = check_training(F.scaled_dot_product_attention, halves(*[(1, 3, 101, 64)] * 4), target, dynamic)
    assert record.text["gpu"].count("gpu.read") >= 2
