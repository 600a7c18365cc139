"""Compiled code called from threads, inside a CUDA graph, under inference_mode and beside forked workers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.backends import DEVICES, Interpreted, compiled, on_each_device
from support.eager import EXACT, same
from torch.utils.data import DataLoader

from stepwell.frontend.aten.indexing import Selection


def layers(x, weight):
    """Several kernels with buffers between them, and exact on whole numbers."""
    for _ in range(2):
        x = (x @ weight).clamp(-2, 2).cumsum(0).clamp(-1, 1)
    return x


def whole(rows, device="cpu", seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(-1, 2, (rows, 64), generator=random, device="cpu").to(device, torch.float32)


@on_each_device
@torch._dynamo.config.patch(assume_static_by_default=True)  # In torch 2.11, threads race to restore it.
def test_threads_share_a_function_from_its_first_call_on(device):
    run, weight, together = compiled(layers, dynamic=True), whole(64, device), threading.Barrier(4)

    def work(thread):
        together.wait()
        for call in range(20):
            x = whole(300 + call % 3, device, seed=100 * thread + call)
            same(run(x, weight), layers(x, weight), **EXACT)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@on_each_device
def test_calls_in_and_out_of_inference_mode(device):
    def step(x, weight, total):
        return total.add_(layers(x, weight))[1:]

    run, weight = compiled(step), whole(64, device)
    for call, is_inference in enumerate([True, True, True, False, True]):
        with torch.inference_mode(is_inference):
            x, totals = whole(70, device, call), [whole(70, device) for _ in range(2)]
            got, want = run(x, weight, totals[0]), step(x, weight, totals[1])
        same([got, totals[0]], [want, totals[1]], **EXACT)
        assert got.is_inference() == is_inference


@on_each_device
def test_the_device_comes_from_the_tensors(device):
    x, weight = whole(70, device), whole(64, device)
    for default in {"meta", *DEVICES} - {device}:
        with torch.device(default):
            run = compiled(layers)
            results = [run(x, weight) for _ in range(3)]
        same(results, [layers(x, weight)] * 3, **EXACT)


@on_each_device
def test_beside_and_inside_forked_loader_workers(device):
    """Dynamo cannot compile in a fork of a process that uses CUDA, so with a GPU the workers are eager."""
    run, weight, samples = compiled(layers), whole(64), [whole(3000, seed=seed) for seed in range(6)]
    run(samples[0].to(device), weight.to(device))
    in_worker = layers if "cuda" in DEVICES else run
    loader = DataLoader(
        samples,
        batch_size=None,
        collate_fn=lambda x: in_worker(x[1:], weight).clone(),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=200,
    )
    for rows, (sample, batch) in enumerate(zip(samples, loader, strict=True)):
        same(batch, layers(sample[1:], weight), **EXACT)
        operands = batch[rows:].to(device), weight.to(device)
        same(run(*operands), layers(*operands), **EXACT)


@on_each_device
@pytest.mark.parametrize("returned", [True, False], ids=["in a result", "between kernels"])
def test_running_out_of_memory_raises_torchs_error_and_spoils_nothing(device, returned):
    def pairs(x):
        table = (x[:, None] * x).cumsum(0)
        return table if returned else table.t().cumsum(0)[-1] + table[:, -1]

    run, small = compiled(pairs, dynamic=True), whole(1, device)[0]
    huge = small.new_ones(1 << 24)
    with pytest.raises(RuntimeError) as eagers:
        pairs(huge)
    for _ in range(3):
        same(run(small), pairs(small), **EXACT)
        with pytest.raises(eagers.type, match="allocate"):
            run(huge)


if "cuda" in DEVICES:

    def test_cuda_side_stream_work_is_ordered_with_its_stream():
        run, weight, stream = compiled(layers), whole(64, "cuda"), torch.cuda.Stream()
        for seed in range(5):
            x, source = torch.zeros(70, 64, device="cuda"), whole(70, "cuda", seed)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                got = run(x.copy_(source), weight)
            stream.synchronize()
            same(got, layers(source, weight), **EXACT)

    def test_cuda_graph_of_the_users_own_replays_with_new_values_and_fresh_draws():
        run = compiled(lambda x, weight: (layers(x, weight), torch.rand_like(x)))
        x, weight, graph = whole(70, "cuda"), whole(64, "cuda"), torch.cuda.CUDAGraph()
        for _ in range(3):
            run(x, weight)
        with torch.cuda.graph(graph):
            result, noise = run(x, weight)
        draws = set()
        for seed in range(1, 4):
            x.copy_(whole(70, "cuda", seed))
            graph.replay()
            same(run(-x, weight)[0], layers(-x, weight), **EXACT)
            same(result, layers(x, weight), **EXACT)
            draws.add(noise.sum().item())
        assert len(draws) == 3


def test_compiling_leaves_other_threads_their_collector_and_their_determinism(monkeypatch):
    seen, write = [], Selection.write

    def look():
        return gc.isenabled(), torch.are_deterministic_algorithms_enabled()

    def watched(*arguments):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(look).result())
        return write(*arguments)

    table = torch.ones(5, 2, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        loss = Interpreted()(lambda ids: table[ids].sum())(torch.tensor([1, 1, 4]))
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(Selection, "write", watched)
    loss.backward()
    assert set(seen) == {(True, False)}
