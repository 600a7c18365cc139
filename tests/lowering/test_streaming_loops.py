"""The loops of memory-bound kernels on a GPU, run thread by thread where the emulator sees no threads."""

from dataclasses import replace

import pytest
import torch
from support.hopper import halves
from support.lowered import GPU_TARGETS, run_and_check
from support.ptx import thread_by_thread

from stepwell.lowering.schedules.gpu import scheduler
from stepwell.lowering.schedules.gpu.streaming import streaming_schedule


def down_columns(x, y):
    return x.amax(0), (x * y).sum(0), (x > y).sum(0)


def along_rows(x, y):
    return x.log_softmax(1)[:, 0], (x * y).sum(1)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("function", "shape"), [(down_columns, (1100, 8)), (along_rows, (8, 1104))])
def test_a_thread_keeps_one_accumulator_for_its_positions(function, shape, target, monkeypatch):
    def in_short_steps(shape, gpu):
        tiles = dict.fromkeys(shape.rows, 8) | dict.fromkeys(shape.reduced, 256)
        yield replace(streaming_schedule(shape, gpu.name, tiles, 2), prefetch=1)

    monkeypatch.setattr(scheduler, "streaming_candidates", in_short_steps)
    with thread_by_thread():
        text = run_and_check(function, halves(shape, shape, dtype=torch.float32), target).text["gpu"]
    assert "tile.accumulate" in text
    assert "tile.prefetch" in text
