"""Dropout drops independently at its rate, and the backward pass drops the same elements."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import EXACT, LOOSE, same, seeded
from torch.utils.checkpoint import checkpoint

RATE = 0.25


def assert_independent(masks):
    """Each mask, and each pair and each shift of them, keeps its share to within five standard deviations."""

    def assert_share(kept, expected):
        deviation = (expected * (1 - expected) / kept.numel()) ** 0.5
        assert abs(kept.double().mean() - expected) < 5 * deviation

    for position, mask in enumerate(masks):
        assert_share(mask, 1 - RATE)
        for dim in range(mask.dim()):
            assert_share(mask & mask.roll(1, dim), (1 - RATE) ** 2)
        for other in masks[:position]:
            assert_share(mask & other, (1 - RATE) ** 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_two_calls_of_two_dropouts_before_their_backward(on, dtype):
    run = compiled(lambda x: (F.dropout(x, RATE), F.dropout(x, RATE)), fullgraph=True)
    x = on.whole(3, 100, 131, low=1, dtype=dtype).mul(3).requires_grad_()
    outputs = seeded(lambda: [*run(x), *run(x)])
    assert_independent([y != 0 for y in outputs])
    for y in outputs:
        same(y, (y != 0) * x * 4 / 3)
        same(torch.autograd.grad(y, x, x.detach(), retain_graph=True), y, **EXACT)
    same(seeded(lambda: run(x)), outputs[:2], **EXACT)


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=RATE)


def checkpointed(*operands):
    return checkpoint(attend, *operands, use_reentrant=False)


@pytest.mark.parametrize("function", [attend, checkpointed])
def test_attention_drops_its_weights(on, function):
    """With the identity for values, the output is the weights, and shows which were dropped."""
    query, key = (on.randn(3, 2, length, 32).requires_grad_() for length in (70, 32))
    value = torch.eye(32, device=on.device).repeat(3, 2, 1, 1).requires_grad_()
    run, operands = compiled(function, fullgraph=True), (query, key, value)
    outputs = seeded(lambda: [run(*operands), run(*operands)])
    assert_independent([output != 0 for output in outputs])
    for output in outputs:
        want = ((query @ key.mT / 32**0.5).softmax(-1) * (output != 0) / (1 - RATE)) @ value
        tangent = torch.randn_like(want)
        same(output, want, **LOOSE)
        same(*(torch.autograd.grad(each, operands, tangent) for each in (output, want)), **LOOSE)


def test_a_lone_querys_gradients_skip_the_dropped_weights(on):
    query, key = (on.randn(6, length, 32).requires_grad_() for length in (1, 32))
    operands = query, key, torch.eye(32, device=on.device).repeat(6, 1, 1).requires_grad_()
    output, tangent = compiled(attend, fullgraph=True)(*operands), on.randn(6, 1, 32)
    want = ((query @ key.mT / 32**0.5).softmax(-1) * (output != 0) / (1 - RATE)) @ operands[2]
    same(*(torch.autograd.grad(each, operands, tangent) for each in (output, want)), **LOOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_code_repeats_its_masks(on, reentrant):
    """The reentrant kind first runs without gradients, and so through another graph."""

    def block(x):
        x = F.dropout(x, RATE) * torch.rand_like(x)
        return F.dropout(attend(x, x, x), RATE)

    x, run = on.randn(1, 2, 8, 16).requires_grad_(), compiled(block)
    want = seeded(lambda: run(x))
    got = seeded(lambda: checkpoint(run, x, use_reentrant=reentrant))
    got.sum().backward()
    same([got, x.grad], [want, *torch.autograd.grad(want.sum(), x)])


def test_a_checkpoint_repeats_any_other_draw(on):
    def block(x):
        survives = x.new_empty(len(x), 1, 1).bernoulli_(0.7)  # as stochastic depth does
        return F.dropout1d(x * x, RATE) * survives * torch.rand_like(x)

    x = on.whole(20, 6, 4, low=1).requires_grad_()
    y = compiled(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)(x)
    assert 0 < y.count_nonzero() < y.numel()
    same(torch.autograd.grad(y.sum(), x), 2 * y / x)
