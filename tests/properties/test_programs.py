"""Random programs agree with eager at every level. `make sweep` tries many more of them."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from stepwell.testing.levels import check_levels
from stepwell.testing.operations import FAMILIES
from stepwell.testing.strategies import programs

EXAMPLES = int(os.environ.get("STEPWELL_TEST_EXAMPLES", "10"))
SEED = os.environ.get("STEPWELL_TEST_SEED", "0")

MACHINES = {"cpu": ("cpu", "emulator"), **({"cuda": ()} if torch.cuda.is_available() else {})}
"""For each device, the targets whose steps are interpreted before the native code runs."""

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
    pytest.mark.timeout(600 + 10 * EXAMPLES),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", MACHINES)
def test_every_step_agrees_with_eager(device, family):
    @seed(f"{SEED} {family}")
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(family))
    def agrees(program):
        check_levels(program, MACHINES[device], device)

    agrees()
