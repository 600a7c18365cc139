"""The emulator notices when a correct kernel loses an op that it needs."""

from pathlib import Path

import pytest
import torch
from support.lowered import interpret_kernel, lower_text

from stepwell.dialects.core.points import KernelMisbehaved
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.ops import Store

CHAINED = (Path(__file__).parents[2] / "lowering/chained_products.sw").read_text()
PIPELINED, IN_STEP, THROUGH_REGISTERS = (), ("pipeline",), ("pipeline", "fetch-with-tma")


def kernel_for(skip):
    """With two slots, so that they are reused."""
    return lower_text(CHAINED, skip=skip, schedules={"chained": {"stages": 2}})[0].first


def run(kernel, dtype=torch.float16, rows=70):
    torch.manual_seed(0)
    a, b, c = (torch.randint(-1, 2, shape).to(dtype) for shape in ((rows, 72), (72, 200), (200, 40)))
    result = torch.empty(rows, 40, dtype=dtype)
    interpret_kernel(kernel, [rows], a, b, c, result)
    assert torch.equal(result, (a @ b).relu() @ c)


@pytest.mark.parametrize("skip", [PIPELINED, IN_STEP, THROUGH_REGISTERS])
def test_whole_kernels_pass(skip):
    run(kernel_for(skip))


@pytest.mark.parametrize(
    ("skip", "kind", "which", "complaint"),
    [
        (PIPELINED, gpu.Wait, slice(1, None), "race"),  # the first is for a slot that starts out free
        (IN_STEP, gpu.Wait, slice(None), "race"),
        (PIPELINED, gpu.Barrier, slice(None), "race"),
        (IN_STEP, gpu.Barrier, slice(0, 2), "race"),
        (THROUGH_REGISTERS, gpu.Barrier, slice(-3, None), "race"),
        (THROUGH_REGISTERS, gpu.Fence, slice(1, None), "needs a gpu.fence"),
        (PIPELINED, gpu.Arrive, slice(0, 2), "deadlock"),
        (PIPELINED, gpu.Expect, slice(None), "deadlock"),
        (PIPELINED, gpu.TmaDrain, slice(None), "may still read shared memory"),
    ],
)
def test_each_missing_op_is_caught(skip, kind, which, complaint):
    whole = kernel_for(skip)
    positions = range(len(whole.body.find(kind)))[which]
    assert positions
    for position in positions:
        damaged = whole.clone({})
        damaged.body.find(kind)[position].erase()
        with pytest.raises(KernelMisbehaved, match=complaint):
            run(damaged)


def test_freeing_a_slot_before_its_product_ends_is_a_race():
    kernel = kernel_for(PIPELINED)
    wait = kernel.body.find(gpu.WgmmaResult)[0]
    wait.parent.insert(kernel.body.find(gpu.Arrive)[0], wait)
    with pytest.raises(KernelMisbehaved, match=r"nothing makes gpu\.tma_load wait for gpu\.wgmma"):
        run(kernel)


@pytest.mark.parametrize(
    ("target", "name", "dtype", "reader"),
    [("sm_90", "f32", torch.float32, "read"), ("sm_120", "f16", torch.float16, "mma")],
)
def test_tma_may_not_overwrite_what_threads_read_without_a_fence(target, name, dtype, reader):
    kernel = lower_text(CHAINED.replace("f16", name), target, schedules={"chained": {"stages": 2}})[0].first
    run(kernel, dtype)
    kernel.body.find(gpu.Fence)[0].erase()
    with pytest.raises(KernelMisbehaved, match=rf"gpu\.tma_load needs a gpu\.fence after gpu\.{reader}"):
        run(kernel, dtype)


def test_a_fence_after_the_slot_is_freed_is_too_late():
    kernel = lower_text(CHAINED, "sm_120", schedules={"chained": {"stages": 2}})[0].first
    fence = kernel.body.find(gpu.Fence)[0]
    fence.parent.insert(fence.next, fence)
    with pytest.raises(KernelMisbehaved, match=r"gpu\.tma_load needs a gpu\.fence"):
        run(kernel)


def test_a_store_without_its_mask_is_out_of_bounds():
    kernel = kernel_for(("stage-stores",))
    kernel.body.find(Store)[0].mask = ()
    with pytest.raises(KernelMisbehaved, match="out of bounds"):
        run(kernel)


@pytest.mark.parametrize(
    ("target", "dtype", "skip", "each_thread"),
    [
        ("sm_90", "f32", (), False),  # TMA writes
        ("sm_90", "f16", ("fetch-with-tma",), False),  # wgmma reads
        ("sm_90", "f32", ("fetch-with-tma",), True),
        ("sm_80", "f16", (), True),
        ("sm_80", "f16", ("copy-asynchronously",), True),
    ],
)
def test_each_thread_arrives_where_threads_write_and_read_a_slot(target, dtype, skip, each_thread):
    """compute-sanitizer's racecheck reports a race there otherwise."""
    kernel = lower_text(CHAINED.replace("f16", dtype), target, skip)[0].first
    assert {arrive.each_thread for arrive in kernel.body.find(gpu.Arrive)} == {each_thread}
    run(kernel, {"f16": torch.float16, "f32": torch.float32}[dtype])
