"""A graph is neither traced nor lowered a second time, unless something that it depends on has changed."""

from contextlib import contextmanager
from functools import partial, wraps
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import LOOSE, agree, check, check_gradients, same

from stepwell.backends.cache import GRAPHS, KERNELS
from stepwell.frontend import backend


@pytest.fixture
def work(monkeypatch):
    """Counts the graphs that are traced, and the programs that are lowered."""
    spies = {name: Mock(wraps=getattr(backend, name)) for name in ("trace_to_aten", "compile_watched")}
    for name, spy in spies.items():
        monkeypatch.setattr(backend, name, spy)
    return lambda: tuple(spy.call_count for spy in spies.values())


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_from_the_cache(on, work, dynamic):
    def function(x, w):
        y = F.softmax(x @ w, 1) * torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return y, y[: int(x.shape[0] * 0.7)].t(), x[1]

    for _ in range(2):
        check_gradients(compiled, function, lambda: (on.randn(4, 5), on.randn(5, 3)), dynamic, **LOOSE)
        assert work() == (1, 2)


def test_views_that_torch_cannot_pickle_are_traced_every_time(on, work):
    def function(x, w):
        y = x @ w
        return y, y.unsqueeze(2)

    for calls in (1, 2):
        check_gradients(compiled, function, lambda: (on.randn(2, 4, 5), on.randn(5, 3)), **LOOSE)
        assert work()[0] == calls


def test_updates_and_numpy_from_the_cache(on, work):
    def function(x, y):
        return x.add_(y), torch.as_tensor(np.arange(3).cumsum() + 1)

    for _ in range(2):
        check(compiled, function, lambda: (on.randn(4), on.randn(4)))
        assert work() == (1, 1)


def test_a_program_whose_kernels_were_dropped_is_lowered_again(on, work):
    for lowered in (1, 2):
        check(compiled, lambda x: x.cumsum(0).sin(), lambda: (on.randn(4),))
        assert work() == (1, lowered)
        KERNELS.clear()


def test_a_backward_graph_that_was_never_run_is_there_later(on, work):
    x = on.randn(4).requires_grad_()
    compiled(torch.sin)(x)
    same(torch.autograd.grad(compiled(torch.sin)(x).sum(), x), x.cos())
    assert work() == (1, 2)


def test_the_guards_that_tracing_added_come_back(on, work):
    """Only our decomposition of the convolution reads its stride."""

    def function(x, w, stride):
        return F.conv1d(x, w, stride=stride)

    for _ in range(2):
        run = compiled(function, dynamic=True)
        for stride in (2, 3):
            agree(run, function, lambda stride=stride: (on.whole(4, 5, 30), on.whole(6, 5, 7), stride))
        assert work() == (2, 2)


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_global_state_is_part_of_the_key(on):
    def function(x, counts):
        return x @ x, counts / 2

    for state in (torch.enable_grad(), torch.no_grad(), torch.autocast(on.device), float64_by_default()):
        x, counts = on.whole(3, 3).requires_grad_(), on.tensor([1])
        with state:
            got, want = compiled(function)(x, counts), function(x, counts)
        same(got, want)
        assert got[0].requires_grad == want[0].requires_grad


def test_inputs_and_constants_are_part_of_the_key(on):
    def add_twice(factor):
        return lambda x, y: (x.add_(y), x.add_(y) * factor)[1]

    def overlapping():
        return (x := on.whole(3, 3))[:], x[:]

    for make in (
        lambda: (on.whole(3, 3)[:], on.whole(3, 3)[:]),
        overlapping,
        lambda: on.whole(2, 3, 3).mT.unbind(),
    ):
        check(compiled, add_twice(1), make)
    for factor in (1, 1.0, True, -0.0, 0.0):
        x = on.tensor([1])
        got, want = compiled(add_twice(factor))(x.clone(), x), add_twice(factor)(x.clone(), x)
        same([got, got.signbit()], [want, want.signbit()])


