"""Scatters that combine: their atomics coalesce, and a large table is visited a slice at a time."""

from dataclasses import replace

import pytest
import torch
from support.lowered import GPU_TARGETS, check_training, compile_recording, device_of, forms_of, run_and_check

import stepwell
from stepwell.dialects.tile.layout import run_length
from stepwell.dialects.tile.ops import Kernel, Store
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates


def added(table, index, rows):
    return table.index_add(0, index, rows)


def operands(width, dtype=torch.float32, count=300):
    torch.manual_seed(0)
    return (
        torch.randn(200, width).to(dtype),
        torch.randint(200, (count,)),
        torch.randn(count, width).to(dtype),
    )


def scatter_in(record):
    stores = (
        (k, store) for k in stepwell.parse(record.text["gpu"]).find(Kernel) for store in k.body.find(Store)
    )
    return next((kernel, store) for kernel, store in stores if store.combiner)


@pytest.mark.parametrize(
    ("target", "width", "dtype", "run"),
    [
        *((target, 256, torch.bfloat16, 4) for target in GPU_TARGETS[:2]),
        *((target, 130, torch.float32, 2) for target in GPU_TARGETS[:2]),
        *((target, 131, torch.float32, 1) for target in GPU_TARGETS[:2]),
        *((target, 256, torch.int32, 1) for target in GPU_TARGETS[:2]),
        *((target, 256, torch.float32, 1) for target in forms_of("sm_80")),
    ],
)
def test_a_thread_holds_no_more_neighbours_than_one_atomic_takes(target, width, dtype, run):
    record = run_and_check(added, operands(width, dtype), target)
    kernel, store = scatter_in(record)
    assert store.run == run == run_length(kernel.layouts[store.axes[-1]])
    assert any(f"add.v{run}.f32" in ptx for ptx in record.code["ptx"]) == (run > 1)


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(("count", "is_sliced"), [(300, True), (20, False)])
def test_a_table_that_is_revisited_is_sliced_to_fit_the_cache(target, count, is_sliced, monkeypatch):
    monkeypatch.setattr(
        choose, "gpu_candidates", lambda shape, gpu: gpu_candidates(shape, replace(gpu, cache_bytes=160_000))
    )
    schedule = scatter_in(run_and_check(added, operands(500, count=count), target))[0].schedule
    assert (schedule.grid[0] == "i1" and schedule.tile["i1"] == 64) == is_sliced


def test_a_result_that_a_scatter_would_cross_is_summed_along_the_updates():
    def add_rows(x, at):
        return x.new_zeros(16, 10).index_add(1, at, x.T)

    torch.manual_seed(0)
    record = run_and_check(add_rows, (torch.randn(40, 16), torch.randint(10, (40,))), "cpu")
    assert "f32[16, 10]{1, 16}" in record.text["loop"]


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_gpu_adds_along_an_axis_whose_positions_stay_the_same(target):
    def function(updates, index):
        return updates.new_zeros(32, 50).index_add(1, index, updates)

    record = run_and_check(function, [torch.randn(32, 400), torch.randint(50, (400,))], target)
    assert "f32[32, 50]{1, 32}" in record.text["loop"]


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_many_terms_for_each_element_are_not_summed_in_one_run(target):
    def function(updates, index):
        return updates.new_zeros(4, 8).index_add(0, index, updates)

    updates, index = torch.rand(16384, 8) + 1, torch.randint(4, (16384,))
    got = compile_recording(function, target)[0](*(x.to(device_of(target)) for x in (updates, index)))
    torch.testing.assert_close(got.cpu().double(), function(updates.double(), index), rtol=3e-7, atol=0)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_few_rows_of_a_large_table_need_no_table_of_float32(target):
    arguments = [
        torch.randint(5, (2, 20)),
        torch.randn(400, 32).bfloat16(),
        torch.randn(2, 20, 32).bfloat16(),
    ]
    record = check_training(lambda ids, table: torch.embedding(table, ids), arguments, target)
    assert "f32[400, 32]" not in record.text["loop"]
