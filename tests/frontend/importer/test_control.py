"""Control flow as regions, against eager."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.backends import Interpreted, compiled
from support.eager import EXACT, LOOSE, agree, check, check_gradients, same, seeded
from support.lowered import compile_recording
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.associative_scan import associative_scan_op

import stepwell
from stepwell.dialects.graph import control
from stepwell.dialects.graph.ops import Func
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options


def zero(like):
    return torch.zeros((), dtype=torch.int64, device=like.device)


def branched(x, w):
    return torch.cond(x[0, 0] > 0, lambda x: (x @ w).tanh(), lambda x: x.sin() * 2, (x * 2,))


def branched_on_a_size(x, w):
    return torch.cond(x.shape[0] > 4, lambda x: x.t() * 2, lambda x: x.t().sin(), (x @ w,))


def counted(x, w):
    return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, (x @ w).tanh()), (zero(x), x))[1]


def converging(x, w):
    return while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x * w[0].sigmoid() / 2,), (x,))[0]


def scanned(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(step, torch.zeros_like(x[0]), x)


def mapped(x, w):
    return map_rows(lambda row, w: (row @ w).sin(), x, w)


def nested(x, w):
    def step(state, row):
        state = torch.cond(row[0] > 0, lambda: state + row, lambda: state @ w)
        return state, state.sum()

    return scan(step, x[0].cos(), x, reverse=True)


FUNCTIONS = [branched, branched_on_a_size, counted, converging, scanned, mapped, nested]


@pytest.mark.parametrize("function", FUNCTIONS)
@torch.no_grad()
def test_one_graph_serves_every_length(on, function):
    run = compiled(function, fullgraph=True, dynamic=True)
    for seed, rows in enumerate((3, 6, 2, 7)):
        agree(run, function, lambda rows=rows: (on.randn(rows, 5), on.randn(5, 5) / 2), seed, **LOOSE)


@pytest.mark.parametrize("function", FUNCTIONS)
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


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_trains_inside_cond(on, sign):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).contiguous()

    def function(x):
        return torch.cond(x.square().sum() * sign > 0, attend, torch.sin, (x * 2,))

    check_gradients(compiled, function, lambda: (on.randn(1, 2, 8, 16) / 2,), **LOOSE)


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


def generic(x):
    return associative_scan(lambda a, b: a * b, x, 0, combine_mode="generic")


def pointwise(x):
    """What `associative_scan` calls by default, though only for tensors on a GPU."""
    return associative_scan_op(lambda a, b: [a * b], [x], additional_inputs=())[0]


@pytest.mark.parametrize(("scan", "dynamic"), [(generic, False), (pointwise, False), (pointwise, True)])
def test_an_associative_scan_trains(on, scan, dynamic):
    x = on.randn(6, 3).requires_grad_()
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    got, want = compiled(lambda x: scan(x.sin()), fullgraph=True)(x), x.sin().cumprod(0)
    same([got, *torch.autograd.grad(got.sum(), x)], [want, *torch.autograd.grad(want.sum(), x)], **LOOSE)


@pytest.mark.parametrize("function", [counted, converging, nested])
def test_regions_run_on_a_gpu(stand_in_gpu, function):
    torch.compiler.reset()
    run = torch.compile(function, backend=make_backend(Options(fallback="error"), stand_in_gpu.compile))
    agree(run, function, lambda: (torch.randn(4, 5), torch.randn(5, 5) / 2), **LOOSE)
    assert stand_in_gpu.launches


def test_a_model_with_regions_exports(tmp_path):
    def function(x, w):
        return converging(counted(nested(x, w)[0] + x, w), w)

    x, w, rows = torch.randn(6, 5), torch.randn(5, 5), torch.export.Dim("rows", min=2)
    options = {"fallback": "error"}
    stepwell.export(function, (x, w), tmp_path / "f", dynamic_shapes=({0: rows}, None), options=options)
    same(stepwell.load(tmp_path / "f")(x[:4], w), function(x[:4], w), **LOOSE)


@torch.no_grad()
def test_the_example_decodes_as_generate_does_and_never_waits():
    decode = runpy.run_path(Path(__file__).parents[3] / "examples" / "greedy_decoding.py")["decode"]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, eos_token_id=None, initializer_range=1.0, **sizes
    )
    model, prompt = seeded(lambda: hf.LlamaForCausalLM(config).eval()), torch.tensor([[5, 6, 7]])
    run, record = compile_recording(decode, "cpu")
    same(run(model, prompt, 6), model.generate(prompt, max_new_tokens=6, do_sample=False)[:, 3:], **EXACT)
    host = record.text["loop"].partition("host.program")[2]
    assert "host.repeat 5" in host and not re.search(r"host\.(while|call|if)", host)
