"""The PTX of each kind of kernel, run thread by thread."""

import pytest
import torch
import torch.nn.functional as F
from support.hopper import halves, pinned
from support.lowered import compile_recording, run_and_check
from support.ptx import thread_by_thread

from stepwell.backends.cuda import mma
from stepwell.dialects.gpu import swizzle

BF16 = torch.bfloat16
BOTH = pytest.mark.parametrize("target", ["emulator", "emulator_sm_80"])


@pytest.fixture(autouse=True)
def in_ptx():
    with thread_by_thread():
        yield


def int4_linear(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 64)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))


def int4_operands(rows):
    x, scales = halves((rows, 384), (72, 6, 1), dtype=BF16)
    return x, torch.randint(256, (72, 192), dtype=torch.uint8), scales


@BOTH
def test_weights_are_decoded_into_the_fragments_of_a_left_operand(target):
    assert "prologue_in_registers" in run_and_check(int4_linear, int4_operands(19), target).text["loop"]


@BOTH
def test_attention_multiplies_transposed_values_and_its_own_weights(target):
    run_and_check(F.scaled_dot_product_attention, halves((1, 1, 40, 64), *[(1, 1, 150, 64)] * 2), target)


def test_the_blocks_of_a_cluster_trade_their_partial_sums():
    with pinned(m=64, n=64, k=64, along="k", cluster_size=4, resident_blocks=None):
        record = run_and_check(F.linear, halves((40, 320), (56, 320), (56,)), "emulator")
    assert "st.async" in record.code["ptx"][0]


def test_each_warp_finishes_some_of_many_column_sums():
    record = run_and_check(lambda x: x - x.amax(0), halves((512, 2304)), "emulator")
    assert record.code["ptx"][0].count("bar.sync") == 2


@pytest.mark.parametrize(
    ("dtype", "k"), [(torch.int8, 32), (torch.int8, 320), (torch.int8, 41), (torch.float8_e4m3fn, 320)]
)
def test_the_descriptors_of_8_bit_operands(dtype, k):
    def product(a, b, one):
        return (
            torch._scaled_mm(a, b.T, one, one, out_dtype=BF16)
            if a.is_floating_point()
            else torch._int_mm(a, b.T)
        )

    a, b = (torch.randint(-4, 5, (rows, k)).to(dtype) for rows in (70, 48))
    compiled, record = compile_recording(product, "emulator")
    got = compiled(a, b, torch.ones(()))
    assert torch.equal(got, (a.double() @ b.double().T).to(got.dtype))
    assert "k32" in record.code["ptx"][-1]


@pytest.mark.parametrize(
    ("module", "name", "spoil"),
    [
        (swizzle, "chunk_mask", lambda mask: mask // 2 & ~15),
        (mma, "_fragment_order", lambda points: points[::-1]),
    ],
)
def test_a_fault_that_the_emulator_cannot_see_shows(module, name, spoil, monkeypatch):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: spoil(right(*given)))
    with pytest.raises(AssertionError, match="result 0"):
        run_and_check(int4_linear, int4_operands(19), "emulator")
