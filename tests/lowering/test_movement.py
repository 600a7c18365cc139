"""Kernels that mostly move data: steps, transposes, concatenations and transposed convolutions."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.eager import EXACT, same
from support.lowered import GPU_TARGETS, TARGETS, compile_recording, device_of, run_and_check


def moved(function, *arguments, target="cpu", dynamic=False):
    arguments = [x.to(device_of(target)) for x in arguments]
    compiled, record = compile_recording(function, target, dynamic=dynamic)
    same(compiled(*arguments), function(*arguments), **EXACT)
    return record


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_short_steps_need_no_gather(dtype):
    def stepped(x):
        return x.flip(1), *(F.pad(x, (2, 1))[:, 1::step] + 1 for step in (2, 3, 4))

    record = moved(stepped, torch.randint(100, (2, 199)).to(dtype))
    assert "masked.gather" not in "".join(record.code["llvm"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transpose_moves_whole_vectors(dynamic):
    record = moved(lambda x: x.mT.contiguous(), torch.randn(70, 101), dynamic=dynamic)
    assert "masked.scatter" not in record.code["llvm"][0] and "masked.gather" not in record.code["llvm"][0]


def test_vectors_leave_an_axis_that_is_too_short():
    record = moved(lambda x: F.max_pool1d(x, 3, 2, 1), torch.randn(2, 5, 300))
    assert "deferred" not in record.text["loop"]


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
def test_a_window_ends_where_the_tensor_does(pool):
    def pooled(x):
        return pool(x, 1280, padding=(0, 2), ceil_mode=True)

    x = torch.randn(2, 3, 7, 5, requires_grad=True)
    compiled, record = compile_recording(pooled, "cpu")
    got, want = compiled(x), pooled(x)
    assert not re.search(r"k\d+ < \d{3}", record.text["loop"])
    same([got, *torch.autograd.grad(got.sum(), x)], [want, *torch.autograd.grad(want.sum(), x)])


@pytest.mark.parametrize("target", TARGETS)
def test_each_of_many_parts_is_stored_in_its_place(target):
    def joined(x, y):
        return torch.cat([*(row * 2 for row in x[:9]), y, y[:, :0], *x[9:]], 1)

    record = moved(joined, torch.randn(18, 5, 3), torch.randn(5, 7), target=target)
    assert record.launches == 3 and "masked" not in record.text["loop"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("taps", "stride"), [((4, 3), (2, 2)), ((1, 5), (3, 1))])
def test_a_transposed_convolution_multiplies_no_zeros(taps, stride, target):
    def upsampled(x, weight):
        return F.conv_transpose2d(x, weight, None, stride, (0, 1), (1, 0), groups=2)

    x, weight = torch.randn(2, 6, 5, 7), torch.randn(6, 4, *taps)
    run_and_check(upsampled, [x, weight], target)
    x[0, 0, 2, 3] = torch.inf
    got = compile_recording(upsampled, target)[0](x.to(device_of(target)), weight.to(device_of(target)))
    assert torch.equal(got.isfinite().cpu(), upsampled(x.double(), weight.double()).isfinite())


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_cross_entropy_needs_no_scatter(target):
    x = torch.randn(6, 50, device=device_of(target), requires_grad=True)
    labels = torch.tensor([3, -100, 0, 49, 3, 7], device=x.device)
    compiled, record = compile_recording(lambda x: F.cross_entropy(x, labels), target)
    same(*(torch.autograd.grad(f(x), x) for f in (compiled, lambda x: F.cross_entropy(x, labels))))
    assert "bind" not in record.text["loop"]


def test_padding_by_reflection_needs_no_buffer_between_its_dimensions():
    record = moved(lambda x: F.pad(x, (3, 2, 1, 3), mode="reflect"), torch.randn(128, 128, 128))
    assert not re.search(r"host.alloc in .*: f32", record.text["loop"])


def test_a_buffer_that_is_gathered_along_its_rows_keeps_them_contiguous():
    arguments = [torch.randn(30, 40), torch.randint(40, (100,))]
    record = run_and_check(lambda x, index: x.cumsum(0)[:, index], arguments, "cpu")
    assert re.search(r"host.alloc .*: f32\[30, 40\]\{40, 1\}", record.text["loop"])


@pytest.mark.parametrize("target", TARGETS)
def test_the_best_of_a_long_row_are_found_among_its_groups(target):
    moved(lambda x: tuple(x.topk(6)), torch.randperm(2 * 1201).view(2, -1).float(), target=target)


def test_the_shifted_values_of_a_long_row_get_no_buffer():
    record = run_and_check(lambda x: x.log_softmax(1), [torch.randn(3, 20_000)], "cpu")
    assert record.text["loop"].split("host.program")[1].count("host.alloc : f32[3, 20000]") == 1
    assert not re.search(r"host.alloc in .*20000", record.text["loop"])


def test_a_compared_position_is_still_checked():
    compiled, _ = compile_recording(lambda places: torch.zeros(2, 5).scatter(1, places, 1.0), "cpu")
    assert compiled(torch.tensor([[4], [0]])).nonzero().tolist() == [[0, 4], [1, 0]]
    for stray in (-1, 5):
        with pytest.raises(IndexError):
            compiled(torch.tensor([[stray], [0]]))


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_long_scan_is_shared_out(target):
    def scans(x, y):
        return x.cumsum(1), y.cummax(0).values

    x, y = torch.randint(-8, 9, (2, 4500)) / 4, torch.randn(150, 3)
    x[1, 3000], y[70, 0] = torch.inf, torch.nan
    assert moved(scans, x, y, target=target, dynamic=True).text["graph"].count("graph.scan") == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_register_that_lies_wholly_in_the_padding_reads_zeros(dtype):
    def windows(x, weight):
        padded = (F.pad(x, (0, 5, 1, 1))[..., ::step] * 2 for step in (1, 2, 3, 4))
        return F.conv2d(x, weight, stride=3, padding=2, dilation=2), *padded

    weight = torch.ones(3, 5, 5, 1, dtype=dtype)
    for width in (3, 16):
        moved(windows, torch.randint(1, 9, (3, 5, 16, width)).to(dtype), weight)


def test_a_product_stores_its_part_of_a_concatenation():
    def joined(x, weight, other, last):
        return torch.cat([other, F.gelu(x @ weight)], -1) @ last

    torch.manual_seed(0)
    shapes = (2, 200, 64), (64, 96), (2, 200, 32), (128, 512)
    record = run_and_check(joined, [torch.randn(shape).half() / 4 for shape in shapes], "emulator")
    assert "96]" not in "".join(line for line in record.text["loop"].splitlines() if "host.alloc" in line)


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_interpolated_parts_of_a_concatenation_store_no_corners(target):
    def pyramid(small, large):
        grown = (F.interpolate(x, (16, 24), mode="bilinear") for x in (small, large))
        return torch.cat([*grown], 1)

    record = run_and_check(pyramid, [torch.randn(2, 8, 4, 6), torch.randn(2, 8, 8, 12)], target)
    assert not re.search(r"host.alloc.* f32\[2, 8, 16, 24\]", record.text["loop"])


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float16, True), (torch.int64, False), (torch.bool, False)]
)
def test_a_gpu_transposes_in_shared_memory(target, dtype, dynamic):
    def function(x, y):
        return (x.mT * y.mT).contiguous(), y * x

    x, y = torch.randint(-3, 3, (2, 12, 70, 88)).to(dtype)
    record = moved(function, x, y.mT.contiguous().mT, target=target, dynamic=dynamic)
    assert "gpu.write" in record.text["gpu"]


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("shape", [(5, 600), (70, 40)])
def test_a_gpu_scans_whole_vectors_in_both_directions(target, shape):
    def function(x):
        return x.cumsum(1, dtype=x.dtype), x.flip(1).cumsum(1, dtype=x.dtype).flip(1)

    record = moved(function, torch.randint(-9, 9, shape, dtype=torch.int32), target=target)
    assert all(re.search(r"st\.global\.v[24]", ptx) for ptx in record.code["ptx"])
