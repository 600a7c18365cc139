"""Random programs agree with eager however they are called, and again from a warm cache in a new process."""

import os

import pytest
import torch
from support.backends import on_each_device
from support.program_sweep import for_each_program
from support.warm_cache import faults_in_a_new_process

from stepwell.frontend.calls import admission
from stepwell.testing import Input
from stepwell.testing.strategies import usages
from stepwell.testing.usages import Call, Usage, check_usage

EXAMPLES = int(os.environ.get("STEPWELL_TEST_EXAMPLES", "3"))
SEED = os.environ.get("STEPWELL_TEST_SEED", "0")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.timeout(600 + 10 * EXAMPLES)
@on_each_device
def test_every_call_agrees_with_eager(device):
    checked = []

    def check(usage):
        if check_usage(usage, device):
            checked.append(usage)

    for family, gradients in (("update", False), ("pointwise", True)):
        for_each_program(check, EXAMPLES, SEED, family, gradients, device, usages)
    faults, traced_again = faults_in_a_new_process(checked, device)
    assert not faults and traced_again < len(checked)


def test_an_overlap_that_goes_unnoticed_is_caught(monkeypatch):
    program = (Input((8,), torch.float32),) * 2, ("v0 = x0.add_(1)", "v1 = x1 * 2"), ("v1",)
    usage = Usage((Call(*program), Call(*program, overlap=(0, 1, 4))))
    assert check_usage(usage)
    monkeypatch.setattr(admission, "lie_apart", lambda tensors: True)
    with pytest.raises(AssertionError, match="in call 1, v1 has an error"):
        check_usage(usage)
