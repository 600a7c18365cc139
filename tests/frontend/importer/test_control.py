"""Control flow as regions, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled
from support.control_flow import branched, converging, scanned, zero
from support.eager import EXACT, LOOSE, agree, check, check_gradients, same
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch._higher_order_ops.associative_scan import associative_scan_op

from stepwell.dialects.graph import control
from stepwell.dialects.graph.ops import Func


@pytest.mark.parametrize("function", [branched, scanned])
def test_gradients(on, function):
    check_gradients(compiled, function, lambda: (on.randn(3, 4), on.randn(4, 4) / 2), **LOOSE)


def test_a_loop_with_no_turn_gives_a_copy(on):
    check(compiled, converging, lambda: (on.randn(3, 4) / 100, on.randn(4, 4)), **EXACT)
    check_gradients(compiled, converging, lambda: (on.randn(3, 4) / 100, on.randn(4, 4)), **LOOSE)


def test_ints_are_carried_and_returned(on):
    def function(x):
        n, y = while_loop(lambda n, y: n < x.shape[0], lambda n, y: (n + 2, y * n + x), (1, x * 2))
        return y + n

    run = compiled(function, fullgraph=True, dynamic=True)
    for rows in (6, 3):
        agree(run, function, lambda rows=rows: (on.whole(rows),), **EXACT)


def test_state_may_swap_and_be_transposed(on):
    def function(a, b):
        def step(n, a, b):
            return n + 1, b.clone(), (a + b.t()).contiguous()

        return while_loop(lambda n, a, b: n < 4, step, (zero(a), a, b))

    check(compiled, function, lambda: (on.whole(5, 5), on.whole(5, 5)), **EXACT)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch refuses updates inside control flow")
@torch.no_grad()
def test_tensors_from_outside_are_updated(on):
    def function(x, cache, total):
        def step(n, x):
            total.add_(cache.sum())
            cache.index_copy_(0, n[None], x[None])
            return n + 1, x + cache.sum(0)

        before = cache * 2
        x = while_loop(lambda n, x: n < 3, step, (zero(x), x))[1]
        return before, torch.cond(x[0] > 0, lambda: total.add_(1) * x, lambda: x - total), cache + 1

    run = compiled(function, fullgraph=True)
    for seed in range(4):
        agree(run, function, lambda: (on.whole(5), on.whole(4, 5), on.whole()), seed, **EXACT)


def test_each_turn_draws_anew(on):
    noise = compiled(lambda x: map_rows(lambda row: row + torch.rand_like(row), x))(on.whole(4, 8) * 0)
    assert noise.unique().numel() == 32


def test_only_the_branch_that_runs_checks_its_indices(on):
    def function(x, i):
        return torch.cond(i[0] < len(x), lambda: x[i] * 2, lambda: -x[:1], ())

    run = compiled(function, fullgraph=True)
    for i in (2, 9):
        agree(run, function, lambda i=i: (on.whole(4), on.tensor([i])), **EXACT)


def test_an_error_ends_a_loop():
    def function(x):
        return while_loop(lambda n, s: s < 100, lambda n, s: (n + 1, s + x[n[None]][0]), (zero(x), x.sum()))

    with pytest.raises(IndexError):
        compiled(function, fullgraph=True)(torch.ones(4))


def test_an_op_that_aten_runs_in_a_region_is_listed(on):
    def function(x):
        return torch.cond(x.sum() > -99, lambda x: torch.linalg.matrix_exp(x) + 1, torch.sin, (x,))

    with pytest.raises(Exception, match=r"aten\.linalg_matrix_exp"):
        compiled(function)(on.randn(3, 3))
    agree(compiled(function, fallback="allow"), function, lambda: (on.randn(3, 3),), **LOOSE)


def test_branches_of_different_shapes_are_left_to_torch(on):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x + 1, (x,)).sum()

    with pytest.raises(Exception, match=r"higher_order\.cond.*depends on the path"):
        compiled(function, fullgraph=True)(on.randn(4))
    agree(compiled(function, fallback="allow", fullgraph=True), function, lambda: (on.randn(4),), **LOOSE)


@torch.compiler.nested_compile_region
def block(x, w):
    heads = F.layer_norm(x, (8,)).view(1, 1, 3, 8)
    return x + F.gelu(F.scaled_dot_product_attention(heads, heads, heads)[0, 0] @ w)


def blocks(x, a, b):
    return block(block(block(x, a), b), a).sum(1)


def test_a_nested_region_is_imported_once(on):
    def make():
        return on.randn(3, 8), on.randn(8, 8), on.randn(8, 8)

    check(compiled, blocks, make, **LOOSE)
    (interpreted := Interpreted())(blocks)(*(x.cpu() for x in make()))
    assert (len(interpreted.ops(Func)), len(interpreted.ops(control.Invoke))) == (2, 3)


def test_a_nested_region_trains_with_kernels(on):
    check_gradients(compiled, blocks, lambda: (on.randn(3, 8), on.randn(8, 8), on.randn(8, 8)), **LOOSE)


def pointwise(x):
    """What `associative_scan` calls by default, though only for tensors on a GPU."""
    return associative_scan_op(lambda a, b: [a * b], [x], additional_inputs=())[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_associative_scan_trains(on, dynamic):
    x = on.randn(6, 3).requires_grad_()
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    got, want = compiled(lambda x: pointwise(x.sin()), fullgraph=True)(x), x.sin().cumprod(0)
    same([got, *torch.autograd.grad(got.sum(), x)], [want, *torch.autograd.grad(want.sum(), x)], **LOOSE)
