"""Random programs agree with eager at every level. `make sweep` tries many more of them."""

import math
import os
import signal

import pytest
from support.backends import on_each_device
from support.program_sweep import for_each_program, timing_each_run
from support.workers import SECONDS_FOR_A_TASK

from stepwell.testing.levels import check_levels
from stepwell.testing.operations import FAMILIES

EXAMPLES = int(os.environ.get("STEPWELL_TEST_EXAMPLES", "3"))
SEED = os.environ.get("STEPWELL_TEST_SEED", "0")
IS_SWEEP = "STEPWELL_TEST_EXAMPLES" in os.environ
"""Only then are the steps of programs with gradients interpreted, as their graphs have many kernels."""

MOST_FOR_CPU_TILES = 1000
"""A CPU tile is a few registers, so a larger program is slow to interpret. Its native code still runs."""


def interpreted_targets(program, device):
    if device != "cpu" or (program.by and not IS_SWEEP):
        return ()
    runs = [program, program.resized(*program.resize)] if program.resize else [program]
    elements = max(sum(math.prod(recipe.shape) for recipe in run.inputs) for run in runs)
    return ("cpu", "emulator") if elements <= MOST_FOR_CPU_TILES else ("emulator",)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.timeout(SECONDS_FOR_A_TASK, method="signal")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("gradients", [False, True], ids=["values", "gradients"])
@on_each_device
def test_every_step_agrees_with_eager(device, family, gradients):
    def check(program):
        check_levels(program, interpreted_targets(program, device), device)

    count = EXAMPLES if IS_SWEEP or not gradients else 2
    with timing_each_run(lambda: signal.setitimer(signal.ITIMER_REAL, SECONDS_FOR_A_TASK)):
        for_each_program(check, count, SEED, family, gradients, device)
