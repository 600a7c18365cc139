"""Sums whose limits depend on data: grouped products, and attention that skips what its mask hides."""

import re
from itertools import product

import pytest
import torch
from support.hopper import assembler_log
from support.lowered import (
    GPU_TARGETS,
    TARGETS,
    assert_as_accurate_as_eager,
    check_training,
    compile_recording,
    device_of,
    run_and_check,
    with_gradients,
)
from torch.nn import functional as F

from stepwell.dialects.graph import key_parts, masked_tiles, shared_heads

BF16 = torch.bfloat16


def grouped(x, weights, offsets):
    if x.dtype is not torch.float64:
        return torch._grouped_mm(x, weights.mT, offsets)
    group = (torch.arange(len(x), device=x.device)[:, None] >= offsets).sum(1)
    return (weights[group] @ x[..., None])[..., 0]


def experts(sizes, n=24, k=40):
    torch.manual_seed(0)
    x, weights = torch.randn(sum(sizes), k).to(BF16), torch.randn(len(sizes), n, k).to(BF16)
    return x, weights, torch.tensor(sizes).cumsum(0).int(), torch.randn(sum(sizes), n).to(BF16)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("sizes", "target"),
    [*product([(0, 150, 1, 0, 65), (2,) + (0,) * 20 + (1, 5)], TARGETS), ((9, 0, 7, 8), "emulator_sm_80")],
    ids=str,
)
def test_grouped_products_and_their_gradients(sizes, target):
    record = check_training(grouped, experts(sizes), target)
    assert "host.call" not in record.text["loop"]


@pytest.mark.parametrize("target", TARGETS)
def test_grouped_products_of_any_length(target):
    compiled, _ = compile_recording(grouped, target, dynamic=True)
    for sizes in ((30, 0, 41), (1, 190, 3)):
        assert_as_accurate_as_eager(compiled, grouped, [x.to(device_of(target)) for x in experts(sizes)[:3]])


@pytest.mark.parametrize("target", TARGETS)
def test_a_group_sees_nothing_of_its_neighbours(target):
    x, weights, offsets, upstream = (each.to(device_of(target)) for each in experts((10, 20, 30)))
    x[10:30], weights[1], upstream[10:30] = torch.nan, torch.nan, torch.nan
    offsets[2] = 50
    result, of_x, of_weights = with_gradients(compile_recording(grouped, target)[0])(
        x, weights, offsets, upstream
    )
    for rows in (result, of_x):
        assert rows.isnan().any(1).tolist() == [10 <= row < 30 for row in range(60)]
        assert not rows[50:].any()
    assert of_weights.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("target", TARGETS)
def test_a_few_rows_follow_offsets_that_fall_or_end_early(target):
    x, weights, *_ = (each.to(device_of(target)) for each in experts((6,) + (0,) * 15))
    offsets = torch.tensor([2, 1, 0, 3, *[4] * 12], dtype=torch.int32, device=x.device)
    result = compile_recording(grouped, target)[0](x, weights, offsets)
    expected = (weights[[0, 0, 3, 4]].double() @ x[:4, :, None].double())[..., 0]
    torch.testing.assert_close(result, F.pad(expected, (0, 0, 0, 2)).to(BF16))


def test_both_operands_of_a_grouped_product_come_by_tma():
    record = run_and_check(grouped, experts((70, 0, 200, 9), 64, 256)[:3], "emulator")
    assert len(set(re.findall(r"gpu.tma_load (%\d+)", record.text["gpu"]))) == 2
    assert "gpu.wgmma_wait" in record.text["gpu"]
    (product,) = (ptx for ptx in record.code["ptx"] if "wgmma" in ptx)
    assert "serialized" not in assembler_log(product)


@pytest.fixture
def short_masks_too(monkeypatch):
    monkeypatch.setattr(masked_tiles, "WORTH_SUMMARISING", 128)


def heads(*shapes, dtype=BF16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(BF16, False), (BF16, True), (torch.float32, True)])
def test_hidden_keys_are_not_read(target, dtype, dynamic, short_masks_too):
    q, k, v = (x.to(device_of(target)) for x in heads((3, 2, 5, 16), *[(3, 2, 600, 16)] * 2, dtype=dtype))
    position = torch.arange(600, device=q.device)
    mask = torch.stack([(position >= 140) & (position < 300), position < 0, position < 1])[:, None, None]
    want = F.scaled_dot_product_attention(q, k, v, mask)
    v[::2, :, 384:], v[0, :, :128] = torch.nan, torch.nan
    if not want[1].any():  # cuDNN averages all the values of a row that sees no key.
        v[1] = torch.nan
    compiled, _ = compile_recording(F.scaled_dot_product_attention, target, dynamic=dynamic)
    torch.testing.assert_close(compiled(q, k, v, mask), want, atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(BF16).min])
def test_a_bias_hides_keys_unless_it_hides_all_of_a_row(target, hidden, short_masks_too):
    def written_out(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    q, k, v = (x.to(device_of(target)) for x in heads((2, 2, 5, 16), *[(2, 2, 400, 16)] * 2))
    bias = torch.full((2, 1, 5, 400), hidden, dtype=BF16, device=q.device)
    bias[0, ..., 130:200] = bias[1, :, 1:, :9] = 0
    want = written_out(q.double(), k.double(), v.double(), bias.double())
    v[0, :, 256:] = torch.nan
    got = compile_recording(written_out, target)[0](q, k, v, bias)
    torch.testing.assert_close(got.double(), want, atol=4 * torch.finfo(BF16).eps, rtol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fewest_groups", [1, 64])
def test_decoding_reads_the_filled_part_of_a_cache_for_all_layers(target, fewest_groups, monkeypatch):
    def layers(q, k, v, mask):
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return q

    monkeypatch.setattr(shared_heads, "FEWEST_GROUPS", fewest_groups)
    mask = (torch.arange(1100) < 300).view(1, 1, 1, -1)
    record = run_and_check(layers, [*heads((1, 4, 1, 64), *[(1, 2, 1100, 64)] * 2), mask], target)
    # One summary serves both layers. On a GPU torch makes the mask a bias, whose summary takes a step more.
    assert record.text["graph"].count("graph.reduce") == (3 if device_of(target) == "cpu" else 4)
    assert " until %" in record.text["loop"]
    if target != "cpu":
        assert ("mma" in record.text["gpu"]) == (fewest_groups == 1)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_long_cache_of_few_groups_is_cut_into_parts(target, monkeypatch):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    monkeypatch.setattr(key_parts, "FEWEST_BLOCKS", 4)
    mask = torch.arange(2560) < torch.tensor([700, 1]).view(2, 1, 1, 1)
    q, k, v, mask = (x.to(device_of(target)) for x in (*heads((2, 4, 1, 32), *[(2, 1, 2560, 32)] * 2), mask))
    record = run_and_check(attend, [q, k, v, mask], target)
    want = attend(q, k, v, mask)
    v[:, :, 768:] = torch.nan
    torch.testing.assert_close(compile_recording(attend, target)[0](q, k, v, mask), want, rtol=0, atol=0.01)
    assert "mma" in record.text["gpu"] and " until %" in record.text["loop"]
    assert "bf16[2, 1, 5, 512, 32]" in record.text["graph"]


def test_causal_gradients_of_one_tile_of_rows_fit_in_shared_memory():
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    check_training(causal, heads(*((1, 1, n, 128) for n in (7, 70, 70, 7))), "emulator_sm_80")