def test_a_function_that_the_user_may_edit_is_traced_every_time(on, work):
    for factor in (2, 3, 3):

        @torch.compiler.allow_in_graph
        def scaled(x, factor=factor):
            return x * factor

        same(compiled(lambda x: scaled(x) + 1)(on.tensor([1.0])), on.tensor([factor + 1.0]))
    assert work() == (3, 2)


def test_a_fallback_is_refused_after_it_was_allowed_and_a_damaged_entry_is_a_miss(on, work):
    x = on.whole(3, 3)
    same(compiled(torch.linalg.eigvalsh, fallback="allow")(x), torch.linalg.eigvalsh(x))
    for path, _ in GRAPHS.files():
        path.write_bytes(path.read_bytes()[:-1])
    same(compiled(torch.linalg.eigvalsh, fallback="allow")(x), torch.linalg.eigvalsh(x))
    assert work() == (2, 2)
    with pytest.raises(RuntimeError, match="cannot compile these ops"):
        compiled(torch.linalg.eigvalsh)(x)


def test_floats_stay_symbolic_or_constant_as_tracing_decided(on, work):
    def function(x, scale, eps):
        return F.layer_norm(x * scale, [5], eps=eps)

    counts = []
    for _ in range(2):
        run = compiled(function, dynamic=True)
        for numbers in ((2.0, 0.5), (3.0, 0.5), (3.0, 4.0)):
            agree(run, function, lambda numbers=numbers: (on.whole(4, 5), *numbers))
        counts.append(work())
    assert counts[0] == counts[1] and counts[0][1] == 2


def test_a_float_of_a_module_is_a_constant_until_it_changes(on, work):
    model = torch.nn.LayerNorm(5).to(on.device).requires_grad_(False)
    model.scale = 2.0

    def function(x, shift):
        return model(x) * model.scale + shift

    run, lowered = compiled(function, dynamic=True), []
    for rows, model.scale, shift in ((4, 2.0, 0.5), (6, 2.0, 1.5), (4, 3.0, 0.5), (7, 4.0, 2.5)):
        agree(run, function, lambda rows=rows, shift=shift: (on.whole(rows, 5), shift), **LOOSE)
        lowered.append(work())
    assert lowered == [(1, 1), (1, 1), (2, 2), (2, 2)]


def test_other_backends_get_the_floats_of_a_module_as_inputs():
    model, counts = torch.nn.Identity(), []
    model.scale = 2.0

    def counting(graph, inputs):
        counts.append(len(inputs))
        return graph

    torch.compile(lambda x: x * model.scale, backend=counting, dynamic=True)(torch.ones(()))
    assert counts == [2]


def test_a_patched_function_of_torch_is_not_served_from_the_cache(on, monkeypatch):
    attention, x, softmax = torch.nn.MultiheadAttention(8, 2).to(on.device), on.randn(3, 2, 8), F.softmax

    def function(x):
        return attention(x, x, x)[0]

    sharper = wraps(softmax)(lambda x, dim=None, **more: softmax(x * 3, dim))
    for replacement in (softmax, sharper, F.softmin, partial(F.softmin, dtype=torch.float32), softmax):
        monkeypatch.setattr(F, "softmax", replacement)
        same(compiled(function)(x), function(x), **LOOSE)


@pytest.mark.parametrize(("name", "key"), [("selu", "CompositeImplicitAutograd"), ("silu", "")])
@pytest.mark.filterwarnings("ignore:Warning only once")
def test_an_overridden_operator_is_neither_lowered_nor_served_from_the_cache(on, name, key):
    x, function = on.randn(4), getattr(F, name)
    same(compiled(function)(x), function(x))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda x: x * 2, key or on.device.upper())
        same(compiled(function, fallback="allow")(x), x * 2)
    same(compiled(function)(x), function(x))


def test_a_cached_graph_still_notices_that_its_inputs_overlap(on, work):
    def function(a, b):
        return a.add_(1) * b

    for _ in range(2):
        run = compiled(function)
        agree(run, function, lambda: (on.whole(6), on.whole(6)))
    assert work() == (1, 1)
    agree(run, function, lambda: ((x := on.whole(8))[:6], x[2:]))
