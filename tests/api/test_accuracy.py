"""The accuracy rule catches planted faults, and passes correct programs that round differently."""

import math

import numpy as np
import pytest
import torch

from stepwell.accuracy import Sample, in_float64, judge, judge_each, perturbed


def normal(seed, *shapes, dtype=torch.float32):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(dtype) for shape in shapes]


def verdict(ours, eager, make):
    def draw(number):
        inputs = make(number)
        return Sample(ours(*inputs), eager(*inputs), eager(*in_float64(inputs)))

    return judge(draw)


def accumulating_in_16_bits(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for k in range(0, len(b), 16):
        total += a[:, k : k + 16] @ b[k : k + 16]
    return total


def in_tf32(a, b):
    a, b = ((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for x in (a, b))
    return a @ b


def in_one_serial_run(x):
    return torch.from_numpy(np.add.accumulate(x.numpy(), axis=-1)[..., -1].copy())


def exp_off_by_16_ulps(x):
    return (x.exp().view(torch.int32) + 16).view(torch.float32)


def row_sums(x):
    return x.sum(-1)


FAULTS = {
    "float16 accumulator": (accumulating_in_16_bits, torch.mm, [(24, 4096), (4096, 24)], torch.float16),
    "bfloat16 accumulator": (accumulating_in_16_bits, torch.mm, [(24, 4096), (4096, 24)], torch.bfloat16),
    "TF32": (in_tf32, torch.mm, [(24, 64), (64, 24)], torch.float32),
    "dropped term": (lambda x: row_sums(x[:, 1:]), row_sums, [(24, 4096)], torch.float32),
    "dropped term in float16": (lambda x: row_sums(x[:, 1:]), row_sums, [(24, 512)], torch.float16),
    "dropped term of a lone sum": (lambda x: x[1:].sum(), torch.sum, [(4096,)], torch.float32),
    "serial run": (in_one_serial_run, row_sums, [(24, 8192)], torch.float32),
    "exp": (exp_off_by_16_ulps, torch.exp, [(100,)], torch.float32),
    "exp of one number": (exp_off_by_16_ulps, torch.exp, [()], torch.float32),
}


@pytest.mark.parametrize("has_one_input", [False, True], ids=["drawn", "perturbed"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, has_one_input):
    ours, eager, shapes, dtype = FAULTS[name]
    for seed in (0, 1000, 2000):

        def make(number, seed=seed):
            if has_one_input:
                return perturbed(normal(seed, *shapes, dtype=dtype), number)
            return normal(seed + number, *shapes, dtype=dtype)

        assert not verdict(ours, eager, make).holds
        assert verdict(eager, eager, make).holds


def erring(ours, eagers=lambda number: 1e-3, size=100):
    """Results of 1 whose errors are functions of the draw's number."""
    exact = torch.ones(size, dtype=torch.float64)
    return lambda n: Sample((exact + ours(n)).float(), (exact - eagers(n)).float(), exact)


@pytest.mark.parametrize(
    ("first", "later", "holds", "draws"),
    [
        (1.9, 100, True, 1),
        (2.1, 1.4, True, 33),
        (2.1, 1.6, False, 33),
        (15, 0, True, 100),
        (17, 0, False, 1),
    ],
)
def test_errors_are_measured_in_eagers(first, later, holds, draws):
    accuracy = judge(erring(lambda n: 1e-3 * (later if n else first * 0.999)))
    assert (accuracy.holds, accuracy.draws) == (holds, draws)


@pytest.mark.parametrize(
    ("first", "later", "holds"), [(2, 9, True), (3, 2, False), (5, 0, True), (5, 2, False), (33, 0, False)]
)
def test_where_eager_is_exact_errors_are_measured_in_ulps(first, later, holds):
    assert judge(erring(lambda n: 2**-23 * (later if n else first), lambda n: 0)).holds == holds


def test_eagers_luck_with_a_lone_number_does_not_make_a_miss_far():
    def lucky(number):
        return 1e-3 if number else 0

    assert judge(erring(lambda n: 1e-3, lucky, size=1)).holds
    assert not judge(erring(lambda n: 0 if n else 17e-3, lucky, size=1)).holds


@pytest.mark.parametrize("spoilt", [0, 7])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_value_is_a_fault_on_any_input(special, spoilt):
    accuracy = judge(erring(lambda n: special if n == spoilt else 0 if n else 3e-3))
    assert "NaN or inf in other places" in accuracy.problem and accuracy.draws == spoilt + 1


def test_dtypes_and_integers_are_exact_and_the_sign_of_zero_is_free():
    zeros, counts = torch.zeros(3), torch.arange(3) + 2**60
    samples = {
        "dtype": Sample(zeros.double(), zeros, zeros),
        "shape": Sample(zeros[:2], zeros, zeros),
        "integers": Sample(counts + 1, counts, counts),
        "zero": Sample(-zeros, zeros, zeros),
    }
    assert [name for name, each in judge_each(lambda number: samples).items() if each.holds] == ["zero"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_perturbed_input_is_of_the_same_kind(dtype):
    x = normal(0, (4, 50), dtype=dtype)[0][1:, 1::2].expand(2, 3, 25).requires_grad_()
    mask = torch.tensor([0, 1, torch.finfo(dtype).min, -math.inf], dtype=dtype)
    inputs = {"x": x, "rest": (mask, torch.arange(3), 0.5)}
    moved = perturbed(inputs, 1)
    assert perturbed(inputs, 0) is inputs
    assert (moved["x"].stride(), moved["x"].storage_offset()) == (x.stride(), x.storage_offset())
    assert moved["x"].requires_grad and (moved["x"] != x).float().mean() > 0.7
    torch.testing.assert_close(moved["x"], x, rtol=0.02, atol=0)
    torch.testing.assert_close(moved["rest"], inputs["rest"], rtol=0, atol=0)
    assert torch.equal(moved["x"], perturbed(inputs, 1)["x"])
    assert not torch.equal(moved["x"], perturbed(inputs, 2)["x"])
