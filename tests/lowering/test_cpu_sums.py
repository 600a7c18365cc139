"""How much a CPU's sums round."""

import pytest
import torch
from support.lowered import run_and_check

from stepwell.testing import Input, Program, check_levels


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_sum_of_equal_elements_does_not_drift(dim):
    torch.manual_seed(0)
    run_and_check(
        lambda x: x.sum(dim), [torch.randn(40).repeat(70_000, 1).movedim(0, dim).contiguous()], "cpu"
    )


def test_the_gradient_kernels_round_large_scores_as_the_forward_one_does():
    """Otherwise a weight near 1 is off by the last place of its score."""
    inputs = tuple(Input((1, 2, n, 64), torch.float32, values="fine") for n in (8, 17, 17))
    statements = ("v0 = F.scaled_dot_product_attention(x0 * 30, x1, x2)",)
    check_levels(Program(inputs, statements, ("v0",), by=(2,)), ())
