"""What a compiled graph is handed may differ from what it was traced with. No kernel may see that."""

import logging

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import EXACT, LOOSE, same, seeded
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor

from stepwell import StepwellError
from stepwell.frontend import backend
from stepwell.frontend.calls import admission
from stepwell.testing.usages import HOOKS

either_wrappers = pytest.mark.usefixtures("wrappers")
either_shapes = pytest.mark.parametrize("dynamic", [False, True])


@pytest.fixture(params=["ours", "torch's"])
def wrappers(request, monkeypatch):
    if request.param != "ours":
        monkeypatch.setattr("stepwell.internals.tracing.is_plain_call", lambda *_: False)


def drive_alike(function, drive, tolerance=LOOSE, **settings):
    """`drive` calls a function as it likes, and returns what it saw."""
    want, got = (seeded(lambda run=run: drive(run)) for run in (function, compiled(function, **settings)))
    same(got, want, **tolerance)


@pytest.mark.parametrize("hooks", HOOKS)
def test_hooks_may_change_the_strides_of_what_attention_saves(on, hooks):
    def attend(x, w):
        q, k, v = (t.view(2, 8, 4, 8).transpose(1, 2) for t in F.linear(x, w).split(32, 2))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def drive(run):
        leaves = on.randn(2, 8, 32).requires_grad_(), (on.randn(96, 32) / 6).requires_grad_()
        if run is attend:  # Eager's own attention needs aligned operands on a GPU.
            return torch.autograd.grad(run(*leaves).square().sum(), leaves)
        with HOOKS[hooks]():
            output = run(*leaves)
        return torch.autograd.grad(output.square().sum(), leaves)

    drive_alike(attend, drive, {"rtol": 1e-3, "atol": 1e-3})


@either_wrappers
@either_shapes
def test_hooks_may_make_slices_and_expansions_dense(on, dynamic):
    def drive(run):
        found = []
        for hooks in ("cloned", "contiguous", "reversed", "cloned"):
            x, row = on.randn(64, 16).requires_grad_(), on.randn(8).requires_grad_()
            with HOOKS[hooks]():
                output = run(x[:, ::2], row.expand(64, 8))
            found += torch.autograd.grad(output.sum(), (x, row))
        return found

    drive_alike(lambda x, y: (x * y).sin(), drive, dynamic=dynamic)


def test_a_hook_may_keep_another_dtype(on):
    x = on.whole(8, 8).requires_grad_()
    with saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t):
        output = compiled(torch.sin)(x)
    same(torch.autograd.grad(output.sum(), x), x.cos())


def test_a_hook_that_changes_the_shape_is_named(on):
    with saved_tensors_hooks(lambda t: t.detach()[:2], lambda t: t):
        output = compiled(torch.sin)(on.randn(8, 8).requires_grad_())
    with pytest.raises(StepwellError, match=r"shape \[8, 8\], and was given .*\[2, 8\]. A saved-tensor hook"):
        output.sum().backward()


@either_wrappers
def test_a_weight_gets_other_strides_between_the_passes_and_between_calls(on):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(on.device), on.randn(4, 8).requires_grad_()
    run, want = compiled(model), torch.autograd.grad(model(x).sum(), x)
    for _ in range(3):
        run(x).sum().backward()
    output = run(x)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    same(torch.autograd.grad(output.sum(), x), want, **LOOSE)
    same(run(x), model(x), **LOOSE)


@torch.no_grad()
def test_a_model_changes_its_dtype_and_its_layout_between_calls(on):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).to(on.device).eval(), on.whole(1, 4, 5, 5)
    run = compiled(lambda x: model(x.to(model[0].bias.dtype)).float())
    for change in ({}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}):
        model.to(**change)
        for _ in range(3):
            same(run(x), model(x.to(model[0].bias.dtype)).float(), rtol=1e-2, atol=1e-2)


