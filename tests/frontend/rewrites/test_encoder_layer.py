"""`nn.TransformerEncoderLayer` in inference, where it is one operator."""

import pytest
import torch
from support.backends import compiled
from support.eager import agree, check
from support.models import assert_as_accurate_as_eager
from torch import nn

import stepwell
from stepwell.frontend.rewrites import encoder_layer

BATCH, LENGTH, WIDTH, HEADS = 3, 11, 32, 2
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
"""The two kinds of GELU are ten times as far apart."""


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def unlike_new(module, device):
    """A new module's biases are zero, and its norms are alike."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.normal_(std=0.3)
    return module.to(device).eval()


def layer(device, **settings):
    return unlike_new(nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True, **settings), device)


def padding(on, lengths=(LENGTH, 4, 7)):
    return on.tensor(range(LENGTH)) >= on.tensor(lengths)[:, None]


def future(on):
    return on.tensor(range(LENGTH)) > on.tensor(range(LENGTH))[:, None]


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_a_layer_needs_no_fallback_at_any_size(on, norm_first, activation):
    module = layer(on.device, norm_first=norm_first, activation=activation)
    run = compiled(module, fullgraph=True, dynamic=True)
    for shape in (BATCH, LENGTH), (5, 17), (0, LENGTH):
        agree(run, module, lambda shape=shape: [on.randn(*shape, WIDTH)], **CLOSE)


@pytest.mark.parametrize(
    "masks",
    [
        lambda on: (None, padding(on)),
        lambda on: (None, padding(on, (0, 4, 7))),
        lambda on: (future(on), padding(on)),
        lambda on: (future(on) * -0.5, None),
    ],
    ids=["padding", "no key is NaN", "both", "a small bias hides"],
)
def test_a_layers_masks_mean_what_they_do_in_eager(on, masks):
    check(compiled, layer(on.device), lambda: (on.randn(BATCH, LENGTH, WIDTH), *masks(on)), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_in_16_bits_is_as_accurate_as_eager(on, dtype):
    module = layer(on.device).to(dtype)
    assert_as_accurate_as_eager(compiled(module), module, {"src": on.randn(1, 100, WIDTH).to(dtype)})


def test_a_layers_attention_is_one_kernel():
    report = stepwell.inspect(layer("cpu"), (torch.randn(BATCH, 100, WIDTH),))
    assert report.ir("loop").count("kernel @attention") == 1


def test_a_stack_agrees_where_it_is_not_padded(on):
    """Eager leaves padding out, as a nested tensor, and returns zeros there. Dynamo traces no such thing."""
    stack = nn.TransformerEncoder(layer(on.device), 2).eval()

    def encode(x, hidden):
        return stack(x, src_key_padding_mask=hidden).masked_fill(hidden[..., None], 0)

    check(compiled, encode, lambda: (on.randn(BATCH, LENGTH, WIDTH), padding(on)), **CLOSE)


def test_other_backends_trace_the_layer_without_us(monkeypatch):
    calls, attend = [], encoder_layer._attend
    monkeypatch.setattr(encoder_layer, "_attend", lambda *given: calls.append(1) or attend(*given))
    module, x = layer("cpu"), torch.randn(BATCH, LENGTH, WIDTH)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(module, backend="eager", dynamic=True)(x), module(x))
    assert not calls
    compiled(module, dynamic=True)(x)
    assert calls
