"""Products that are deep enough for cache blocking, at ragged and changing sizes."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import assert_as_accurate_as_eager, compile_recording, run_and_check

PRODUCTS = {
    "rows by columns": (torch.mm, lambda n: [(n, 600), (600, 75)]),
    "transposed weights": (F.linear, lambda n: [(n, 603), (75, 603)]),
    "changing depth": (F.linear, lambda n: [(30, 20 * n), (75, 20 * n)]),
    "one row": (torch.mm, lambda n: [(1, 20 * n), (20 * n, 1500)]),
    "window": (lambda x, w: F.conv1d(x, w, padding=2), lambda n: [(2, 300, n), (40, 300, 3)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_blocked_product(name):
    function, shapes = PRODUCTS[name]
    compiled, record = compile_recording(function, "cpu", dynamic=None)
    torch.manual_seed(0)
    for n in (37, 50, 3, 301):
        inputs = [torch.randn(shape) for shape in shapes(n)]
        assert_as_accurate_as_eager(compiled(*inputs), function, inputs)
    assert "tile.scratch" in record.text["cpu"]


def test_a_sum_down_columns_of_equal_elements_drifts_no_more_than_eager_s():
    torch.manual_seed(0)
    run_and_check(lambda x: x.sum(0), [torch.randn(300).repeat(72, 1)], "cpu")


def test_short_axes_that_are_long_together_get_partial_sums():
    """A single float32 sum of these 3,600 terms errs four times as much."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 4, 40, 40), torch.randn(8, 4, 30, 30)
    exact = F.conv2d(x.double(), weight.double())
    got = compile_recording(lambda *xs: F.conv2d(*xs), "cpu")[0](x, weight)
    assert (got - exact).norm() < 3e-7 * exact.norm()
