"""Inputs for the tensor cores, and what the assembler says of a kernel."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch

from stepwell.backends.cuda import resources
from stepwell.dialects.targets.gpu import GPUS
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.shape import KernelShape


def halves(*shapes, dtype=torch.float16):
    torch.manual_seed(0)
    return [(torch.randn(shape) / shape[-1] ** 0.25).to(dtype) for shape in shapes]


def assembler_log(ptx):
    return resources.assembler_log(ptx, GPUS["sm_90"])


@contextmanager
def pinned(m=None, n=None, k=None, along=None, **fields):
    """Changes the schedules of products. `along` is the cluster's axis: "m", "n", or a place in the grid."""
    usual = choose.candidates_for

    def candidates(kernel, machine):
        schedule = next(offered := usual(kernel, machine))
        if schedule.rows:
            rows, products = KernelShape(kernel).products()
            whole = (s for s in (schedule, *offered) if s.cluster in (None, *s.grid))
            schedule = next(s for s in whole if s.rows == rows.name)
            axes = {"m": rows.name, "n": products[-1].n.name, "k": products[-1].k.name}
            tile = {axes[side]: size for side, size in zip("mnk", (m, n, k), strict=True) if size}
            plain = {"cluster": None, "registers": None, "lag": False, "take_turns": False, "self_fed": False}
            plain |= {"finishing_warps": 0, "occupancy": 1, "strip": None, "warps": m // 16}
            plain["cluster"] = schedule.grid[along] if isinstance(along, int) else axes.get(along)
            schedule = replace(schedule, tile=schedule.tile | tile, **plain | fields)
        yield schedule

    with patch.object(choose, "candidates_for", candidates):
        yield


def assert_runs_freely(record):
    for ptx in record.code["ptx"]:
        log = assembler_log(ptx)
        assert "Potential Performance Loss" not in log and "ignored" not in log
        assert " 0 bytes spill stores" in log
