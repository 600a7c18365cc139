"""Sizes, aliases, mutation and devices, as the importer carries them over."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled, on_each_device
from support.eager import EXACT, LOOSE, agree, both_refuse, check, same
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from stepwell.dialects.core.verifier import verify
from stepwell.dialects.graph.movement import Scatter
from stepwell.dialects.graph.ops import Materialize, Update
from stepwell.dialects.host.ops import Call
from stepwell.frontend.importer.walk import import_graph


def test_views_of_one_result_share_one_buffer():
    def views(x):
        y = x + 1
        return y[1:], y.t(), y[0, ::2], y.diagonal(), x[1].expand(2, 4)

    compile = Interpreted()
    check(compile, views, lambda: (torch.randn(3, 4),))
    assert len(compile.ops(Materialize)) == 1


def test_equal_results_do_not_share_memory(on):
    check(compiled, lambda x: (x + 1, x + 1, x.clone(), x.contiguous()), lambda: (on.randn(3),))


def test_a_mutated_input_is_returned_as_itself(on):
    check(compiled, lambda x: (x.add_(1), x[1:], x * 2), lambda: (on.whole(4),), **EXACT)


def test_inputs_that_overlap_see_each_others_updates(on):
    def make():
        base = on.whole(8)
        return base[:6], base[2:]

    check(compiled, lambda a, b: a.mul_(2) + b, make, **EXACT)


def test_as_strided_reads_the_storage_of_a_result(on):
    check(compiled, lambda x: (x.t() * 2).as_strided((3, 2), (1, 4), 2) + 1, lambda: (on.whole(4, 5),))


def write_with_index_copy(cache, new, position):
    cache.index_copy_(1, position, new)


def write_with_subscript(cache, new, position):
    cache[:, position] = new


def write_a_slice(cache, new, position):
    cache[:, 3:5] = new


def write_a_row(cache, new, position):
    cache[:, 3] = new[:, 0]


@pytest.mark.parametrize("write", [write_with_index_copy, write_with_subscript, write_a_slice, write_a_row])
def test_a_cache_write_is_one_scatter_into_the_argument(write):
    compile = Interpreted()
    check(compile, write, lambda: (torch.randn(2, 9, 4), torch.randn(2, 2, 4), torch.tensor([3, 7])))
    (scatter,), (update,) = compile.ops(Scatter), compile.ops(Update)
    assert scatter.x is update.argument and update.x is scatter.result


def halves(x):
    return x[: x.shape[0] // 2], x[-3:].sum(), x[x.shape[0] - 6 :]


def scaled_by_sizes(x):
    n = x.shape[0]
    return x * math.sqrt(n) / (n + 0.5), x.new_ones(int(n * 0.7)), x.new_ones(math.ceil(n / 3))


def resized(x):
    return F.interpolate(x[None, None], scale_factor=2.0), F.interpolate(x[None, None], scale_factor=1.3)


def windows(x):
    return F.conv1d(x[None, None], x.new_ones(1, 1, 3), stride=2).flatten().unfold(0, 2, 1)


@pytest.mark.parametrize("function", [halves, scaled_by_sizes, resized, windows])
def test_one_graph_serves_every_size(on, function):
    run = compiled(function, fullgraph=True, dynamic=True)
    agree(run, function, partial(lambda n: (on.whole(n),), 10), **LOOSE)
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (11, 30, 17):
            agree(run, function, partial(lambda n: (on.whole(n),), n), **LOOSE)


def test_numbers_go_in_and_come_out(on):
    def function(x, n, factor):
        return x * factor + n, n // 3, n % x.shape[0], x.shape[0] / 4, n > 2, None, 7

    run, x = compiled(function, fullgraph=True, dynamic=True), on.whole(5)
    for numbers in ((4, 0.5), (-7, 1.5), (9, -2.25)):
        got, want = run(x, *numbers), function(x, *numbers)
        same(got, want)
        assert got[1:] == want[1:]


def test_a_number_that_shapes_an_op_is_guarded(on):
    def function(x, n):
        spoiled = torch.addmm(x / 0, x, x, beta=n - 2)
        return F.conv1d(x[None], x[:, :, None], stride=n), torch.linalg.vector_norm(x, n - 2), spoiled

    run = compiled(function, fullgraph=True, dynamic=True)
    for n in (4, 2, 3):
        agree(run, function, partial(lambda n: (on.whole(6, 6), n), n), **LOOSE)


def positives(x):
    return x[x > 0] * 2, x.nonzero(), x.masked_select(x < 0).sum()


def prefix(x):
    n = (x > 0).sum().item()
    return x.flatten()[:n] + 1, x.new_ones(n), x * x.max().item()


def masked_rows(x):
    y = x.clone()
    y[x[:, 0] > 0] = x[0] * 10
    return y, torch.repeat_interleave(x, x[:, 0].abs().long(), 0)


@pytest.mark.parametrize("function", [positives, prefix, masked_rows])
def test_sizes_may_depend_on_data(on, function):
    run = compiled(function, fullgraph=True)
    for seed, (low, high) in enumerate([(-4, 5), (0, 1), (1, 3)]):
        agree(
            run, function, partial(lambda low, high: (on.whole(4, 5, low=low, high=high),), low, high), seed
        )


def promised_count(x):
    n = (x > 0).sum().item()
    torch._check(n == 2)
    return x.new_ones(n)


def promised_pairs(x):
    return x[x > 0].view(-1, 2) + 1


def promised_match(x):
    return x[x > 0] + x[:2]


@pytest.mark.parametrize("function", [promised_count, promised_pairs, promised_match])
def test_a_promise_about_data_is_checked(on, function):
    run = compiled(function, fullgraph=True)
    agree(run, function, lambda: (on.tensor([1.0, -2.0, 3.0, -4.0]),))
    both_refuse(run, function, lambda: (on.tensor([1.0, 2.0, 3.0, -4.0]),))


def test_a_position_read_from_data_is_checked(on):
    def pick(x, position):
        return x[position.item()] + 1

    run = compiled(pick, fullgraph=True)
    agree(run, pick, lambda: (on.whole(4, 2), on.tensor(-1)))
    both_refuse(run, pick, lambda: (on.whole(4, 2), on.tensor(4)))


def test_integer_division_by_zero_raises(on):
    run = compiled(torch.floor_divide)
    agree(run, torch.floor_divide, lambda: (on.tensor([4, -7]), on.tensor([2, 2])))
    both_refuse(run, torch.floor_divide, lambda: (on.tensor([4, -7]), on.tensor([2, 0])))


def test_tensor_literals(on):
    def function(x):
        return x + torch.tensor([1.0, 2.0, 3.0], device=x.device), torch.tensor(
            -0.0, device=x.device
        ).signbit()

    check(compiled, function, lambda: (on.whole(3),))


@on_each_device
def test_each_call_brings_its_own_python_floats(device):
    def function(x, epsilon, scale):
        return (x + epsilon) * scale

    x, run = torch.arange(8.0, device=device), compiled(function, dynamic=True)
    floats = [(n + 0.5, 2.0 - n) for n in range(6)]
    for result, pair in zip([run(x, *pair) for pair in floats], floats, strict=True):
        assert torch.equal(result, function(x, *pair))


def test_cpu_tensors_in_a_gpu_graph_move_once_and_first():
    def function(x, factor):
        y = x.sin() * factor.sqrt()
        return y * (factor + 1), y.sum().cpu() + factor

    with FakeTensorMode():
        graph = make_fx(function)(torch.empty(4, device="cuda:0"), torch.empty((), dtype=torch.float64))
    imported = import_graph(graph, "inference")
    verify(imported.module)
    body = imported.module.first.body
    there, back = body.find(Call)
    assert str(imported.device) == "cuda:0" and not imported.fallbacks
    assert there is body.first and there.inputs[0].type.on_host and not there.result.type.on_host
    assert back.result.type.on_host and not there.computes and not back.computes
