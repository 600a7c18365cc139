"""The reference for float64 results, against mpmath at 40 digits."""

import math

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stepwell.testing import Input, Program
from stepwell.testing.expectations import Expectation
from stepwell.testing.extended import extended_precision

exp, erf, sqrt = (np.frompyfunc(f, 1, 1) for f in (mpmath.exp, mpmath.erf, mpmath.sqrt))


def softmax(x):
    return exp(x) / exp(x).sum(-1, keepdims=True)


def centred(x):
    return x - x.sum(-1, keepdims=True) / x.shape[-1]


def variance(x, correction=0):
    return (centred(x) ** 2).sum(-1, keepdims=True) / (x.shape[-1] - correction)


def gradient(function, x, weights):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, weights)[0]


# Adding 1,000 makes float64 lose digits.
CASES = {
    "product": (lambda x, y: (x + 1000) @ y.T - 1000 * y.sum(1), lambda x, y: x @ y.T),
    "convolution": (
        lambda x, y: F.conv1d((x + 1000)[:, None], y[:, None], -1000 * y.sum(1))[..., 0],
        lambda x, y: x @ y.T,
    ),
    "variance": (lambda x, y: (x + 1000).var(1, keepdim=True), lambda x, y: variance(x, 1)),
    "layer norm": (
        lambda x, y: F.layer_norm(x + 1000, (40,), eps=0.5),
        lambda x, y: centred(x) / sqrt(variance(x) + 0.5),
    ),
    "erf": (lambda x, y: x.erf() + 1000 - 1000, lambda x, y: erf(x)),
    "attention": (
        lambda x, y: F.scaled_dot_product_attention(x[None], y[None] + 1000, y[None])[0],
        lambda x, y: softmax(x @ y.T / mpmath.sqrt(40)) @ y,
    ),
    "gradient": (
        lambda x, y: gradient(lambda x: (x + 1000).softmax(1), x, y),
        lambda x, y: softmax(x) * (y - (softmax(x) * y).sum(1, keepdims=True)),
    ),
}


@pytest.mark.parametrize(("function", "exactly"), CASES.values(), ids=CASES)
def test_it_errs_far_less_than_float64(function, exactly):
    x, y = torch.randn(2, 6, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    with mpmath.workdps(40):
        want = exactly(*(np.frompyfunc(mpmath.mpf, 1, 1)(each.numpy()) for each in (x, y))).astype(float)
    with extended_precision():
        got = function(x, y)
    error, plain_error = (np.abs(each.numpy() - want).max() for each in (got, function(x, y)))
    assert plain_error > 0
    assert error <= plain_error / 50


def test_remainders_follow_views_updates_and_copies():
    x = torch.arange(1.0, 7.0, dtype=torch.float64).view(2, 3)
    with extended_precision():
        tiny = x * 2.0**-56
        sums = x + tiny
        sums.mT[1:].mul_(2)
        kept = torch.cat([x, sums]).flip(0)[:2].flip(0) - x * torch.tensor([1, 2, 2])
    assert torch.equal(kept, tiny * torch.tensor([1, 2, 2]))


def test_special_values_stay_where_eager_has_them():
    x = torch.tensor([[1, math.inf], [2, -math.inf], [math.nan, 3], [4, 4]], dtype=torch.float64)
    with extended_precision():
        got = x.softmax(1), x.sum(1), x.exp().amin(1)
    torch.testing.assert_close(got, (x.softmax(1), x.sum(1), x.exp().amin(1)), equal_nan=True)


def test_a_float64_result_is_judged_by_it():
    program = Program((Input((2000,), torch.float64, values="fine"),), ("v0 = x0 + 1000 - 1000",), ("v0",))

    def erring(times, seed):
        results = program.run(seed)
        return results | {"v0": results["x0"] + times * (results["v0"] - results["x0"])}

    expectation = Expectation(program, "cpu")
    assert not list(expectation.differences(lambda seed: erring(0, seed)))
    assert list(expectation.differences(lambda seed: erring(3, seed)))
