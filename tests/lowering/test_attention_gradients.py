"""Attention's backward pass, which computes the weights and the dropout again."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import check_gradients
from support.lowered import (
    GPU_TARGETS,
    TARGETS,
    assert_as_accurate_as_eager,
    check_training,
    compile_recording,
    device_of,
)

from stepwell.lowering.schedules.gpu import chain


def operands(target, dtype, rows=70, keys=90, width=40, value_width=24):
    torch.manual_seed(0)
    shapes = (rows, width), (keys, width), (keys, value_width), (rows, keys)
    return [torch.randn(2, 2, *shape).to(device_of(target), dtype) for shape in shapes]


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    slope = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    found = torch.autograd.grad(output, inputs, slope.to(output.dtype), allow_unused=True)
    return [output.detach(), *(x for x in found if x is not None)]


def causal(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def biased(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias)


def masked(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias > -1)


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("attend", "dtype"), [(causal, torch.float16), (biased, torch.bfloat16), (masked, torch.float32)]
)
def test_gradients_match_eager(attend, dtype, target):
    inputs = operands(target, dtype)
    compiled, record = compile_recording(attend, target)
    assert_as_accurate_as_eager(partial(gradients, compiled), partial(gradients, attend), inputs)
    if attend is causal:
        assert "70, 90]" not in record.text["loop"]


@pytest.mark.sampled
@pytest.mark.parametrize("target", [*GPU_TARGETS, "emulator_sm_80"])
@pytest.mark.parametrize(
    ("attend", "width", "is_large"),
    [(causal, 128, True), (causal, 40, False), (masked, 64, True), (biased, 16, True)],
)
def test_keys_and_values_share_a_kernel(attend, width, is_large, target, monkeypatch):
    """It multiplies four times, and fetches the queries and the output's gradient once each."""
    monkeypatch.setattr(chain, "_has_waves", lambda *_: is_large)
    inputs = [x[:1] for x in operands(target, torch.bfloat16, 330, 200, width, width)]
    compiled, record = compile_recording(attend, target)
    assert_as_accurate_as_eager(partial(gradients, compiled), partial(gradients, attend), inputs)
    kernels = record.text["gpu"].split("tile.kernel")
    (both,) = (text for text in kernels if len(re.findall(r"= gpu\.(wg)?mma ", text)) == 4)
    assert len(re.findall(r"gpu.shared \{slots.*<bf16, k\d, k\d>", both)) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_result_has_zero_gradients(target):
    """Such large scores overflow, unless the forward kernel has still stored each row's peak."""
    inputs = [100 * x for x in operands(target, torch.float32, rows=5, keys=7, width=4, value_width=0)]
    _, *got = gradients(compile_recording(biased, target)[0], *inputs)
    torch.testing.assert_close(got, [torch.zeros_like(x) for x in inputs], rtol=0, atol=0)


def test_a_row_hidden_by_the_lowest_float_has_even_weights():
    inputs = operands("cpu", torch.float32)
    inputs[3][:, :, 5] = torch.finfo(torch.float32).min

    def written_out(q, k, v, bias):
        return (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v

    got = gradients(compile_recording(biased, "cpu")[0], *inputs)
    torch.testing.assert_close(got, gradients(written_out, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_dropout_is_drawn_again_and_never_stored(target):
    """Values that are the identity show the weights, and so which of them were dropped."""
    q, k, _, _ = operands(target, torch.float16, keys=72)
    v = torch.eye(72).to(q).expand(2, 2, 72, 72).clone()
    compiled, record = compile_recording(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.25), target
    )

    def ours(*qkv):
        torch.manual_seed(0)
        return gradients(compiled, *qkv)

    kept = ours(q, k, v)[0] != 0

    def thinned(q, k, v):
        return ((q @ k.mT / 40**0.5).softmax(-1) * kept / 0.75) @ v

    assert_as_accurate_as_eager(ours, partial(gradients, thinned), [q, k, v])
    assert abs(kept.float().mean() - 0.75) < 0.015
    assert "bool[" not in record.text["loop"]


@pytest.mark.parametrize("target", TARGETS)
def test_plain_dropout_saves_only_its_seed(target):
    x = torch.ones(50, 101, device=device_of(target), requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compile_recording(lambda x: F.dropout(x, 0.5) + 2 * F.dropout(x, 0.5), target)[0](x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert set(y.unique().tolist()) == {0, 2, 4, 6}
    assert [t.numel() for t in saved] == [2]


def test_causal_heads_of_one_element_with_symbolic_sizes():
    inputs = [torch.randn(8, length, 1) for length in (33, 7, 7, 33)]
    compiled, _ = compile_recording(causal, "cpu", dynamic=True)
    torch.testing.assert_close(gradients(compiled, *inputs), gradients(causal, *inputs), rtol=1e-4, atol=1e-4)


def test_short_symbolic_sums_take_little_scratch_on_a_cpu():
    """Scratch for the most steps of every nested part would be 50 GB."""

    def make():
        query, key, value = (torch.randn(2, 3, rows, 40, dtype=torch.float64) for rows in (1, 3, 3))
        return query, key[:1].expand(2, -1, -1, -1), value[:1].expand(2, -1, -1, -1)

    check_gradients(compiled, F.scaled_dot_product_attention, make, dynamic=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_mask_that_folds_away_leaves_the_kernels_of_none(is_causal):
    """transformers builds both kinds while it is traced."""

    def attend(q, k, v):
        rows = torch.arange(q.shape[-2])
        mask = rows[:, None] >= rows if is_causal else (rows >= 0)[:, None].expand(-1, len(rows))
        # After an update the gradients are corrected, as on a GPU they are for a mask that is expanded.
        return F.scaled_dot_product_attention(q + 1, k + 1 if is_causal else k.clone().add_(1), v + 1, mask)

    record = check_training(attend, list(torch.randn(4, 1, 2, 80, 16).half()), "emulator")
    assert "of = shift" not in record.text["graph"] and "peak_is_highest" not in record.text["graph"]
