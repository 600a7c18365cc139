"""The GPU's short ways to decode packed numbers and to round to bfloat16 keep every bit."""

from contextlib import nullcontext

import pytest
import torch
from support.eager import EXACT, same
from support.lowered import GPU_TARGETS, compile_recording, device_of
from support.ptx import thread_by_thread

pytestmark = pytest.mark.parametrize("target", [each for each in GPU_TARGETS if each != "sm_80"])


def ptx_after_checking(function, operands, target):
    compiled, record = compile_recording(function, target)
    operands = [x.to(device_of(target)) for x in operands]
    with thread_by_thread() if device_of(target) == "cpu" else nullcontext():
        same(compiled(*operands), function(*operands), **EXACT)
    return "".join(record.code["ptx"])


def test_fields_of_bytes_and_words_become_floats(target):
    def decoded(x, word):
        signed = x.view(torch.int8)
        fields = x, signed, x >> 4, signed >> 4, (signed >> 2) & 7, (x & 15).int() - 8, (word >> 20) & 15
        return [field.float() - 3 for field in fields]

    operands = torch.arange(1024).mul(77).byte(), torch.randint(-(2**31), 2**31, (1024,)).int()
    assert "cvt.rn.f32" not in ptx_after_checking(decoded, operands, target)


def test_what_wraps_around_is_no_field(target):
    def decoded(x):
        wrapped = (x & 15) - 8, x + 1, ((x >> 1) + 100).to(torch.int8), (x.to(torch.int8) >> 1).byte(), x & 5
        return [each.float() for each in wrapped]

    ptx_after_checking(decoded, [torch.arange(1024).mul(77).byte()], target)


def test_bfloat16_arithmetic_rounds_in_the_same_instruction(target):
    def chained(x, y, code):
        return [each.float() for each in (x * y, x + y, x - y, x * 0.5, x * 0.3, (code.to(x.dtype) - 8) * y)]

    x, y = torch.randint(-(2**15), 2**15, (2, 2048)).short().view(torch.bfloat16)
    x[:4], y[1024:] = torch.tensor([0.0, -0.0, torch.inf, 1e-39]), x[1024:] * torch.randn(1024)
    ptx = ptx_after_checking(chained, (x, y, torch.arange(2048).byte()), target)
    assert all(f"{name}.rn.bf16x2" in ptx for name in ("add", "sub", "mul"))


@pytest.mark.parametrize(("dtype", "pair"), [(torch.bfloat16, "bf16x2"), (torch.float16, "f16x2")])
def test_neighbours_are_computed_and_rounded_as_pairs(dtype, pair, target):
    def chained(x, y, wide):
        return (x * y + x).relu(), torch.minimum(x, y) - y, x * 0.3, (wide.to(dtype) * 0.5 + y).float() * 3

    x, y = torch.randint(-(2**15), 2**15, (2, 1 << 15)).short().view(dtype)
    x[:4], y[1024:] = torch.tensor([0.0, torch.nan, torch.inf, 1e-7]), x[1024:] * torch.randn(31 << 10)
    ptx = ptx_after_checking(chained, (x, y, torch.randn(1 << 15)), target)
    assert all(f"{name}.{pair}" in ptx for name in ("add.rn", "sub.rn", "mul.rn", "max.NaN", "min.NaN"))


def test_neighbours_are_rounded_to_float8_as_pairs(target):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    ptx = ptx_after_checking(lambda x: (x.float() * 1.0001).to(torch.float8_e4m3fn), [x], target)
    assert "satfinite.e4m3x2" in ptx
