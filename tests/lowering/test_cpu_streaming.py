"""CPU kernels that are no products, at the edges where their shortcuts end."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import compile_recording, run_and_check


def assert_equal_to_eager(function, *arguments, dynamic=False):
    compiled, record = compile_recording(function, "cpu", dynamic=dynamic)
    torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0, equal_nan=True)
    return record


@pytest.mark.parametrize("length", [5, 8, 9, 40])
def test_gathers_from_near_and_far(length):
    torch.manual_seed(0)
    steps = torch.arange(48)
    positions = torch.cat([steps // 3, 47 - steps, steps * 5, torch.randint(99, (21,))]) % length
    assert_equal_to_eager(lambda x, at: x[:, at], torch.randn(9, length), positions)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float32], ids=str)
def test_each_part_of_a_concatenation_has_its_own_loop(dtype):
    parts = [(9 * torch.rand(3, width)).to(dtype) for width in (70, 3, 91)]
    record = assert_equal_to_eager(lambda a, b, c: torch.cat([a + 1, b, c * 2], 1), *parts)
    assert record.text["cpu"].count("tile.for") > 3


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_ranks_among_equal_keys(dtype):
    torch.manual_seed(0)
    x = (3 * torch.randn(6, 150)).round().to(dtype)
    x[0], x[1, ::2], x[2, 7] = 5, -(2**15), 2**15
    compiled, _ = compile_recording(lambda x: x.kthvalue(60), "cpu")
    values, positions = x.sort(stable=True)
    assert [each.tolist() for each in compiled(x)] == [values[:, 59].tolist(), positions[:, 59].tolist()]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(("side", "window", "stride"), [(14, 7, 1), (19, 3, 2)])
def test_depthwise_filters_and_their_gradients(side, window, stride, layout):
    def step(x, weight):
        y, backward = torch.func.vjp(lambda *xs: F.conv2d(*xs, None, stride, window // 2, 1, 11), x, weight)
        return y, *backward(y)

    torch.manual_seed(0)
    x = torch.randn(2, 11, side, side).to(memory_format=layout)
    run_and_check(step, [x, torch.randn(11, 1, window, window)], "cpu")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_size_are_one_kernel(mode):
    torch.manual_seed(0)
    arguments = [torch.randint(50, (7, 5)), torch.randn(50, 19)]
    assert run_and_check(lambda *xs: F.embedding_bag(*xs, mode=mode), arguments, "cpu").launches == 1


def test_every_bfloat16_nan_stays_one_when_it_is_rounded():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    wide = torch.full((len(x),), -1, dtype=torch.int32).view(torch.float32)
    assert_equal_to_eager(lambda x, y, z: (x * y - 3, -x / y, (x + z).bfloat16()), x, x.flip(0), wide)


def test_a_sum_of_operands_in_two_layouts_transposes_in_registers():
    torch.manual_seed(0)
    x, y = torch.randn(2, 3, 21, 10, 13)
    arguments = [x, y.to(memory_format=torch.channels_last)]
    run_and_check(lambda x, y: ((x * y).sum((0, 2, 3)), (x - y).amax(1), (x * y).sum(3)), arguments, "cpu")


@pytest.mark.parametrize(
    ("dtype", "parts"), [(torch.float32, 2), (torch.bfloat16, 2), (torch.uint8, 4)], ids=str
)
def test_stacked_parts_are_interleaved_in_registers(dtype, parts):
    x = (99 * torch.rand(3, 77)).to(dtype)
    assert_equal_to_eager(lambda x: torch.stack([x + n for n in range(parts)], -1), x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scan_along_contiguous_rows_lies_along_the_vectors(dynamic):
    torch.manual_seed(0)
    x = torch.randint(-9, 10, (40, 71)).float()
    x[3, 20], x[4, 33], x[4, 50] = torch.nan, torch.inf, -torch.inf
    record = assert_equal_to_eager(lambda x: (x.cumsum(1), x.sign().cumprod(1)), x, dynamic=dynamic)
    assert "tile.scan" in record.text["cpu"]


def test_a_sum_s_loop_stores_what_it_computes_anyway():
    def function(x):
        return (y := x.erf()), y.sum(0)

    torch.manual_seed(0)
    record = run_and_check(function, [torch.randn(70, 150)], "cpu")
    assert record.launches == record.text["cpu"].count(" = erf ") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_padded_image_is_read_at_every_other_position(dtype):
    torch.manual_seed(0)
    assert_equal_to_eager(lambda x: F.pad(x, (3, 3), value=2)[:, ::2] * 2, torch.randn(5, 99).to(dtype))


def test_bfloat16_gathers_from_near_and_far():
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(48) // 3, 39 - torch.arange(40), torch.randint(40, (21,))])
    assert_equal_to_eager(lambda x, at: x[:, at], torch.randn(9, 40).bfloat16(), positions)


def test_the_gradient_of_a_reflection_gathers_no_channels():
    torch.manual_seed(0)
    x, grad = (torch.randn(2, 20, n, n).to(memory_format=torch.channels_last) for n in (7, 11))
    record = run_and_check(
        lambda *xs: torch.ops.aten.reflection_pad2d_backward(*xs, [2] * 4), [grad, x], "cpu"
    )
    assert "dims = [0, 1, none, none]" in record.text["graph"]


def test_a_sparse_gradient_needs_no_table_of_float32():
    def gradient(rows, tokens):
        return torch.ops.aten.embedding_dense_backward(rows, tokens, 500, 3, False)

    torch.manual_seed(0)
    rows, tokens = torch.randint(-9, 9, (4, 20, 19)).bfloat16(), torch.randint(12, (4, 20)) ** 2 + 3
    assert "f32[500, 19]" not in assert_equal_to_eager(gradient, rows, tokens).text["loop"]


def test_a_result_on_huge_pages_is_an_ordinary_tensor():
    x = torch.arange(3 << 19, dtype=torch.int32)
    got = torch.compile(lambda x: x + 1, backend="stepwell")(x)
    assert torch.equal(got, x + 1) and got.resize_(2 * len(x))[len(x) - 1] == len(x)
