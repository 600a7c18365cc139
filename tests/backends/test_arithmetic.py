"""Each scalar function's machine code against its reference, on ordinary and on awkward numbers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.lowered import TARGETS, compile_recording, device_of

import stepwell
from stepwell.backends.compile.driver import compile_module, interpret_module
from stepwell.dialects.core.types import DType
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.scalar.functions import FUNCTIONS
from stepwell.lowering.settings import Settings

NATIVE = [target for target in TARGETS if target not in ("emulator", "sm_80")]
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-40, 1e-8, 88.7, -103.0, 3e38, math.inf, -math.inf, math.nan]


def operands(dtype):
    """Every pair of awkward numbers, and then many ordinary ones."""
    torch.manual_seed(0)
    if dtype.is_float:
        awkward, ordinary = torch.tensor(AWKWARD), torch.randn(2, 20_000) * 10 ** torch.randn(2, 20_000)
    else:
        bits = 8 * dtype.bytes
        awkward = torch.tensor([0, 1, -1, 7, -7, bits - 1, bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
        ordinary = torch.randint(-100, 100, (2, 200))
    return list(torch.cat([torch.cartesian_prod(awkward, awkward).T, ordinary], 1).to(TORCH[dtype]))


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.I64, DType.I8, DType.U8, DType.BOOL], ids=str)
def test_functions_match_their_references(dtype, target):
    x, y = operands(dtype)
    names = [
        name
        for name, f in FUNCTIONS.items()
        if dtype in f.dtypes and name not in ("select", "fma", "exp2_flush", "recip_flush")
    ]
    buffer = f"[{len(x)}]{{1}}"
    lines = [
        f"%{name} = {name} {', '.join(['%x', '%y'][: FUNCTIONS[name].arity])}\n"
        f"%{name}_out = graph.materialize %{name} : {'bool' if FUNCTIONS[name].compares else dtype}{buffer}"
        for name in names
    ]
    returned = ", ".join(f"%{name}_out" for name in names)
    text = "\n".join(
        [
            "stepwell 1",
            f"graph.func @f (%x: {dtype}{buffer}, %y: {dtype}{buffer}) {{",
            *lines,
            f"return {returned}",
            "}",
        ]
    )
    device = device_of(target)
    got, _ = compile_module(stepwell.parse(text), Settings(target, device))([], [x.to(device), y.to(device)])
    want, _ = interpret_module(stepwell.parse(text))([], [x, y])
    for name, ours, reference in zip(names, got, want, strict=True):
        limits = torch.finfo(ours.dtype) if ours.is_floating_point() else None
        # Near its zeros lgamma has an absolute error only.
        tolerance = (
            {"rtol": 8 * limits.eps, "atol": 8 * limits.eps * (1 if name == "lgamma" else limits.tiny)}
            if limits
            else {}
        )
        torch.testing.assert_close(
            ours.cpu(), reference, equal_nan=True, msg=lambda m, name=name: f"{name}: {m}", **tolerance
        )


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf])
def test_own_approximations_are_within_a_few_ulps(function, target):
    x = torch.cat(
        [torch.linspace(-80, 80, 100_001), torch.linspace(-4, 4, 400_001), torch.logspace(-30, 0, 1000)]
    )
    got = compile_recording(function, target)[0](x.to(device_of(target))).cpu()
    exact = function(x.double())
    assert ((got - exact).abs() / torch.from_numpy(np.spacing(exact.abs().float().numpy()))).max() <= 4


def test_a_cpu_s_ranged_functions_are_within_two_ulps_on_both_sides_of_their_range():
    def functions(x):
        return x.sin(), x.cos(), x.log(), x.log1p()

    any_bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0))
    turns, edges = torch.arange(90_000.0).double() * torch.pi / 2, [0.0, -0.0, 1, -1, 1e-45, torch.inf]
    parts = turns.float(), torch.linspace(-8, 8, 200_001), torch.tensor(edges)
    x = torch.cat([any_bits.int().view(torch.float32), *parts])
    for got, exact in zip(compile_recording(functions, "cpu")[0](x), functions(x.double()), strict=True):
        finite, spacing = exact.isfinite(), torch.from_numpy(np.spacing(exact.abs().float().numpy()))
        assert ((got - exact).abs() / spacing)[finite].max() <= 2
        assert torch.equal(got.signbit()[finite], exact.signbit()[finite])
        torch.testing.assert_close(got[~finite], exact[~finite].float(), equal_nan=True)


@pytest.mark.parametrize("target", NATIVE)
def test_division_and_root_after_a_product_round_as_eager_does(target):
    def epilogue(a, b, x, y):
        picked = torch.where((a @ b) == 0, x, y)
        return picked / y, picked.sqrt()

    x, y = (values[: 64 * 256].view(64, 256).to(device_of(target)) for values in operands(DType.F32))
    a, b = x.new_zeros(64, 16).half(), x.new_zeros(16, 256).half()
    compiled, record = compile_recording(epilogue, target)
    exact = (x.double() / y.double()).float(), x.double().sqrt().float()
    torch.testing.assert_close(compiled(a, b, x, y), exact, rtol=0, atol=0, equal_nan=True)
    assert record.launches == 1


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_relaxed_activations_are_within_a_rounding_for_every_input(dtype, target):
    def activations(x):
        return torch.tanh(x), torch.sigmoid(x), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device_of(target))
    x = x[~(x.abs() > 1e30)]  # past that, float32 overflows inside GELU
    compiled, record = compile_recording(activations, target)
    for n, (got, exact) in enumerate(zip(compiled(x), activations(x.double()), strict=True)):
        # GELU's negative tail cancels in float32, for eager too.
        noise = max(2e-6 if n >= 3 else 0, torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps, 1e-35)
        torch.testing.assert_close(
            got.double(), exact, rtol=torch.finfo(dtype).eps, atol=noise, equal_nan=True
        )
    assert "recip_flush" in record.text["loop"]


def slopes(x):
    backward, ones = torch.ops.aten, torch.ones_like(x)
    of_gelu = (backward.gelu_backward(ones, x, approximate=form) for form in ("none", "tanh"))
    return backward.silu_backward(ones, x), *of_gelu


@pytest.mark.parametrize("target", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_slopes_of_activations_are_within_a_rounding_for_every_16_bit_input(dtype, target):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype if dtype.itemsize == 2 else torch.float16)
    x = x[~(x.abs() > 1e18) | x.isinf()].to(device_of(target), dtype)  # past that, a square overflows
    compiled, _ = compile_recording(slopes, target)
    for got, exact in zip(compiled(x), slopes(x.double()), strict=True):
        # Each slope passes through zero as a sum of two terms, and ends as one.
        torch.testing.assert_close(
            got.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-6, equal_nan=True
        )


@pytest.mark.parametrize("target", NATIVE)
def test_bfloat16_is_divided_by_a_constant_without_dividing(target):
    def quotients(x):
        return [x / torch.full_like(x, divisor) for divisor in (3, -13.875, 255, 0.1)]

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).to(device_of(target))
    x = x[~(x.abs() < 1e-30)]  # a subnormal quotient can be a tie
    compiled, record = compile_recording(quotients, target)
    torch.testing.assert_close(compiled(x), quotients(x), rtol=0, atol=0, equal_nan=True)
    assert "div" not in record.text["loop"].replace("_div", "")


@pytest.mark.parametrize("target", NATIVE)
def test_the_slopes_of_activations_in_float32_err_no_more_than_eagers(target):
    x = torch.linspace(-12, 12, 20_001, device=device_of(target))
    for got, eager, exact in zip(
        compile_recording(slopes, target)[0](x), slopes(x), slopes(x.double()), strict=True
    ):
        assert (got - exact).norm() <= 1.5 * (eager - exact).norm()
