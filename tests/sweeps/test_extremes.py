"""Every kind of kernel at misaligned offsets, past CUDA's grid limits, and on more than 2^31 elements.

Operands are small whole numbers, so most results are exact.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backends import DEVICES, compiled, on_each_device

HALF, FLOAT = torch.float16, torch.float32


def whole(shape, device, dtype, offset=0):
    return (
        torch.empty(offset + math.prod(shape), dtype=dtype, device=device).random_(-1, 2)[offset:].view(shape)
    )


def lookup(x, y):
    return x[(y[:, 0].long() - torch.arange(len(x), device=x.device)) % len(x)]


def scatter(x, y):
    return x.index_add(0, (y[:, 0].long() - torch.arange(len(x), device=x.device)) % len(x), y)


def attention(q, k):
    return F.scaled_dot_product_attention(q * 1, k * 1, k * 1, is_causal=True)


KINDS = {
    "pointwise": (lambda x, y: (x * y + 1).relu(), HALF, (None, 72), (None, 72)),
    "in place": (lambda x, y: x.add_(y), HALF, (None, 72), (None, 72)),
    "transpose": (lambda x: x.mT.contiguous(), HALF, (None, 40, 24)),
    "rows": (lambda x: F.layer_norm(x, (72,)).softmax(1), FLOAT, (None, 72)),
    "columns": (lambda x: x.sum(0), FLOAT, (None, 72)),
    "everything": (lambda x: x.sum() + x.argmax(), FLOAT, (None, 72)),
    "scan": (lambda x: x.cumsum(1) + x.cumsum(0), FLOAT, (None, 72)),
    "sort": (lambda x: x.sort(1)[0], FLOAT, (None, 24)),
    "lookup": (lookup, HALF, (None, 72), (None, 72)),
    "scatter": (scatter, FLOAT, (None, 72), (None, 72)),
    "product": (F.linear, HALF, (None, 128), (72, 128)),
    "deep product": (F.linear, HALF, (None, 1000), (72, 1000)),
    "deep float32 product": (F.linear, FLOAT, (None, 333), (70, 333)),
    "long product": (lambda x, y: x.t() @ y, FLOAT, (None, 24), (None, 40)),
    "batched product": (torch.bmm, HALF, (None, 24, 32), (None, 32, 16)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), HALF, (None, 16, 4, 6), (24, 16, 3, 3)),
    "depthwise": (lambda x, w: F.conv1d(x, w, groups=8), HALF, (None, 8, 20), (8, 1, 5)),
    "pooling": (lambda x: F.max_pool2d(x, 2), HALF, (None, 3, 6, 8)),
    "attention": (attention, HALF, (None, 1, 20, 32), (None, 1, 20, 32)),
}
"""A function, its dtype and the shapes of its operands, in which None is the size that grows."""

on_each_kind = pytest.mark.parametrize("kind", KINDS)


def check(run, kind, size, device, offset=0):
    """Eager works on the CPU, as some of its CUDA kernels refuse these very cases."""
    function, dtype, *shapes = KINDS[kind]
    operands = [whole([n or size for n in shape], device, dtype, offset) for shape in shapes]
    want = function(*(x.to("cpu", FLOAT, copy=True) for x in operands))
    rounding = 4 * torch.finfo(dtype).eps if kind in ("rows", "attention") else 0
    torch.testing.assert_close(run(*operands).to("cpu", FLOAT), want, rtol=rounding, atol=rounding)


@on_each_device
@on_each_kind
def test_misaligned_offsets(kind, device):
    run = compiled(KINDS[kind][0], dynamic=False)
    for offset in (0, 1, 3, 4, 1):
        check(run, kind, 200, device, offset)


@on_each_device
@on_each_kind
def test_sizes_past_the_limits_of_a_grid(kind, device):
    """CUDA allows 65,535 blocks along y and z. Code compiled for a small size must cope too."""
    check(compiled(KINDS[kind][0], dynamic=False), kind, 70_001, device)
    run = compiled(KINDS[kind][0], dynamic=True)
    for size in (50, 70_001):
        check(run, kind, size, device)


COLUMNS = 1024
ROWS = (1 << 31) // COLUMNS + 70

BY_ROW = {
    "pointwise": lambda x: x * 3 + 1,
    "transposed": lambda x: x.view(-1, 32, 32).mT.contiguous(),
    "reduction": lambda x: x.amax(1) + x.sum(1, dtype=x.dtype),
    "lookup": lambda x: x[torch.arange(len(x), device=x.device) ^ 1],
    "scan": lambda x: x.cummax(1)[0],
}
ON_TENSOR_CORES = {
    "product": lambda x: x.view(-1, 64) @ torch.ones(64, 64, dtype=x.dtype, device=x.device).triu(),
    "convolution": lambda x: F.conv1d(x.view(-1, 32, 32), x.new_ones(32, 32, 3).triu(), padding=1),
    "attention": lambda x: attention(x.view(-1, 1, 16, 64) * 0, x.view(-1, 1, 16, 64))[:, :, :2],
}
"""A pair of rows of the result depends on that pair of the operand alone, so eager can check any part."""


def huge(device, dtype):
    """A part of prime length repeats, which is quicker than drawing it all."""
    x, part = torch.empty(ROWS, COLUMNS, dtype=dtype, device=device), whole((10_007, COLUMNS), device, dtype)
    for rows in x.split(len(part)):
        rows.copy_(part[: len(rows)])
    return x


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "compiled-small"])
@pytest.mark.parametrize(
    ("kind", "device"),
    [
        (kind, device)
        for device in DEVICES
        for kind in (BY_ROW if device == "cpu" else BY_ROW | ON_TENSOR_CORES)
    ],
)
def test_more_than_two_billion_elements(kind, device, dynamic):
    function, dtype = (BY_ROW[kind], torch.int8) if kind in BY_ROW else (ON_TENSOR_CORES[kind], HALF)
    run, x = compiled(function, dynamic=dynamic), huge(device, dtype)
    if dynamic:
        run(x[:200].clone())
    got = run(x).reshape(ROWS, -1)
    for start in (0, ROWS // 4 * 2 - 100, ROWS - 200):
        assert torch.equal(got[start : start + 200], function(x[start : start + 200]).reshape(200, -1))
    del x, got
    torch.cuda.empty_cache()


@on_each_device
def test_one_axis_of_more_than_two_billion_elements(device):
    x = torch.zeros(ROWS * COLUMNS, dtype=torch.int8, device=device)
    x[-5], x[7] = 2, 1
    run = compiled(lambda x, i: (x.argmax(), (x == 0).sum(), x[i], x.flip(0)[4]))
    last = len(x) - 5
    assert [int(result) for result in run(x, torch.tensor([last], device=device))] == [last, len(x) - 2, 2, 2]
