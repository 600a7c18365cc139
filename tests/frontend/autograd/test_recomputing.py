"""What is cheap to compute again is not saved, and the gradients stay eager's."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled
from support.eager import LOOSE, check_gradients
from support.lowered import compile_recording
from torch.utils.checkpoint import checkpoint

from stepwell.dialects.graph.algebra import AttentionGradient
from stepwell.frontend.autograd import saved_tensors

SHAPE = (4, 8, 12, 16)


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3))))


def causal(x):
    positions = torch.ones(x.shape[-2], dtype=torch.int64, device=x.device).cumsum(0)
    return F.scaled_dot_product_attention(x, x, x, positions <= positions[:, None])


def grouped(x):
    shared = (x[:, :2] * 2)[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)
    return F.scaled_dot_product_attention(x, shared, shared)


def heads_last(x):
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2) @ x.flatten(2)[0].T


# Each with the most that it may save, in multiples of its input's bytes, beside that input.
PROGRAMS = {
    "an activation written out": (lambda x: gelu(x.cumsum(1)), 1),
    "batch norm": (lambda x: F.silu(F.batch_norm(x, None, None, x[0, :, 0, 0], None, True)).sum(1), 0),
    "group norm": (lambda x: F.relu6(F.group_norm(x, 2, *x[:2, :, 0, 0])).sum(1), 0),
    "layer norm": (lambda x: F.gelu(F.layer_norm(x, x.shape[-2:], x[0, 0], x[1, 1])).sum(1), 0),
    "pools": (lambda x: F.avg_pool2d(F.max_pool2d(x.cumsum(1), 2).cumsum(1), 2), 1 / 8),
    "grouped queries": (grouped, 1 + 1 / 4 + 1 / 8),
    "attention that a product reads": (heads_last, 1 + 1 / 8),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_is_saved(name, monkeypatch):
    monkeypatch.setattr(saved_tensors, "FEWEST_PARTS", 1000)
    (function, most), x, saved = PROGRAMS[name], torch.randn(SHAPE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        Interpreted()(function)(x)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    storages.pop(x.data_ptr(), None)
    assert sum(storages.values()) <= (most + 0.05) * x.nbytes


@pytest.mark.sampled
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*PROGRAMS, "causal"])
def test_gradients(on, name, dynamic):
    function = PROGRAMS[name][0] if name in PROGRAMS else causal
    check_gradients(compiled, function, lambda: (on.randn(*SHAPE),), dynamic, **LOOSE)


def test_the_backward_graph_sees_that_a_mask_is_causal():
    interpreted = Interpreted()
    interpreted(causal)(torch.randn(SHAPE, requires_grad=True)).sum().backward()
    assert {(op.causal, op.mask) for op in interpreted.ops(AttentionGradient)} == {(True, None)}


def test_an_input_that_eager_does_not_save_may_be_overwritten():
    def f(x):
        return x.exp().sigmoid()

    leaf = torch.randn(40, requires_grad=True)
    x = leaf * 1
    y = compiled(f)(x)
    x.detach().zero_()
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaf) for each in (y, f(leaf))))


def test_a_checkpoint_is_not_run_again_for_what_follows_it():
    def f(x, w):
        return gelu(checkpoint(torch.mm, x, w, use_reentrant=False))

    function, record = compile_recording(f, "cpu")
    function(*(torch.randn(16, 16, requires_grad=True) for _ in range(2))).sum().backward()
    assert record.text["graph"].count("graph.matmul") <= 3
