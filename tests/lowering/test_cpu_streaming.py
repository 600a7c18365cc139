"""CPU kernels that are no products, at the edges where their shortcuts end."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.lowered import assert_as_accurate_as_eager, check_training, compile_recording, run_and_check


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


@pytest.mark.parametrize(
    ("pads", "dynamic"), [((2, 2, 6, 0), False), ((5, -2), True), ((-1, 3, 1, 1, 2, -1), False)], ids=str
)
def test_the_gradient_of_a_reflection_gathers_nothing(pads, dynamic):
    def padded(x):
        return F.pad(x, pads, mode="reflect")

    torch.manual_seed(0)
    x = torch.randn((2, 3, 7, 11)[-1 - len(pads) // 2 :])
    record = check_training(padded, [x, torch.randn(padded(x).shape)], "cpu", dynamic)
    assert "graph.gather" not in record.text["graph"]


@pytest.mark.parametrize(("width", "dynamic"), [(77, False), (1500, False), (45, True)])
def test_a_softmax_computes_each_exponential_once(width, dynamic):
    torch.manual_seed(0)
    compiled, record = compile_recording(lambda x: x.softmax(1), "cpu", ["split-ranges"], dynamic)
    for columns in (width, 3, 5000) if dynamic else (width,):
        assert_as_accurate_as_eager(compiled, lambda x: x.softmax(1), [5 * torch.randn(200, columns)])
    assert "tile.scratch" in record.text["cpu"] and record.text["cpu"].count(" = exp ") == 1


def test_kept_rows_serve_several_later_loops():
    def function(x, y):
        a, b = x.sin(), (x * y).tanh()
        centred = a - (a * b).mean(1, keepdim=True)
        return centred / (centred * b).square().sum(1, keepdim=True) + b

    torch.manual_seed(0)
    record = run_and_check(function, [torch.randn(150, 333), torch.randn(333)], "cpu", ["split-ranges"])
    assert record.text["cpu"].count(" = sin ") == record.text["cpu"].count(" = tanh ") == 1


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_takes_each_block_once(threads):
    compiled, _ = compile_recording(lambda x: x.add_(1), "cpu", dynamic=True)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for length in (5, 70_000, 1_000_003):
            assert compiled(torch.zeros(length)).eq(1).all()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("length", "count", "dtype"), [(40, 17, torch.int32), (301, 150, torch.int64), (3001, 112, torch.int8)]
)
def test_a_long_top_k_keeps_the_order_of_ties(length, count, dtype):
    torch.manual_seed(0)
    x = torch.randint(-40, 40, (3, length), dtype=dtype)
    x[0], x[1, ::3] = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    got, want = compile_recording(lambda x: x.topk(count), "cpu")[0](x), x.sort(descending=True, stable=True)
    assert all(torch.equal(ours, all_of_them[:, :count]) for ours, all_of_them in zip(got, want, strict=True))


@pytest.mark.parametrize("filled", [1, 130, 301])
def test_decoding_reads_only_the_filled_part_of_a_short_cache(filled):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, rows, 40) for rows in (1, 301, 301))
    want = attend(q, k, v, mask := torch.arange(301).view(1, -1) < filled)
    v[:, :, -(-filled // 128) * 128 :] = torch.nan
    torch.testing.assert_close(compile_recording(attend, "cpu")[0](q, k, v, mask), want)


def test_a_layer_norm_reads_its_gradient_once():
    torch.manual_seed(0)
    x, upstream, weight, bias = *torch.randn(2, 700, 130), *torch.randn(2, 130)
    record = check_training(lambda x, w, b: F.layer_norm(x, [130], w, b), [x, weight, bias, upstream], "cpu")
    assert record.launches == 2  # The second adds up the parts of the columns.


def test_the_gradient_of_a_sampling_is_shared_out_by_images_and_channels():
    torch.manual_seed(0)
    image, grid, upstream = torch.randn(2, 3, 9, 9), torch.rand(2, 5, 5, 2), torch.randn(2, 3, 5, 5)
    sample = partial(F.grid_sample, align_corners=False)
    record = check_training(lambda *xs: sample(*xs), [image, grid, upstream], "cpu")
    assert "dims = [0, 1, none], combiner = add" in record.text["graph"]


@pytest.mark.parametrize(("pairs", "dynamic"), [(8, False), (21, False), (13, True)])
def test_neighbours_that_turn_together(pairs, dynamic):
    def turned(x, y):
        a, b = x.unflatten(1, (-1, 2)).unbind(2)
        return torch.stack([a - b, a + b], 2).flatten(1) * y.repeat_interleave(2, 1)

    torch.manual_seed(0)
    x, y = torch.randn(7, 2 * pairs).bfloat16(), torch.randn(7, pairs).bfloat16()
    assert_equal_to_eager(turned, x, y, dynamic=dynamic)


def test_an_interpolation_between_column_major_matrices():
    torch.manual_seed(0)
    x, y, upstream = torch.randn(3, 9, 20).mT
    check_training(lambda x, y, gate: torch.lerp(x, y, gate), [x, y, torch.rand(20, 1), upstream], "cpu")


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


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_group_norm_takes_vectors_along_channels_that_are_last(dynamic):
    torch.manual_seed(0)
    x = (torch.randn(2, 40, 90, 92) + 3).contiguous(memory_format=torch.channels_last)
    arguments = x, torch.randn(40), torch.randn(40)

    def function(x, weight, bias):
        return F.silu(F.group_norm(x, 8, weight, bias))

    compiled, record = compile_recording(function, "cpu", dynamic=dynamic)
    assert_as_accurate_as_eager(compiled, function, arguments)
    assert dynamic or "// 5" not in record.text["cpu"].split("tile.kernel")[-1].split("host.program")[0]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_interpolation_is_stored_straight_into_a_concatenation(mode):
    def function(coarse, fine):
        return torch.cat([F.interpolate(coarse, scale_factor=2, mode=mode), fine], 1)

    images = (torch.randint(9, (2, 20, side, side)).float() for side in (8, 16))
    record = assert_equal_to_eager(
        function, *(x.contiguous(memory_format=torch.channels_last) for x in images)
    )
    assert "masked" not in record.text["loop"]
