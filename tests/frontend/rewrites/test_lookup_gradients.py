"""The backward passes of `embedding_bag` and `grid_sample` compile, and agree with eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import check_gradients, same

from stepwell.frontend.rewrites.grid_sample import GRID_SAMPLE_BACKWARD, grid_sample_backward


@pytest.mark.parametrize(("mode", "dynamic"), [("sum", False), ("mean", True)])
def test_embedding_bag(on, mode, dynamic):
    def bags(table, indices, offsets, *weights):
        (weights,) = weights or [None]
        return F.embedding_bag(
            indices,
            table,
            offsets,
            mode=mode,
            per_sample_weights=weights,
            padding_idx=2,
            include_last_offset=True,
        )

    def make():
        # The second bag is empty, and the third holds only padding.
        given = on.randn(6, 7), on.tensor([1, 2, 1, 2, 5, 0, 5, 1]), on.tensor([0, 3, 3, 4, 8])
        return (*given, on.randn(8)) if mode == "sum" else given

    check_gradients(compiled, bags, make, dynamic)


@pytest.mark.parametrize(("padding", "dynamic"), [("zeros", False), ("reflection", True)])
def test_grid_sample(on, padding, dynamic):
    def sample(image, grid):
        return F.grid_sample(image, grid, padding_mode=padding, align_corners=False)

    def make():
        return on.randn(2, 3, 5, 7, dtype=torch.float64), on.randn(2, 4, 6, 2, dtype=torch.float64)

    check_gradients(compiled, sample, make, dynamic)


@pytest.mark.parametrize("sides", [(5, 7), (1, 2)], ids=str)
def test_every_mode_of_grid_sample(sides):
    torch.manual_seed(0)
    grad, image, grid = (torch.randn(s).double() for s in ((2, 3, 4, 6), (2, 3, *sides), (2, 4, 6, 2)))
    grid[0, 0, :3] = torch.tensor([[-1, 1], [0, 0], [4.5, -7.2]])
    for modes in itertools.product(range(3), range(3), (False, True)):
        arguments = grad, image, grid, *modes, [True, True]
        same(grid_sample_backward(*arguments), GRID_SAMPLE_BACKWARD(*arguments), str(modes))
