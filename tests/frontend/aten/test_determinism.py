"""`torch.use_deterministic_algorithms(True)`: the order of the threads shows in no result."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled
from support.eager import EXACT, same, seeded

from stepwell.dialects.graph.movement import Scatter


@pytest.fixture(autouse=True)
def deterministic():
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def add_rows(x, positions, rows):
    return x.index_add(0, positions, rows)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.float64, True)])
def test_a_sum_is_the_same_in_any_order_and_correctly_rounded(on, dtype, dynamic):
    torch.manual_seed(0)
    positions = on.whole(20_000, low=0, high=3, dtype=torch.int64)
    rows = on.randn(20_000, 4, dtype=dtype).exp() * on.tensor([1e-30, -1 / 3, 1e30, 7], dtype)
    x, run = on.tensor([[0] * 4] * 3, dtype), compiled(add_rows, dynamic=dynamic)
    order = torch.randperm(len(positions))
    got = run(x, positions, rows)
    same(run(x, positions[order], rows[order]), got, **EXACT)
    exact = [[math.fsum(column) for column in rows[positions == n].T.tolist()] for n in range(3)]
    same(got, on.tensor(exact, dtype), rtol=torch.finfo(dtype).eps, atol=0)


def test_a_sum_keeps_special_values(on):
    tiny, huge = 2.0**-149, torch.finfo().max
    terms = [(math.inf, 1), (math.inf, -math.inf), (math.nan, 2), (tiny, tiny), (huge, huge), (huge, -huge)]
    positions = torch.arange(len(terms), device=on.device).repeat_interleave(2)
    x, rows = on.tensor([0.0] * len(terms) + [-0.0]), on.tensor(terms).flatten()
    got = compiled(add_rows)(x, positions, rows)
    same(got, on.tensor([math.inf, math.nan, math.nan, 2 * tiny, math.inf, 0, 0]), **EXACT)
    assert got[-1].signbit()


def test_the_last_write_of_an_element_stays(on):
    positions, values = on.tensor(range(30_000)) % 3, on.tensor(range(60_000)).view(-1, 2)
    got = compiled(lambda x: x.index_put((positions,), values))(on.tensor([[-1, -1]] * 4))
    same(got, torch.cat([values[-3:], on.tensor([[-1, -1]])]))


def test_gradients_repeat_with_dropout(on):
    table, ids = on.randn(5, 32).requires_grad_(), on.whole(4096, low=0, high=5, dtype=torch.int64)
    run = compiled(lambda: F.dropout(F.embedding(ids, table), 0.3).sin().sum())
    first, *others = (seeded(lambda: torch.autograd.grad(run(), table)) for _ in range(4))
    for other in others:
        same(other, first, **EXACT)


def test_a_backward_graph_is_compiled_for_the_setting_of_its_forward():
    compile, table = Interpreted(), torch.ones(5, 2, requires_grad=True)
    loss = compile(lambda ids: F.embedding(ids, table).sum())(torch.tensor([1, 1, 4]))
    torch.use_deterministic_algorithms(False)
    loss.backward()
    assert not all(op.x.dtype.is_float for op in compile.ops(Scatter))
