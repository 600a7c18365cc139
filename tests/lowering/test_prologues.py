"""Quantised weights and gathered matrices feed a product without being stored."""

import re

import pytest
import torch
from support.lowered import GPU_TARGETS, TARGETS, run_and_check
from torch.nn import functional as F

BF16 = torch.bfloat16
EVERYWHERE = [*TARGETS, "emulator_sm_80"]


def int8_linear(x, weight, scale):
    return F.linear(x, weight.to(x.dtype) * scale[:, None])


def int4_linear(x, packed, scale):
    weight = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 32).to(x.dtype)
    return F.linear(x, ((weight - 8) * scale).flatten(1))


def codebook_linear(x, codes, table):
    return F.linear(x, table[codes.long() & 15])


def operands(layer, rows, n, k):
    torch.manual_seed(0)
    x = torch.randn(rows, k).to(BF16)
    if layer is int8_linear:
        return x, torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n).to(BF16)
    if layer is codebook_linear:
        return x, torch.randint(256, (n, k), dtype=torch.uint8), torch.randn(16).to(BF16)
    return x, torch.randint(256, (n, k // 2), dtype=torch.uint8), torch.rand(n, k // 32, 1).to(BF16)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("layer", [int8_linear, int4_linear, codebook_linear])
@pytest.mark.parametrize(("rows", "n", "k"), [(1, 72, 256), (19, 200, 352)])
def test_weights_are_decoded_on_the_way(layer, rows, n, k, target):
    record = run_and_check(layer, operands(layer, rows, n, k), target)
    assert record.launches == 1
    if rows > 1 and target != "cpu":
        assert "prologue_in_registers" in record.text["loop"]
        assert re.search(r"gpu.read .* : [iu]8<", record.text["gpu"])


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_sum_of_decoded_weights_is_split_and_rows_may_vary(target):
    record = run_and_check(int4_linear, operands(int4_linear, 5, 64, 1312), target)
    assert record.launches == (1 if target == "cpu" else 2)
    run_and_check(int8_linear, operands(int8_linear, 7, 40, 72), target, dynamic=True)


def test_weights_are_stored_for_many_rows():
    record = run_and_check(int8_linear, operands(int8_linear, 600, 64, 64), "emulator")
    assert record.launches == 2


@pytest.mark.parametrize("target", EVERYWHERE)
def test_gathered_matrices_are_not_copied(target):
    torch.manual_seed(0)
    x, weights = torch.randn(3, 40, 192).to(BF16), torch.randn(5, 48, 192).to(BF16)
    record = run_and_check(lambda x, w, n: x @ w[n].mT, (x, weights, torch.tensor([4, -5, 2])), target)
    assert record.launches == 1
    if target == "emulator":
        assert len(set(re.findall(r"gpu.tma_load (%\d+)", record.text["gpu"]))) == 2
        assert "gpu.role" in record.text["gpu"]


@pytest.mark.parametrize("target", ["cpu", "emulator"])
def test_a_gathered_matrix_is_checked(target):
    x, weights = torch.ones(2, 8, 64, dtype=BF16), torch.ones(3, 16, 64, dtype=BF16)
    with pytest.raises(IndexError):
        run_and_check(lambda x, w, n: x @ w[n].mT, (x, weights, torch.tensor([0, 3])), target)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_rows_of_packed_weights_share_a_vector_and_load_whole_words(target):
    record = run_and_check(int4_linear, operands(int4_linear, 1, 1060, 512), target)
    assert "run = 8, window = 4" in record.text["gpu"]
    assert "ld.global.b8" not in record.code["ptx"][0]
