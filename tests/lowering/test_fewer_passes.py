"""Results that are written once, with no second pass that only rounds, reorders or adds them up."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import TARGETS, check_training, lowered_kernels, run_and_check

from stepwell.dialects.loop.ops import Store


def large_stores(kernels, elements):
    stores = (store for kernel in kernels for store in kernel.body.find(Store))
    return [store for store in stores if store.buffer.tensor.numel >= elements]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "dim", "dynamic"),
    [
        ((5, 70), 1, False),
        ((3, 9001), 1, False),
        ((301, 6), 0, True),
        pytest.param((3, 9001), 1, True, marks=pytest.mark.slow),
        pytest.param((2, 301, 6), 1, False, marks=pytest.mark.slow),
    ],
)
def test_a_scan_with_an_epilogue(target, shape, dim, dynamic):
    def function(x, y):
        return (x.cumsum(dim) * y).bfloat16()

    arguments = [torch.randn(shape), torch.randn(shape), torch.randn(shape, dtype=torch.bfloat16)]
    check_training(function, arguments, target, dynamic)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "read", [lambda y: y[:, ::2], lambda y: y[1:, 3:], lambda y: y[:3, :9].flip(0), lambda y: y.T + 1]
)
def test_a_scan_that_is_read_in_part(target, read):
    run_and_check(lambda x: read(x.cumsum(1)).exp().contiguous(), [torch.randn(6, 40) / 8], target)


@pytest.mark.parametrize(("shape", "dim"), [((4096, 1000), 1), ((30001, 96), 0), ((7, 500001), 1)])
def test_a_scan_stores_only_its_rounded_result(shape, dim):
    x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    kernels = lowered_kernels(lambda x: x.cumsum(dim), x, level="loop")
    assert [store.buffer.dtype.bytes for store in large_stores(kernels, x.numel())] == [2, 2]


def test_a_softmax_of_long_rows_stores_only_its_rounded_result():
    x = torch.empty(256, 60000)
    kernels = lowered_kernels(lambda x: x.softmax(1).half().topk(50).values, x, level="loop")
    assert {store.buffer.dtype.bytes for store in large_stores(kernels, x.numel())} == {2}


@pytest.mark.parametrize("target", TARGETS)
def test_readers_of_one_large_tensor_share_a_pass(target):
    def function(g, x, gate):
        return (g * x).sum(1), g * gate, g - x

    arguments = [torch.randn(1030, 72), torch.randn(1030, 72), torch.randn(1030, 1)]
    assert run_and_check(function, arguments, target).launches == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_dimension_indexed_by_its_own_positions(target):
    def function(x, picks):
        rows = torch.arange(len(x), device=x.device).clamp(0, len(x) - 1)
        return x[rows[:, None], picks]

    arguments = [torch.randn(7, 9), torch.randint(9, (7, 4))]
    assert "dims = [0, none]" in run_and_check(function, arguments, target).text["graph"]


def test_a_norm_before_a_padded_pool_joins_its_convolution():
    def stem(x, weight, scale):
        return F.max_pool2d((F.conv2d(x, weight) / scale).relu(), 3, 2, 1)

    shapes = (2, 64, 40, 40), (64, 64, 1, 1), (64, 1, 1)
    x, weight, scale = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    x = x.contiguous(memory_format=torch.channels_last)
    assert len(lowered_kernels(stem, x, weight, scale, level="loop")) == 2
