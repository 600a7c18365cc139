"""Attention with any pointwise function of its scores, written out or as `flex_attention`."""

import pytest
import torch
from support.backends import Interpreted
from support.eager import LOOSE, check_gradients, same
from support.hopper import assembler_log, halves
from support.lowered import TARGETS, check_training, compile_recording, device_of, run_and_check
from torch.nn.attention import flex_attention as flex

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def trains_on_a_cpu(monkeypatch):
    """torch refuses gradients and statistics there only because Inductor lacks them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *_: {"BACKEND": "AUTO"})


def soft_capped(q, k, v, bias):
    return (torch.tanh(q @ k.mT / 3) * 3 + bias).softmax(-1, torch.float32).to(v.dtype) @ v


def leaky(q, k, v, bias):
    scores = q @ k.mT
    return torch.where(scores > 0, scores, scores * bias).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "dtype", "target"),
    [
        *((soft_capped, BF16, target) for target in (*TARGETS, "emulator_sm_80")),
        *((leaky, torch.float32, target) for target in TARGETS),
    ],
)
def test_a_function_that_is_written_out_takes_one_kernel(function, dtype, target):
    operands = halves((2, 2, 70, 32), (2, 2, 150, 32), (2, 2, 150, 16), (150,), dtype=dtype)
    record = run_and_check(function, operands, target)
    assert record.launches == 1
    if target == "emulator" and dtype is BF16:
        assert record.text["gpu"].count("gpu.wgmma ") == 2
        assert "serialized" not in assembler_log(*record.code["ptx"])


def test_scores_that_are_also_returned_are_stored():
    def function(q, k, v):
        scores = (q @ k.mT).tanh()
        return scores, scores.exp().softmax(-1) @ v

    run_and_check(function, halves(*[(1, 2, 20, 16)] * 3), "cpu")


def make_heads(rows=12, keys=20):
    return torch.randn(2, 4, rows, 16), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 8)


@pytest.mark.parametrize(
    "modify",
    [
        None,
        lambda s, b, h, i, j: s * s.sin() + b,
        lambda s, b, h, i, j: torch.where(j < 3, -torch.inf, s + (i - j).float().sqrt()),
        lambda s, b, h, i, j: s + s.detach().cos() * torch.tensor([1.0, 2, 3, 4])[h],
    ],
)
@pytest.mark.parametrize("rows", [1, 12])
def test_statistics_empty_rows_and_undefined_hidden_scores(modify, rows):
    mask = flex.create_block_mask(lambda b, h, i, j: j < i + b, 2, None, rows, 20, "cpu")

    def function(q, k, v):
        wanted = flex.AuxRequest(lse=True, max_scores=True)
        result, rows = flex.flex_attention(q, k, v, modify, mask, 0.3, enable_gqa=True, return_aux=wanted)
        return result, rows.lse, result + rows.max_scores.exp()[..., None]

    check_gradients(Interpreted(), function, lambda: make_heads(rows), **LOOSE)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_learnt_bias(dynamic):
    def function(q, k, v, table):
        def modify(score, b, h, i, j):
            return score.tanh() * table[h, (i - j).abs().clamp(max=6)]

        return flex.flex_attention(q, k, v, modify, enable_gqa=True)

    check_gradients(Interpreted(), function, lambda: (*make_heads(), torch.randn(4, 7)), dynamic, **LOOSE)


@pytest.mark.parametrize("target", TARGETS)
def test_lengths_and_captured_tensors_may_change(target):
    def function(q, k, v, lengths):
        def modify(score, b, h, i, j):
            return torch.where(j < lengths[b], score.tanh(), -torch.inf)

        return flex.flex_attention(q, k, v, modify, enable_gqa=True)

    compiled, _ = compile_recording(function, target, dynamic=True)
    for rows, keys in ((5, 70), (90, 9)):
        arguments = [x.to(device_of(target)) for x in (*make_heads(rows, keys), torch.tensor([rows, 0]))]
        same(compiled(*arguments), function(*arguments), **LOOSE)


def test_flex_attention_trains_in_the_emulator():
    mask = flex.create_block_mask(lambda b, h, i, j: (i >= j) & (i < j + 9), None, None, 70, 70, "cpu")

    def function(q, k, v):
        return flex.flex_attention(q, k, v, lambda score, b, h, i, j: score.tanh(), mask)

    check_training(function, halves(*[(1, 1, 70, 16)] * 4), "emulator")
