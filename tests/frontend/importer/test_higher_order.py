"""Operators that hold graphs, jagged tensors and compiled autograd. What torch runs for us is listed."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.backends import compiled
from support.eager import LOOSE, same, seeded
from torch import nn

from stepwell.frontend.importer import fallback


@pytest.fixture
def listed(monkeypatch):
    """The names of the ops that have been logged as fallbacks."""
    monkeypatch.setattr(fallback, "_logged", set())
    return fallback._logged


def allowing(function, **settings):
    return compiled(function, fallback="allow", **settings)


@pytest.mark.slow
def test_mamba(on):
    config = hf.MambaConfig(vocab_size=128, hidden_size=32, state_size=8, num_hidden_layers=1)
    model, tokens = hf.MambaForCausalLM(config).to(on.device).eval(), on.whole(2, 9, low=0, dtype=torch.int64)
    with torch.no_grad():
        same(allowing(model)(tokens).logits, model(tokens).logits, **LOOSE)


def jagged(on, lengths, *trailing):
    offsets = on.tensor([0, *lengths]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(on.randn(sum(lengths), *trailing), offsets)


def test_jagged_batches_get_kernels(on):
    run = compiled(lambda x: x.sin() * 2, fullgraph=True)
    for lengths in ((2, 5, 1), (4, 4, 3), (1, 6)):
        x = jagged(on, lengths, 4)
        same(run(x).values(), x.values().sin() * 2, **LOOSE)


def test_jagged_batches_train(on):
    def function(x, w):
        return F.layer_norm(F.linear(x, w).tanh(), (4,))

    run, w = allowing(function), on.randn(4, 4).requires_grad_()
    for lengths in ((2, 5, 1), (4, 4, 3)):
        x = jagged(on, lengths, 4)
        outputs = run(x, w).values(), function(x, w).values()
        got, want = ([y, *torch.autograd.grad(y.exp().sum(), w)] for y in outputs)
        same(got, want, **LOOSE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8))

    def forward(self, x):
        heads = self.layers(x)[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads)


def test_compiled_autograd_accumulates_eagers_gradients(on):
    def gradients(wrap):
        model = seeded(Block).to(on.device)
        with torch._dynamo.config.patch(compiled_autograd=True):
            step = wrap(lambda x: model(x).square().mean().backward())
            for _ in range(2):
                step(on.randn(3, 4))
        return [weight.grad for weight in model.parameters()]

    same(gradients(compiled), gradients(lambda step: step), **LOOSE)


def test_compiled_autograd_begins_after_the_forward_pass(on):
    model, x = seeded(Block).to(on.device), on.randn(3, 4)
    loss = compiled(model)(x).square().mean()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="stepwell")):
        loss.backward()
    want = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    same([weight.grad for weight in model.parameters()], want, **LOOSE)


def test_dropout_keeps_its_mask_in_a_backward_graph_that_torch_runs(on):
    x = torch.ones(64, device=on.device, requires_grad=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        thinned = compiled(lambda x: F.dropout(x, 0.5))(x)
        thinned.sum().backward()
    assert 8 < (thinned == 0).sum() < 56
    same(x.grad, thinned)
