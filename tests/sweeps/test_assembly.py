"""Every named block of the benchmark, assembled for Hopper at its real size."""

import pytest
from support.assembly import assert_products_run_freely

from stepwell.cli.benchmark.blocks.named import NAMED
from stepwell.cli.benchmark.blocks.spec import Spec

# On a CPU, torch refuses to trace the gradient of `flex_attention`.
NAMES = [name for name in NAMED if not Spec.parse(name, "cuda").kind.memory_bound and "flex" not in name]


@pytest.mark.parametrize("name", [*NAMES, "flex_documents:length=8192,heads=8,size=128"])
def test_products_run_freely(name, tmp_path):
    assert_products_run_freely(name, tmp_path)
