"""The backward pass of a norm reads its operands once, for sums along rows and down columns."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import check_gradients
from support.lowered import GPU_TARGETS, device_of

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
