"""Repeated calls, which on a GPU replay as CUDA graphs, see new addresses, sizes and streams."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled, on_each_device
from support.resources import graph_launches

from stepwell.backends.cuda import driver


def layers(x, weight, total):
    for _ in range(3):
        x = (x @ weight).clamp(-2, 2).cumsum(0).clamp(-1, 1)
    total += x.amax(0)
    return F.pad(x, (1, 0))


def arguments(device, rows=70, offset=0):
    def whole(*shape):
        return (
            torch.randint(-1, 2, (offset + torch.Size(shape).numel(),), device=device)
            .half()[offset:]
            .view(shape)
        )

    return whole(rows, 64), whole(64, 64), whole(64)


def check_call(function, x, weight, total):
    expected_total = total.clone()
    got, want = function(x, weight, total), layers(x, weight, expected_total)
    assert torch.equal(got, want)
    assert torch.equal(total, expected_total)
    return got, want


@on_each_device
def test_results_outlive_later_calls_on_other_tensors(device):
    function = compiled(layers)
    kept = [(given := arguments(device), check_call(function, *given)) for _ in range(5)]
    assert all(torch.equal(got, want) for _, (got, want) in kept)


@on_each_device
def test_any_storage_offset_will_do(device):
    function = compiled(layers, dynamic=False)
    for offset in (0, 0, 0, 1, 3, 8, 0):
        check_call(function, *arguments(device, offset=offset))


@on_each_device
def test_more_sizes_than_are_remembered(device):
    function = compiled(layers, dynamic=True)
    for rows in [*range(66, 80), *range(66, 80), 66, 200, 66]:
        check_call(function, *arguments(device, rows))


@on_each_device
def test_several_threads_each_on_its_own_stream(device):
    function = compiled(layers)
    check_call(function, *arguments(device))

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            for _ in range(10):
                check_call(function, *arguments(device))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it calls the CUDA driver")


@needs_a_gpu
def test_graphs_replay_without_dependent_launch(monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: (12, 2))
    function = compiled(layers)
    with graph_launches() as launches:
        for _ in range(4):
            check_call(function, *arguments("cuda"))
    assert launches.call_count


@needs_a_gpu
def test_a_green_context_stays_current():
    def current():
        handle = ctypes.c_uint64()
        driver.call("cuCtxGetCurrent", ctypes.byref(handle))
        return handle.value

    def check_calls():
        before = current()
        for _ in range(3):
            assert torch.equal(function(*given), want)
            assert current() == before

    function, given = compiled(layers), arguments("cuda")
    want = layers(*given)
    check_calls()
    green = torch.cuda.green_contexts.GreenContext.create(16, 0)
    green.set_context()
    try:
        check_calls()
    finally:
        green.pop_context()
    check_calls()
