"""8-bit floats, wide unsigned integers, and products of 8-bit operands."""

import re
from functools import partial

import pytest
import torch
from support.hopper import assembler_log
from support.lowered import TARGETS, compile_recording, device_of, run_and_check
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn import functional as F

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16


def assert_same_bits(function, arguments, target, eager_device=None):
    wanted = function(*(x.to(eager_device or device_of(target)) for x in arguments))
    arguments = [x.to(device_of(target)) for x in arguments]
    compiled, record = compile_recording(function, target)
    for got, want in zip(compiled(*arguments), wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        got, want = got.cpu(), want.cpu()
        if want.is_floating_point():
            assert torch.equal(got.double().isnan(), want.double().isnan())
            got, want = (x.double().nan_to_num(0.0).view(torch.int64) for x in (got, want))
        assert got.tolist() == want.tolist()
    return record


@pytest.mark.parametrize("target", TARGETS)
def test_every_float8_widens_and_every_neighbour_rounds_as_in_eager(target):
    def casts(codes, x):
        widened = [codes.view(dtype).to(wide) for dtype in (E4M3, E5M2) for wide in (torch.float32, BF16)]
        return *widened, x.to(E4M3), x.to(E5M2), x.to(E5M2).to(E4M3), torch.full_like(x, 0.3, dtype=E4M3)

    upper = torch.arange(0, 1 << 16, 4, dtype=torch.int32) << 16
    x = torch.cat([upper - 1, upper, upper + 1]).view(torch.float32)
    assert_same_bits(casts, (torch.arange(256).byte(), x), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_integers(dtype, target):
    def compute(x, y, fractions):
        casts = x.double(), x.long(), x.to(torch.int16), fractions.to(dtype), x.bool()
        return (
            *casts,
            x * y,
            x ^ y,
            x == y,
            x.sort().values,
            torch.cat([x, y])[1::2].clone(),
            torch.ones_like(x),
        )

    torch.manual_seed(0)
    x, y = torch.randint(-(2**63), 2**63 - 1, (2, 37)).to(dtype)
    # On a GPU, eager has no arithmetic for these dtypes.
    assert_same_bits(compute, (x, y, torch.rand(37).double() * torch.iinfo(dtype).max), target, "cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_views_as_a_dtype_of_another_width(target):
    def views(x):
        words = x + 1
        return [words.view(dtype).clone() for dtype in (torch.uint8, torch.float16, torch.int64)]

    torch.manual_seed(0)
    assert_same_bits(views, (torch.randint(-(2**31), 2**31 - 1, (3, 10), dtype=torch.int32),), target)


@pytest.mark.parametrize("target", [*TARGETS, "emulator_sm_80"])
@pytest.mark.parametrize(("m", "n", "k"), [(24, 40, 72), (40, 24, 2200), (17, 72, 2048)])
def test_int8_products_are_exact(m, n, k, target):
    torch.manual_seed(0)
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8).to(device_of(target)) for rows in (m, n))
    a[0], b[0], b[1, 1:] = -128, -128, 127
    compiled, record = compile_recording(lambda a, b: torch._int_mm(a, b.T), target)
    assert torch.equal(compiled(a, b).double(), a.double() @ b.double().T)
    assert target == "cpu" or "mma" in record.text["gpu"]


@pytest.mark.parametrize("target", TARGETS)
def test_an_operator_that_is_given_its_result_s_dtype(target):
    def run(a, b):
        product, scaled = torch.ops.aten.mm.default, torch.ops.aten.mul.Scalar
        return out_dtype(product, torch.int32, a, b.T), out_dtype(scaled, torch.int32, a, 2.5)

    torch.manual_seed(0)
    operands = [torch.randint(-128, 128, (rows, 72), dtype=torch.int8) for rows in (24, 40)]
    record = assert_same_bits(run, operands, target, "cpu")
    assert target == "cpu" or "mma" in record.text["gpu"]


@pytest.mark.parametrize("target", TARGETS)
def test_int8_weights_with_their_scales(target):
    def run(x, weight, scales):
        if x.dtype is torch.float64:
            return F.linear(x, weight.double()) * scales
        return torch._weight_int8pack_mm(x, weight, scales)

    torch.manual_seed(0)
    weight = torch.randint(-128, 128, (96, 64), dtype=torch.int8)
    assert (
        run_and_check(run, (torch.randn(9, 64).to(BF16), weight, torch.rand(96).to(BF16)), target).launches
        == 1
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("left", "right"), [((), ()), ((48, 1), (1, 144)), ((48, 3), (3, 2)), ((1, 3), (3, 144))], ids=str
)
def test_float8_products_with_scales_by_tensor_row_or_block(left, right, target):
    torch.manual_seed(0)
    m, n, k, device = 48, 144, 384, device_of(target)
    a, b, bias = torch.randn(m, k).to(E4M3), torch.randn(n, k).to(E4M3).T, torch.randn(n).to(BF16)
    scales = torch.rand(left), torch.rand(right)
    compiled, _ = compile_recording(lambda *given: torch._scaled_mm(*given, out_dtype=torch.float32), target)
    got = compiled(*(x.to(device) for x in (a, b, *scales, bias)))
    want = (a.double() * by_element(scales[0], (m, k))) @ (b.double() * by_element(scales[1], (k, n))) + bias
    torch.testing.assert_close(got.cpu(), want.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("target", [*TARGETS, "emulator_sm_80"])
@pytest.mark.parametrize(
    ("left", "right", "fast", "dynamic"),
    [((48, 1), (1, 144), False, False), ((), (), True, True), ((48, 3), (3, 2), False, False)],
    ids=str,
)
def test_float8_products_that_are_rounded(left, right, fast, dynamic, target):
    """Sums of these few small whole numbers are exact, even with the digits that the tensor cores keep."""
    torch.manual_seed(0)
    m, n, k = 48, 144, 384
    a, b = (torch.randint(-3, 4, (rows, k)).to(E4M3) for rows in (m, n))
    scales = [2.0 ** torch.randint(3, shape) for shape in (left, right)]
    product = partial(torch._scaled_mm, out_dtype=BF16, use_fast_accum=fast)
    compiled, record = compile_recording(
        lambda a, b, *scales: product(a, b.T, *scales), target, dynamic=dynamic
    )
    got = compiled(*(x.to(device_of(target)) for x in (a, b, *scales)))
    want = (a.double() * by_element(scales[0], (m, k))) @ (b.double().T * by_element(scales[1], (k, n)))
    assert torch.equal(got.cpu(), want.to(BF16))
    assert any("k32.f32.e4m3.e4m3" in ptx for ptx in record.code["ptx"]) == (target in ("emulator", "sm_90"))


def test_hopper_multiplies_bytes_that_come_by_tma():
    def run(a, b):
        return torch._int_mm(a, b.T)

    a, b = (torch.randint(-128, 128, (rows, 512), dtype=torch.int8) for rows in (136, 72))
    compiled, record = compile_recording(run, "emulator")
    assert torch.equal(compiled(a, b).double(), a.double() @ b.double().T)
    (ptx,) = record.code["ptx"]
    assert "k32.s32.s8.s8" in ptx and len(set(re.findall(r"gpu.tma_load (%\d+)", record.text["gpu"]))) == 2
    assert "serialized" not in assembler_log(ptx)


def by_element(scales, shape):
    for dim, size in enumerate(scales.shape):
        if size not in (1, shape[dim]):
            scales = scales.repeat_interleave(128, dim).narrow(dim, 0, shape[dim])
    return scales.double()


def test_quantising_the_activations_takes_no_kernel_of_its_own():
    def run(x, weight, weight_scale):
        scale = x.abs().amax(1, keepdim=True).float() / 448
        return torch._scaled_mm((x / scale).to(E4M3), weight.T, scale, weight_scale, out_dtype=BF16)

    compiled, record = compile_recording(run, "emulator")
    compiled(torch.randn(16, 128).to(BF16), torch.randn(64, 128).to(E4M3), torch.rand(1, 64))
    assert record.launches == 2


@pytest.mark.parametrize("target", TARGETS)
def test_logsumexp_is_infinite_where_eagers_is(target):
    def function(many, x):
        return many.logsumexp((0, 1)), x.logsumexp((0, 2)), x[:, :, :0].logsumexp(2), x[0, 0, 0].logsumexp(0)

    x = torch.randn(2, 5, 3)
    x[0, 1, 1], x[:, 2], x[1, 3, :2] = torch.inf, -torch.inf, torch.tensor([torch.nan, torch.inf])
    run_and_check(function, [torch.zeros(300, 220).half(), x], target)
