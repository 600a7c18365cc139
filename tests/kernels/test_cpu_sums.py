"""How much a CPU's sums round."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled

from stepwell.testing.levels import check_levels
from stepwell.testing.programs import Input, Program

in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def row_sums(x):
    return compiled(lambda x: x.sum(-1))(x)


@in_each_dtype
def test_lanes_that_cancel_leave_the_small_terms_whole(dtype):
    large = 4 / torch.finfo(dtype).eps
    row = torch.tensor([large, -large, 1, 1, 1, 1, 1, 0.25], dtype=dtype)
    rows = torch.stack([row.roll(n) for n in range(8)])
    assert row_sums(rows).tolist() == [5.25] * 8


@in_each_dtype
def test_extreme_terms(dtype):
    most, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny / 8
    pairs = [(math.inf, 1), (-math.inf, 1), (math.inf, -math.inf), (math.nan, 1), (least, least), (0, 0)]
    pairs += [(most / divisor, most / divisor) for divisor in (1, 2, *range(8, 130))]
    rows = F.pad(torch.tensor(pairs, dtype=dtype), (0, 6))
    torch.testing.assert_close(row_sums(rows), rows.sum(-1), rtol=0, atol=0, equal_nan=True)


def test_gradients_through_the_tanh_of_a_dot_product_that_cancels():
    def floats(*shape, **recipe):
        return Input(shape, torch.float64, **recipe)

    # The unused integers make the floats those on which plain sums err by twice the bound.
    inputs = (
        Input((3, 5, 17), torch.int32),
        Input((1,), torch.int64, below=5),
        Input((3, 1, 17), torch.int32),
        floats(1, 2, 7, 64),
        floats(1, 2, 2, 64, values="fine"),
        floats(1, 2, 2, 64, layout="transposed", values="fine"),
        floats(1, 2, values="fine"),
        floats(2, 64, layout="transposed"),
        floats(2, values="fine"),
    )
    statements = "v0 = F.scaled_dot_product_attention(x3, x4, x5, x6)", "v1 = F.linear(v0, x7, x8).tanh()"
    check_levels(Program(inputs, statements, ("v1",), by=(3, 4, 5, 7, 8)), ())


def test_float64_attention_sums_its_scores_in_short_runs():
    # The bfloat16 part makes the random numbers those on which runs of 32 terms break the bound.
    inputs = (
        Input((1, 33), torch.bfloat16),
        Input((1, 33), torch.bfloat16, values="fine"),
        Input((33, 7), torch.bfloat16),
        Input((1, 2, 3, 64), torch.float64, "stepped"),
        Input((1, 2, 7, 64), torch.float64, values="fine"),
        Input((1, 2, 7, 64), torch.float64, "transposed", "fine"),
        Input((3, 7), torch.bool),
        Input((1,), torch.int64, "offset", below=2),
        Input((1, 1, 3, 64), torch.float64, values="fine"),
    )
    statements = (
        "v0 = x0 * x1",
        "v1 = v0 @ x2",
        "v2 = F.scaled_dot_product_attention(x3, x4, x5, x6)",
        "v3 = v2.index_copy_(1, x7, x8)",
    )
    check_levels(Program(inputs, statements, ("v2", "v0", "v1", "v3"), by=(1, 3)), ())
