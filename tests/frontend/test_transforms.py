"""`torch.func` inside compiled code."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.backends import compiled
from support.eager import EXACT, LOOSE, check, check_gradients, same, seeded
from torch import func
from torch.nn.attention.flex_attention import create_block_mask
from transformers.masking_utils import create_causal_mask


def curve(x):
    return (x * x.flip(0)).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
def test_vmap(on, dynamic):
    function = lambda x: torch.vmap(lambda row: row * row.sum())(x)  # noqa: E731
    check(compiled, function, lambda: (on.whole(3, 4),), dynamic, **EXACT)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: func.jacrev(curve)(x),
        lambda x: func.jacfwd(curve)(x),
        lambda x: func.hessian(lambda x: curve(x).sum())(x),
        lambda x: func.jvp(curve, (x,), (x.cos(),)),
        lambda x: func.vjp(curve, x)[1](x.cos()),
    ],
)
def test_derivatives(on, function):
    x = on.randn(5)
    same(compiled(function, fullgraph=True)(x), function(x), **LOOSE)


def test_a_gradient_penalty_trains(on):
    def penalty(x, kernel, gain, head):
        def critic(x):
            h = F.group_norm(F.conv2d(x, kernel, stride=2, padding=1), 2, gain)
            return (F.avg_pool2d(F.leaky_relu(h, 0.2), 2).flatten(1) @ head).sum()

        return (func.grad(critic)(x).flatten(1).norm(dim=1) - 1).square().mean()

    def make():
        return on.randn(2, 2, 8, 8), on.randn(4, 2, 3, 3), on.randn(4), on.randn(16)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_gradients(compiled, penalty, make, rtol=1e-3, atol=1e-3)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x).square().sum()


def test_grad_passes_through_attention(on):
    x = on.randn(1, 2, 8, 16)
    same(compiled(lambda x: func.grad(attend)(x), fullgraph=True)(x), func.grad(attend)(x), **LOOSE)


def test_attention_trains_under_vmap_whether_or_not_it_is_mapped(on):
    def function(xs, shared):
        return torch.vmap(lambda x: attend(x) * attend(shared))(xs)

    check_gradients(compiled, function, lambda: (on.randn(3, 2, 8, 16), on.randn(1, 2, 8, 16)), **LOOSE)


def test_vmap_casts_a_python_number(on):
    check(compiled, lambda x: torch.vmap(lambda y: y.sum() + 1)(x), lambda: (on.whole(3, 4).half(),), **EXACT)


def test_gradients_for_each_sample(on):
    model = seeded(lambda: torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh())).to(on.device)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def function(x):
        loss = lambda weights, x: func.functional_call(model, weights, (x,)).square().sum()  # noqa: E731
        return list(torch.vmap(func.grad(loss), (None, 0))(weights, x).values())

    x = on.randn(6, 4)
    same(compiled(function, fullgraph=True)(x), function(x), **LOOSE)


def test_a_block_mask_is_built(on):
    document = torch.arange(300, device=on.device) // 130

    def visible(b, h, i, j):
        return (document[i] == document[j]) & (j <= i)

    want, got = (
        make(visible, None, None, 300, 300, device=on.device)
        for make in (create_block_mask, compiled(create_block_mask))
    )
    same(*([mask.to_dense(), mask.kv_num_blocks, mask.q_indices] for mask in (got, want)))


def test_a_mask_of_transformers_with_another_rule(on):
    config = hf.LlamaConfig(attn_implementation="eager")

    def function(x, is_image):
        def both(b, h, i, j):
            return is_image[i] & is_image[j]

        return create_causal_mask(config, x, None, None, or_mask_function=both)

    arguments = on.randn(2, 6, 4), on.randn(6) > 0
    same(compiled(function)(*arguments), function(*arguments), **EXACT)
