"""What a forward graph saves lies in one tensor, and its kernels store it there."""

import pytest
import torch
from support.backends import Interpreted, compiled
from support.lowered import TARGETS, compile_recording, device_of


def layers(x, weight):
    for _ in range(3):
        x = (x @ weight).softmax(-1).mT.double().cumsum(0).float()
    return x


def with_a_fallback(x, weight):
    return layers(torch.linalg.inv(layers(x, weight) + 9 * torch.eye(len(x), device=x.device)), weight)


def gradients(function, device="cpu", pack=lambda x: x):
    torch.manual_seed(0)
    inputs = [torch.randn(24, 24).to(device).requires_grad_() for _ in range(2)]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = function(*inputs).square().sum()
    return [torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2)]


def check(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_intermediates_are_saved_as_one_tensor(target):
    saved, device = [], device_of(target)
    function, record = compile_recording(layers, target)
    check(gradients(function, device, lambda x: saved.append(x) or x), gradients(layers, device))
    (bundle,) = (x for x in saved if x.dtype is torch.uint8)
    assert len(bundle) >= 5 * 24 * 24 * 4, "each layer's softmax, and the inputs of two of them"
    assert "graph.unpack" in record.text["graph"]


def test_the_reference_semantics_agree():
    check(gradients(Interpreted()(layers)), gradients(layers))


def test_aten_writes_and_reads_parts():
    check(gradients(compiled(with_a_fallback, fallback="allow")), gradients(with_a_fallback))
