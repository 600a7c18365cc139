"""Attention that trains while it skips tiles, on every target."""

import pytest
import torch
from support.hopper import halves
from support.lowered import TARGETS, check_training, compile_recording, device_of, with_gradients
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex

from stepwell.dialects.graph import masked_tiles

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def short_masks_too(monkeypatch):
    monkeypatch.setattr(masked_tiles, "WORTH_SUMMARISING", 128)


def window(q, k, v):
    gap = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    return F.scaled_dot_product_attention(q, k, v, (gap >= 0) & (gap < 70))


@pytest.mark.parametrize("target", [*TARGETS, "emulator_sm_80"])
def test_a_window_is_followed_forward_and_backward(target):
    record = check_training(window, halves(*[(1, 1, 400, 32)] * 4, dtype=BF16), target)
    assert record.text["loop"].count(" until %") == 3


@pytest.mark.parametrize("target", TARGETS)
def test_causal_gradients_of_keys_start_at_the_diagonal(target):
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v, upstream = (x.to(device_of(target)) for x in halves(*[(1, 1, 300, 32)] * 4, dtype=BF16))
    check_training(causal, (q, k, v, upstream), target)
    upstream[..., 0, :] = torch.nan
    _, _, of_key, of_value = with_gradients(compile_recording(causal, target)[0])(q, k, v, upstream)
    assert not of_key[..., 256:, :].isnan().any()
    assert not of_value[..., 256:, :].isnan().any()


def in_documents(b, h, i, j):
    return (i >= j) & (i // 150 == j // 150)


def capped(score, b, h, i, j):
    return 3 * torch.tanh(score / 3) - (i - j) / (50 + h)


@pytest.mark.parametrize("target", [*TARGETS, "emulator_sm_80"])
def test_flex_attention_trains_without_storing_scores(target, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # Only Inductor lacks the CPU's gradients.
    mask = flex.create_block_mask(in_documents, None, None, 290, 290, device_of(target))

    def function(q, k, v):
        return flex.flex_attention(q, k, v, capped, mask, enable_gqa=True)

    operands = halves((1, 2, 290, 32), (1, 1, 290, 32), (1, 1, 290, 32), (1, 2, 290, 32), dtype=BF16)
    text = check_training(function, operands, target).text["loop"]
    assert text.count(" until %") == 3
    assert "[1, 2, 290, 290]" not in text
