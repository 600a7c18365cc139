"""The first call's sizes steer the schedules, and never the precision of a later call."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import (
    GPU_TARGETS,
    TARGETS,
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    lower_text,
)

PRODUCT = """stepwell 1
graph.func @f sizes(m) (%a: f32[m, {k}]{{{k}, 1}}, %b: f32[{k}, 64]{{64, 1}}) {{size_hints = {{m: {m}}}}} {{
  %product = graph.matmul %a, %b {{tf32 = {is_allowed}}}
  %result = graph.materialize %product : f32[m, 64]{{64, 1}}
  return %result
}}"""


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("k", "is_allowed", "uses_tf32"), [(512, "true", True), (512, "false", False), (32, "true", False)]
)
def test_tf32_follows_the_flag_and_the_fixed_sizes(k, is_allowed, uses_tf32, target):
    for hint in (2, 16, 512, 100_000):
        module, _ = lower_text(PRODUCT.format(k=k, m=hint, is_allowed=is_allowed), target)
        assert ("tf32 = true" in str(module)) == uses_tf32


def check_at_each_size(function, make, sizes, target):
    compiled = compile_recording(function, target, dynamic=True)[0]
    torch.manual_seed(0)
    for call, size in enumerate(sizes):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_as_accurate_as_eager(compiled, function, [x.to(device_of(target)) for x in make(size)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_sum_that_was_short_at_first(dim, target):
    def make(length):
        return [torch.randn(length, 16).movedim(0, dim).contiguous()]

    check_at_each_size(lambda x: x.sum(dim), make, (5, 300_000 if target == "cpu" else 60_000), target)


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("ks", [(9, 20_000), (200_000, 400)], ids=["grows", "shrinks"])
def test_a_product_at_another_k(ks, target):
    def make(k):
        return torch.randn(6, k), torch.randn(7, k)

    check_at_each_size(lambda a, b: a @ b.T, make, ks, target)


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_a_product_in_bf16x3_at_a_small_size(target, monkeypatch):
    monkeypatch.setattr("stepwell.dialects.loop.transforms.bf16x3.MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr("stepwell.dialects.loop.transforms.bf16x3.MIN_REUSE", 1)

    def make(size):
        return torch.randn(size, size + 8), torch.randn(size + 16, size + 8)

    check_at_each_size(lambda a, b: a @ b.T, make, (96, 8), target)


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_16_bit_attention_corrects_the_gradients_of_few_keys_after_many(is_causal, target):
    """The values are far from zero, so the rounding of the result is large beside their differences."""
    compiled = compile_recording(
        lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=is_causal), target, dynamic=True
    )[0]
    torch.manual_seed(0)
    for call, keys in enumerate((72, 3)):
        q, k, v = (torch.randn(2, n, 16).to(device_of(target), torch.float16) for n in (40, keys, keys))
        k, v = k.requires_grad_(), v + 100
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            (got,) = torch.autograd.grad(compiled(q, k, v), k, torch.ones_like(q))
    # Moving all keys alike changes no weight.
    assert got.float().sum(1).abs().max() < 0.01 * got.abs().max()
