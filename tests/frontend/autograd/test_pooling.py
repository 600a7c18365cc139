"""A max pool saves narrow positions, and its gradient is gathered from the windows around each element."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import TARGETS, compile_recording, device_of


def gradient(function, shape, device):
    """Small integers give ties, and sums that are exact in any order."""
    torch.manual_seed(0)
    x, saved = torch.randint(6, shape).float().to(device), []
    x.view(-1)[5] = torch.nan
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.randint(9, y.shape).to(y))[0], [each.dtype for each in saved]


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("pool", "shape", "dtype", "scatters"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 3, 13, 12), torch.int16, False),
        (lambda x: F.max_pool2d(x, (3, 2), (2, 3), 1, (2, 1), True), (3, 13, 12), torch.int16, False),
        (lambda x: F.max_pool2d(x, 2), (1, 183, 183), torch.int32, False),
        (lambda x: F.max_pool3d(x, 2), (1, 2, 5, 6, 7), torch.int16, False),
        (lambda x: F.max_pool2d(x, 5, 1, 2), (2, 9, 8), torch.int16, True),
    ],
)
def test_the_gradient_is_eagers(pool, shape, dtype, scatters, target):
    compiled, record = compile_recording(pool, target)
    got, saved = gradient(compiled, shape, device_of(target))
    assert torch.equal(got, gradient(pool, shape, device_of(target))[0])
    assert dtype in saved and torch.int64 not in saved
    assert ("graph.scatter" in record.text["graph"]) == scatters


def test_positions_that_are_also_returned_keep_their_dtype():
    def pool(x):
        return F.max_pool2d(x, 2, return_indices=True)

    x = torch.randn(2, 6, 6, requires_grad=True)
    got, want = compile_recording(pool, "cpu")[0](x), pool(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in (got, want)))


def test_several_pools_each_find_their_positions_in_the_bundle():
    def pools(x):
        return F.max_pool2d(F.max_pool2d(x.exp(), 3, 2, 1).sin(), 2).tanh() + F.adaptive_max_pool2d(x * 2, 1)

    x = torch.randn(2, 3, 14, 15, requires_grad=True)
    compiled, record = compile_recording(pools, "cpu")
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, pools)))
    assert "graph.unpack" in record.text["graph"]