@either_wrappers
def test_gradients_that_are_not_plain_memory(on):
    def drive(run):
        x, found = on.randn(6, 4).requires_grad_(), []
        for loss in (
            torch.sum,
            lambda y: y.sgn().sum(),
            lambda y: torch.complex(y.detach(), y).conj().imag.square().sum(),
        ):
            found.append(torch.autograd.grad(loss(run(x)), x)[0])
        lazily_negated = torch.complex(x, x).detach().conj().imag
        return *found, *torch.autograd.grad(run(x), x, lazily_negated)

    drive_alike(lambda x: x * 2 + 1, drive)


def test_a_sparse_gradient(on):
    x, rows = on.randn(6, 4).requires_grad_(), on.tensor([1, 4, 1])
    loss = F.embedding(rows, compiled(torch.sin)(x), sparse=True).sum()
    same(torch.autograd.grad(loss, x), rows.bincount(minlength=6)[:, None] * x.cos())


def test_one_gradient_for_two_results(on):
    def drive(run):
        x, found = on.randn(5).requires_grad_(), []
        for _ in range(3):
            first, second = run(x)
            found += torch.autograd.grad((first + second).exp().sum(), x)
        return found

    drive_alike(lambda x: (x.sin(), x.cos()), drive)


def test_an_input_of_zeros_that_has_no_memory(on):
    run = compiled(lambda x, y: x.exp() + y)
    for _ in range(2):
        y = on.randn(5)
        same(run(torch._efficientzerotensor(5, device=on.device), y), y + 1)


@either_wrappers
def test_batched_gradients_are_refused_by_name(on):
    x = on.randn(5).requires_grad_()
    output = compiled(lambda x: (x * x.flip(0)).tanh())(x)
    with pytest.raises(StepwellError, match="is_grads_batched"):
        torch.autograd.grad(output, x, torch.eye(5, device=on.device), is_grads_batched=True)


def test_a_tangent_is_never_dropped(on):
    x, run = on.randn(5), compiled(lambda x: x.sin() * 2)
    run(x)
    with forward_ad.dual_level():
        same(run(x), x.sin() * 2)
        with pytest.raises(StepwellError, match="dual tensor"):
            run(forward_ad.make_dual(x, torch.ones_like(x)))


@either_shapes
def test_source_and_destination_become_one_slot(on, dynamic):
    def multiply(destination, source, w):
        destination.copy_(source @ w)

    def drive(run):
        slots, w = on.randn(3, 64, 256), on.randn(256, 256) / 16
        for destination, source in ((0, 1), (1, 1), (2, 0), (2, 2), (1, 1), (0, 2)):
            run(slots[destination], slots[source], w)
        return slots

    drive_alike(multiply, drive, dynamic=dynamic)


def test_the_parts_of_a_subclass_are_checked_without_a_search(on, monkeypatch):
    def update(total, pair):
        total.add_(1)
        return pair * 2

    run, memory, other = compiled(update), on.randn(4), on.randn(4)
    run(memory, TwoTensor(other, other.clone()))
    monkeypatch.setattr(admission, "inner_tensors", None)
    same(run(memory, TwoTensor(other, other + 1)).b, 2 * (other + 1))
    with pytest.raises(StepwellError, match="shares memory with another"):
        run(memory, TwoTensor(other, torch.from_dlpack(memory)))


