"""The backward pass of a norm reads its operands once, for sums along rows and down columns."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import check_gradients
from support.lowered import GPU_TARGETS, assert_as_accurate_as_eager, compile_recording, device_of

NORMS = {
    "layer": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), (1100, 264), 264),
    "rms": (lambda x, w, b: F.rms_norm(x, w.shape, w) + b, (3, 400, 256), 256),
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu(), (9, 6, 65, 64), 6),
    "group": (lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)), (2, 8, 96, 90), 8),
}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("name", NORMS)
def test_gradients(name, target):
    function, shape, channels = NORMS[name]

    def compile(function, **more):
        return torch.compile(function, backend="stepwell", options={"target": target}, **more)

    def make():
        return [torch.randn(size).to(device_of(target)) for size in (shape, channels, channels)]

    check_gradients(compile, function, make, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["layer", "batch", "running", "group"])
def test_float32_parameters_keep_float32_statistics(name):
    """Far from zero, a mean in bfloat16 would be off by a good part of the deviation."""
    norms = {
        "layer": lambda x, w: F.layer_norm(x, [16], w, w),
        "batch": lambda x, w: F.batch_norm(x, None, None, w, w, True),
        "running": lambda x, w: F.batch_norm(x, w.detach() * 0, w.detach() * 1, w, w, True),
        "group": lambda x, w: F.group_norm(x, 2, w, w),
    }

    def gradients(norm, x, w, slope):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        return torch.autograd.grad(norm(x, w), (x, w), slope)

    torch.manual_seed(0)
    inputs = [
        (torch.randn(32, 16, 16) + 20).bfloat16(),
        torch.rand(16) + 1,
        torch.randn(32, 16, 16).bfloat16(),
    ]
    ours, _ = compile_recording(norms[name], "cpu")
    assert_as_accurate_as_eager(partial(gradients, ours), partial(gradients, norms[name]), inputs)
