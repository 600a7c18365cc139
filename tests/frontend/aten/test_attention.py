"""Attention in each form that reaches the backend.

The CUDA kernels trace on CPU tensors too, as their meta functions serve any device.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled, on_each_device
from support.eager import LOOSE, check, check_gradients, same
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepwell
from stepwell.dialects.graph.algebra import Attention, Matmul, Softmax

aten = torch.ops.aten


def flash(q, k, v, bias, causal, p=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, p, causal)[0]


def efficient(q, k, v, bias, causal, p=0.0):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, q.requires_grad, p, causal)[0]


def cudnn(q, k, v, bias, causal, p=0.0):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, q.requires_grad, p, causal)[0]


def operands(rows=5, keys=7, heads=2, dtype=torch.float32, device="cpu"):
    q, k, v = (
        torch.randn(2, n, h, 8).to(device, dtype) for n, h in ((rows, 2), (keys, heads), (keys, heads))
    )
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize(
    ("kernel", "biased", "causal", "dynamic"),
    [
        (flash, False, True, False),
        (efficient, True, False, True),
        (efficient, False, True, False),
        (cudnn, True, False, False),
    ],
)
def test_cuda_kernels_forward_and_backward(kernel, biased, causal, dynamic):
    bias = torch.randn(2, 2, 5, 7) if biased else None
    visible = torch.ones(5, 7, dtype=torch.bool).tril(2 if kernel is flash else 0)
    inputs = operands()
    want = with_gradients(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, visible if causal else bias), *inputs
    )
    run = compiled(lambda *qkv: kernel(*qkv, bias, causal), fullgraph=True, dynamic=dynamic)
    same(with_gradients(run, *inputs), want, **LOOSE)
    same(run(*inputs), want[0], **LOOSE)


def test_empty_heads_are_scored_by_the_bias_alone():
    inputs = torch.randn(2, 5, 0), torch.randn(2, 7, 0), torch.randn(2, 7, 3), torch.randn(5, 7)
    run = compiled(lambda *inputs: F.scaled_dot_product_attention(*inputs), fullgraph=True)
    same(with_gradients(run, *inputs), with_gradients(F.scaled_dot_product_attention, *inputs), **LOOSE)


@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, lambda *qkv: flash(*qkv, None, False)], ids=["sdpa", "flash"]
)
def test_a_gradient_may_spell_the_results_sizes_in_another_way(attend):
    def halves(attend):
        return lambda *qkv: attend(*qkv).reshape(-1, 2)[:, :-1]

    run, inputs = compiled(halves(attend), fullgraph=True, dynamic=True), operands()
    same(
        with_gradients(run, *inputs), with_gradients(halves(F.scaled_dot_product_attention), *inputs), **LOOSE
    )


def test_gradient_reaches_a_bias():
    inputs = *operands(), torch.randn(1, 2, 5, 7)
    run = compiled(lambda q, k, v, bias: efficient(q, k, v, bias.expand(2, 2, 5, 7), False), fullgraph=True)
    same(with_gradients(run, *inputs), with_gradients(F.scaled_dot_product_attention, *inputs), **LOOSE)


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_dropout_is_the_same_forward_and_backward(kernel):
    """Values that are the identity show the weights, and so which of them were dropped."""
    torch.manual_seed(0)
    q, k, _ = operands(rows=40, keys=8)
    v = torch.eye(8).expand(2, 2, 8, 8).clone()
    got = with_gradients(compiled(lambda *qkv: kernel(*qkv, None, False, 0.25), fullgraph=True), q, k, v)
    kept = got[0] != 0
    want = with_gradients(lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v, q, k, v)
    same(got, want, **LOOSE)
    assert abs(kept.float().mean() - 0.75) < 0.05


def test_padded_bias_of_the_efficient_kernel_becomes_a_mask():
    def attend(q, k, v, keep):
        bias = torch.where(keep, 0.0, torch.scalar_tensor(-math.inf, dtype=q.dtype))
        return efficient(q, k, v, F.pad(bias, (0, 1))[..., :7].expand(2, 2, 5, 7), False)

    compile, inputs = Interpreted(), (*operands(dtype=torch.float16), torch.rand(2, 1, 5, 7) > 0.3)
    same(compile(attend)(*inputs), F.scaled_dot_product_attention(*inputs), rtol=2e-3, atol=2e-3)
    (attention,) = compile.ops(Attention)
    assert attention.mask is not None and attention.bias is None


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}, {"enable_gqa": True}], ids=str)
def test_sdpa_and_its_gradients(on, options):
    heads = 1 if "enable_gqa" in options else 2

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options)

    check_gradients(compiled, attend, lambda: operands(heads=heads, device=on.device), **LOOSE)


@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias"])
def test_a_lone_query_with_high_scores_gives_its_whole_gradient_to_one_value(on, kind):
    query, key, tangent = on.randn(2, 1, 72) * 30_000, on.randn(2, 33, 72), on.randn(2, 1, 8)
    value, noise = on.randn(2, 33, 8).requires_grad_(), on.randn(2, 1, 33)
    terms = {"mask": noise > 0, "bias": noise * 30_000}
    terms["mask"][1] = False  # a row that sees no key

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, terms.get(kind), is_causal=kind == "causal")

    got = torch.autograd.grad(compiled(attend)(query, key, value), value, tangent)
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.autograd.grad(attend(query, key, value), value, tangent)
    same(got, want, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_gradients_of_a_few_scores_add_up_to_zero(on, dtype):
    """The values are far from zero, so the rounding of the result is large beside their differences."""
    query, key, tangent = (on.randn(2, rows, 16).to(dtype) for rows in (40, 3, 40))
    value, bias = (on.randn(2, 3, 16) + 100).to(dtype), on.randn(2, 40, 3).to(dtype).requires_grad_()
    result = compiled(F.scaled_dot_product_attention)(query, key, value, bias)
    (got,) = torch.autograd.grad(result, bias, tangent)
    rounding = torch.finfo(dtype).eps * got.abs().sum(-1).float()
    of_the_sum = torch.finfo(torch.float32).eps * (tangent.float() @ value.float().mT).abs().amax(-1)
    assert (got.double().sum(-1).abs() <= 2 * (rounding + of_the_sum)).all()


def test_grouped_queries(on):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def make():
        return on.randn(2, 6, 5, 8), on.randn(2, 2, 7, 8), on.randn(2, 2, 7, 8)

    check_gradients(compiled, attend, make, **LOOSE)


def scaled_and_masked(q, k, v, bias):
    return (q @ k.mT / math.sqrt(8)).masked_fill(bias < -1, -math.inf).softmax(-1) @ v


def biased_in_float32(q, k, v, bias):
    return (q @ k.mT + bias).float().softmax(-1).to(v.dtype) @ v


def flattened(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(bias[0, 0], q, k.mT, beta=0, alpha=0.2).softmax(-1).bmm(v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("attend", [scaled_and_masked, biased_in_float32, flattened])
def test_written_out_attention_is_recognized(attend, dtype):
    compile, tolerance = Interpreted(), LOOSE if dtype is torch.float32 else {"rtol": 1e-2, "atol": 1e-2}
    check(compile, attend, lambda: (*operands(dtype=dtype), torch.randn(2, 1, 5, 7).to(dtype)), **tolerance)
    assert len(compile.ops(Attention)) == 1
    assert not compile.ops(Matmul | Softmax)


def test_weights_that_are_returned_stay_written_out():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    compile = Interpreted()
    check(compile, attend, operands, **LOOSE)
    assert not compile.ops(Attention)


@on_each_device
def test_a_causal_mask_is_recognized_whichever_kernel_torch_chose(device):
    def attend(q):
        positions = torch.arange(q.size(-2), device=q.device)
        return F.scaled_dot_product_attention(q, q, q, positions <= positions[:, None])

    q = torch.randn(2, 2, 128, 64, device=device).half()
    assert "causal = true" in stepwell.inspect(attend, (q,)).ir("graph")