def add_then_double(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize(
    ("mode", "dynamic"),
    [(torch.enable_grad, False), (torch.enable_grad, True), (torch.inference_mode, False)],
)
def test_inputs_overlap_in_the_first_call_and_otherwise_later(on, dynamic, mode):
    def drive(run):
        with mode():
            x, y = on.whole(8), on.whole(10)
            pairs = (x[:6], x[2:]), (on.whole(6), on.whole(6)), (x[2:], x[1:7]), (y[:6], y[2:8])
            return *(run(*pair) for pair in (*pairs, pairs[0])), x, y

    drive_alike(add_then_double, drive, EXACT, dynamic=dynamic)


def test_gradients_reach_inputs_that_overlap_in_a_later_call(on):
    def scale_then_square(a, b, w):
        a.mul_(w)
        return b.square()

    def drive(run):
        x, w = on.whole(8).requires_grad_(), on.whole(6)
        hidden = x * 1
        outputs = run(x[:6] * 1, x[2:] * 1, w), run(hidden[:6], hidden[2:], w)
        return *outputs, *torch.autograd.grad(sum(outputs).sum() + hidden.sum(), x)

    drive_alike(scale_then_square, drive, EXACT)


def test_parts_of_one_buffer_that_do_not_meet_share_a_compilation(on, monkeypatch):
    def drive(run):
        buffer = on.whole(6, 4, 8)
        run(buffer[0], buffer[1])
        monkeypatch.setattr(backend, "trace_to_aten", None)
        return *(run(buffer[n], buffer[5 - n]) for n in range(6)), run(buffer[0], buffer[1].clone()), buffer

    function = compiled(add_then_double)
    same(seeded(lambda: drive(function)), seeded(lambda: drive(add_then_double)), **EXACT)


def test_overlap_that_torch_cannot_trace_is_refused_untouched():
    run, memory = compiled(add_then_double), torch.zeros(12)
    run(torch.zeros(6), torch.zeros(6))
    array = memory.numpy()
    with pytest.raises(StepwellError, match="shares memory with another"):
        run(torch.from_numpy(array[:6]), torch.from_numpy(array[3:9]))
    assert not memory.any()
    interleaved = run(torch.from_numpy(array[::2]), torch.from_numpy(array[1::2]))
    assert not interleaved.any() and memory.sum() == 6


def windows(x):
    return x.as_strided((3, 3), (1, 1), 2) + 1


def write_window(x):
    x.as_strided((2,), (2,), 5).fill_(-1)
    return x * 2


@either_shapes
@pytest.mark.parametrize("function", [windows, write_window])
def test_as_strided_counts_its_offset_from_the_storage(on, function, dynamic):
    def drive(run):
        base = torch.arange(40.0, device=on.device)
        return *(run(base[start : start + 10]) for start in (0, 3, 2, 0)), base

    drive_alike(function, drive, EXACT, dynamic=dynamic, fallback="allow")


@pytest.mark.parametrize("part", [slice(3, 13), slice(0, 20, 2)])
def test_as_strided_of_an_updated_slice_is_refused_untouched(on, part):
    base = torch.zeros(40, device=on.device)
    with pytest.raises(RuntimeError, match=r"test_admission.py:\d+ takes a view of an updated input"):
        compiled(lambda x: windows(x.add_(1)))(base[part])
    assert not base.any()


def test_as_strided_stays_inside_a_smaller_storage(on):
    run, base = compiled(lambda x: x.as_strided((8,), (2,)) + 1), on.whole(16)
    same(run(base[:4]), base[::2] + 1)
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(on.whole(4))


def test_compiling_for_ever_new_offsets_is_reported_once(caplog, monkeypatch):
    monkeypatch.setattr("stepwell.frontend.calls.admission.VARIANTS_WORTH_A_WARNING", 2)
    run, base = compiled(windows), torch.arange(40.0)
    with caplog.at_level(logging.WARNING, "stepwell"):
        for start in range(4):
            same(run(base[start : start + 10]), windows(base))
    assert len([record for record in caplog.records if "keeps compiling" in record.getMessage()]) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n * n % 97,
        lambda x, n: x + (n * 6364136223846793005 + 1) // 2**70,
        lambda x, n: x * float(n * n // 10**15),
        lambda x, n: (x + 1, n * n),
    ],
)
def test_python_ints_do_not_wrap(on, function):
    x, run = torch.arange(4, device=on.device), compiled(function, dynamic=True)
    for n in (5, 7, 1_700_000_000_123):
        torch.testing.assert_close(run(x, n), function(x, n))


def test_arithmetic_on_sizes_that_passes_64_bits_is_refused(on):
    def function(x):
        return x + x.shape[0] ** 5 % 97

    run = compiled(function, dynamic=True)
    same(run(x := on.whole(9)), function(x))
    with pytest.raises(StepwellError, match="does not fit 64 bits"):
        run(on.whole(70_000))
