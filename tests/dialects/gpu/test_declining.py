"""A pass that does not do what a schedule asks says why."""

import logging

import pytest
import torch
from support.hopper import halves

import stepwell

ALIGNED = (256, 512), (512, 256)


def declined(shapes, target, **fields):
    operands = halves(*shapes)
    (kernel,) = stepwell.inspect(torch.mm, operands, target=target).kernels
    pinned = {"schedules": {kernel.name: fields}}
    report = stepwell.inspect(torch.mm, operands, target=target, options=pinned)
    assert all(reason[:40] in str(report) for reason in report.kernels[0].declined)
    return report.kernels[0].declined


@pytest.mark.parametrize(
    ("shapes", "target", "fields", "reason"),
    [
        (ALIGNED, "sm_80", {"finishing_warps": 4}, "finishing_warps: the kernel stores no result of wgmma"),
        (ALIGNED, "sm_90", {"finishing_warps": 4}, "finishing_warps: no loop over output tiles"),
        (ALIGNED, "sm_90", {"self_fed": True, "stages": 1}, "self_fed: loading ahead needs at least two"),
        (ALIGNED, "sm_120", {"stages": 64}, "stages: shared memory holds"),
        (ALIGNED, "sm_90", {"strip": 7, "grid": ("i0",)}, "strip: the grid needs"),
        (ALIGNED, "sm_90", {"cluster": "k0", "resident_blocks": 4}, "cluster: a block that shares its sums"),
        (ALIGNED, "sm_90", {"resident_blocks": 1000}, "resident_blocks: there are no more"),
        (ALIGNED, "sm_90", {"warps": 8}, "tensor cores: wgmma with 8 warps needs a tile of 128"),
        (((150, 203), (203, 131)), "sm_90", {}, "TMA: rows are not known to be aligned"),
    ],
)
def test_the_report_and_the_log_have_the_reason(shapes, target, fields, reason, caplog):
    with caplog.at_level(logging.DEBUG, "stepwell.schedules"):
        assert any(each.startswith(reason) for each in declined(shapes, target, **fields))
    assert reason in caplog.text


def test_a_schedule_that_is_followed_has_nothing_declined():
    assert declined(ALIGNED, "sm_90", stages=2, resident_blocks=2) == ()
