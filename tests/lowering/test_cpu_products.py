"""Products whose K is long enough for cache blocking, or chained, at ragged and changing sizes."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.lowered import assert_as_accurate_as_eager, compile_recording, run_and_check

from stepwell.dialects.targets.cpu import host_cpu
from stepwell.lowering.schedules import choose

PRODUCTS = {
    "rows by columns": (torch.mm, lambda n: [(n, 600), (600, 75)]),
    "transposed weights": (F.linear, lambda n: [(n, 603), (75, 603)]),
    "changing K": (F.linear, lambda n: [(30, 20 * n), (75, 20 * n)]),
    "one row": (torch.mm, lambda n: [(1, 20 * n), (20 * n, 1500)]),
    "window": (lambda x, w: F.conv1d(x, w, padding=2), lambda n: [(2, 300, n), (40, 300, 3)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_blocked_product(name, monkeypatch):
    # With many cores, a task has a single tile and nothing to block.
    monkeypatch.setattr(choose, "host_cpu", lambda: replace(host_cpu(), cores=2))
    function, shapes = PRODUCTS[name]
    compiled, record = compile_recording(function, "cpu", dynamic=None)
    torch.manual_seed(0)
    for n in (37, 50, 3, 301):
        inputs = [torch.randn(shape) for shape in shapes(n)]
        assert_as_accurate_as_eager(compiled, function, inputs)
    assert "tile.scratch" in record.text["cpu"]


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["avx512", "avx2", "neon"])
def each_register_file(request, monkeypatch):
    """LLVM splits vectors that are too wide, so any CPU runs the schedules of any other."""
    cpu = replace(host_cpu(), vector_bytes=request.param[0], vector_registers=request.param[1], cores=2)
    monkeypatch.setattr(choose, "host_cpu", lambda: cpu)


def looked_up_bias(q, k, v):
    distance = (torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])).abs()
    bias = v.flatten()[(distance * distance) % 7]
    return F.scaled_dot_product_attention(q, k, v, bias)


ATTENTIONS = {
    "plain": F.scaled_dot_product_attention,
    "causal": lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True),
    "masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, k[..., None, :, 0] > -1),
    "looked up bias": looked_up_bias,
}


@pytest.mark.sampled
@pytest.mark.usefixtures("each_register_file")
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_strips(name):
    compiled, record = compile_recording(lambda *xs: ATTENTIONS[name](*xs), "cpu", dynamic=None)
    torch.manual_seed(0)
    for rows, keys in ((70, 150), (37, 45), (130, 131)):
        inputs = [torch.randn(1, 2, n, width) for n, width in ((rows, 40), (keys, 40), (keys, 22))]
        assert_as_accurate_as_eager(compiled, ATTENTIONS[name], inputs)
        assert "_strip" in record.text["cpu"]


@pytest.mark.usefixtures("each_register_file")
def test_a_large_product_with_ragged_edges():
    torch.manual_seed(0)
    run_and_check(F.linear, [torch.randn(301, 700), torch.randn(203, 700)], "cpu")


def test_a_long_window_over_few_channels_gets_partial_sums():
    """With a single float32 sum for each 64 taps, the error is 9e-7."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 99, 48).mT, torch.randn(48, 128, 48).mT
    exact = F.conv1d(x.double(), weight.double(), padding=64)
    got = compile_recording(lambda *xs: F.conv1d(*xs, padding=64), "cpu")[0](x, weight)
    assert (got - exact).norm() < 3e-7 * exact.norm()


def test_a_sum_down_columns_of_equal_elements_drifts_no_more_than_eager_s():
    torch.manual_seed(0)
    run_and_check(lambda x: x.sum(0), [torch.randn(300).repeat(72, 1)], "cpu")


def test_short_axes_that_are_long_together_get_partial_sums():
    """A single float32 sum of these 3,600 terms errs four times as much."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 4, 40, 40), torch.randn(8, 4, 30, 30)
    exact = F.conv2d(x.double(), weight.double())
    got = compile_recording(lambda *xs: F.conv2d(*xs), "cpu")[0](x, weight)
    assert (got - exact).norm() < 3e-7 * exact.norm()


def nibbles(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 96)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales).flatten(1))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int4"])
def test_a_few_rows_multiply_along_k(rows, weights):
    torch.manual_seed(0)
    dtype = torch.float32 if weights == "float32" else torch.bfloat16
    arguments = [torch.randn(n, 2213).to(dtype) for n in (rows, 70)]
    if weights == "int4":
        packed = torch.randint(256, (70, 144), dtype=torch.uint8)
        arguments = [arguments[0][:, :288], packed, torch.randn(70, 3, 1).to(dtype)]
    record = run_and_check(nibbles if weights == "int4" else F.linear, arguments, "cpu")
    assert "deferred" in record.text["loop"] and ("tile.lookup" in record.text["cpu"]) == (weights == "int4")


@pytest.mark.parametrize(("dtype", "transposes"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_the_broadcast_factor_is_packed_if_it_is_strided_or_narrow(dtype, transposes, monkeypatch):
    monkeypatch.setattr(choose, "host_cpu", lambda: replace(host_cpu(), features="", cores=1))
    torch.manual_seed(0)
    x = torch.randn(301, 41).T if transposes else torch.randn(41, 301)
    record = run_and_check(torch.mm, [x.to(dtype), torch.randn(301, 500).to(dtype)], "cpu")
    assert record.text["cpu"].count("tile.scratch") == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradients_of_attention_share_stored_scores(dtype):
    def stepping(attend):
        def step(*operands):
            leaves = [x.detach().requires_grad_() for x in operands]
            return torch.autograd.grad(attend(*leaves), leaves, operands[0])

        return step

    torch.manual_seed(0)
    inputs = [*(torch.randn(1, 2, n, 40) * 3 for n in (65, 70, 70)), torch.randn(65, 70)]
    inputs[3][5], inputs[3][:, 9] = -torch.inf, -torch.inf
    compiled, record = compile_recording(F.scaled_dot_product_attention, "cpu")
    assert_as_accurate_as_eager(
        stepping(compiled), stepping(F.scaled_dot_product_attention), [x.to(dtype) for x in inputs]
    )
    assert record.text["graph"].count("graph.matmul") == 5


def test_a_panel_stays_small_however_long_k_is():
    torch.manual_seed(0)
    a, b = (torch.randint(-2, 3, shape).float() for shape in ((70, 20_000), (20_000, 70)))
    compiled, record = compile_recording(torch.mm, "cpu")
    assert torch.equal(compiled(a, b), a @ b)
    assert max(map(int, re.findall(r"tile.scratch : f32\[(\d+)\]", record.text["cpu"]))) < 1 << 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("filters", "channels", "stride"), [(3, 37, 1), (7, 64, 2)])
def test_a_few_filters_take_vectors_along_the_channels(filters, channels, stride, dtype):
    torch.manual_seed(0)
    x = torch.randn(2, channels, 19, 21, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(filters, channels, 3, 3, dtype=dtype)
    record = run_and_check(lambda x, w: F.conv2d(x, w, stride=stride, padding=1), (x, weight), "cpu")
    assert "deferred" in record.text["loop"]


@pytest.mark.parametrize(("layout", "launches"), [(torch.contiguous_format, 2), (torch.channels_last, 1)])
def test_filters_are_copied_and_not_gathered(layout, launches):
    torch.manual_seed(0)
    x = torch.randn(1, 48, 5, 5).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(40, 48, 3, 3).contiguous(memory_format=layout)
    assert run_and_check(lambda x, w: F.conv2d(x, w, padding=1), (x, weight), "cpu").launches == launches
