"""Whole models, called as people call them. These are too slow for `make test`: run `make models`."""

import pytest
import torch


@pytest.fixture(autouse=True)
def never_left_to_eager():
    """Dynamo would otherwise run a frame in eager once it has compiled it eight times."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True):
        yield
