"""Sorts and selections: each algorithm against eager's stable sort, and how much work they compile to."""

import pytest
import torch
from support.eager import EXACT, same
from support.lowered import GPU_TARGETS, TARGETS, compile_recording, device_of

import stepwell


def keys(shape, dtype, target):
    """With many ties, both ends of the dtype, and for floats NaN and both zeros."""
    torch.manual_seed(0)
    x = torch.randint(-100, 100, shape)
    if dtype is torch.int64:
        x = x * 2**31 + torch.randint(3, shape)
    x = x.to(dtype)
    if dtype.is_floating_point:
        special = [float("nan"), 0.0, -float("nan"), -0.0, float("inf"), -float("inf"), 1e-3]
    else:
        special = [0, 1] if dtype is torch.bool else [torch.iinfo(dtype).max, torch.iinfo(dtype).min]
    x.view(-1)[torch.randperm(x.numel())[: len(special)]] = torch.tensor(special, dtype=dtype)
    return x.to(device_of(target))


def sorted_as_eager(target, shapes, dtype, dim=-1, descending=False, dynamic=False):
    def sort(x):
        return tuple(x.sort(dim=dim, descending=descending, stable=True))

    compiled, record = compile_recording(sort, target, dynamic=dynamic)
    for shape in shapes:
        x = keys(shape, dtype, target)
        same([result.cpu() for result in compiled(x)], sort(x.cpu()), **EXACT)
    return record


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "dtype", "dim"),
    [
        ((37, 13), torch.float32, 1),
        ((5, 3, 20), torch.bfloat16, 0),
        ((3, 100), torch.uint8, 1),
        ((2, 9), torch.bool, 1),
        ((2, 90), torch.float64, 1),
    ],
    ids=str,
)
def test_each_kind_of_key(target, shape, dtype, dim):
    sorted_as_eager(target, [shape], dtype, dim, descending=dim == 0)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("length", "dtype"), [(4097, torch.int64), (27_000, torch.float32)], ids=str)
def test_runs_of_unequal_lengths_merge(target, length, dtype):
    assert "bitonic = true" in sorted_as_eager(target, [(2, length)], dtype).text["loop"]


@pytest.mark.parametrize(
    ("target", "lengths"), [("cpu", (9, 700)), *((gpu, (300, 5, 2100)) for gpu in GPU_TARGETS)], ids=str
)
def test_one_program_sorts_every_length(target, lengths):
    with torch._dynamo.config.patch(error_on_recompile=True):
        sorted_as_eager(target, [(3, length) for length in lengths], torch.float16, dynamic=True)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_row_that_fits_a_tile_takes_one_sort(target):
    assert sorted_as_eager(target, [(3, 4000)], torch.float32).launches == 2


def test_the_passes_of_a_radix_sort_share_their_kernels():
    record = sorted_as_eager("cpu", [(8, 50_257)], torch.float32)
    assert record.launches <= 32 and record.text["loop"].count("loop.kernel") <= 10


def test_a_network_assembles_without_spills():
    pytest.importorskip("numba.cuda")
    report = stepwell.inspect(lambda x: x.argsort(), (torch.randn(2, 5000),), target="sm_90")
    assert [kernel.spills for kernel in report.kernels if kernel.name.startswith("sort")] == [0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_a_rank_is_selected_without_a_sort(target, dtype):
    x = keys((3, 2100), dtype, target)
    compiled, record = compile_recording(lambda x: tuple(x.kthvalue(2000)), target)
    same([result.cpu() for result in compiled(x)], [a[:, 1999] for a in x.cpu().sort(stable=True)], **EXACT)
    assert "graph.sort" not in record.text["graph"]


@pytest.mark.parametrize("target", TARGETS)
def test_one_program_finds_the_median_of_every_length(target):
    compiled, _ = compile_recording(lambda x: x.median(1).values, target, dynamic=True)
    for length in (1500, 4, 2049):
        x = keys((9, length), torch.float16, target)
        same(compiled(x), x.median(1).values, **EXACT)


def test_neighbouring_threads_merge_neighbouring_keys():
    report = stepwell.inspect(lambda x: x.sort().values, (torch.randn(1 << 13),), options={"target": "sm_90"})
    assert "layout = [(register, 16, 1), (thread, 128, 1)]" in report.ir("gpu")
