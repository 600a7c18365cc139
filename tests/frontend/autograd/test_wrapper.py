"""What happens around a graph: autograd's view of its inputs and outputs."""

import gc
import weakref

import pytest
import torch
from support.backends import Interpreted, compiled
from support.eager import check_gradients, same
from torch.testing._internal.two_tensor import TwoTensor

import stepwell
from stepwell.internals import metadata, tracing


def test_views_of_inputs_and_of_intermediates_stay_views(on):
    def views(x):
        y, z = x.sin(), x.cos()
        return x.t(), x.detach()[1], y, y[1:], z[0], z.t()

    def then_in_place(run):
        def function(x):
            x = x * 1
            transposed, row, y, y_part, z_row, z = run(x)
            assert transposed._base is x and y_part._base is y and not row.requires_grad
            y_part.mul_(2), z_row.add_(x[0])
            return transposed, y, z

        return function

    results = []
    for run in (views, compiled(views, fullgraph=True)):
        x = torch.arange(6.0, device=on.device).view(2, 3).requires_grad_()
        outputs = then_in_place(run)(x)
        results.append([*outputs, *torch.autograd.grad(sum(each.square().sum() for each in outputs), x)])
    same(*results)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_any_layout_and_missing_ones(on, dynamic):
    def function(x):
        return x.sin(), x.t().exp(), x.argmax(), x.shape[0] + 1, (x * 2).detach()

    x = on.randn(3, 4).requires_grad_()
    first, second, position, number, constant = compiled(function, dynamic=dynamic)(x)
    assert number == 4 and not constant.requires_grad and position == x.argmax()
    for gradient in (on.randn(4, 3).t(), on.randn(4).expand(3, 4), on.randn(3, 8)[:, ::2]):
        same(torch.autograd.grad(first, x, gradient, retain_graph=True), gradient * x.cos())
    same(torch.autograd.grad(second.sum(), x), x.exp())


def test_an_input_that_has_a_gradient_is_changed_in_place(on):
    def double_and_scale(x, w):
        return x.mul_(w), x + 1

    def function(run):
        def outer(x, w):
            hidden = x + 1
            alias, other = run(hidden, w)
            assert alias is hidden
            return hidden, other

        return outer

    def compile(_, **settings):
        return function(compiled(double_and_scale, **settings))

    check_gradients(compile, function(double_and_scale), lambda: (on.randn(4), on.randn(4)))


@pytest.mark.parametrize("changed", ["weight", "output", "by a graph"])
def test_changing_what_was_saved_is_noticed(on, changed):
    x, weight = on.randn(4, 3).requires_grad_(), on.randn(6, 3)
    bump = compiled(lambda: weight.add_(1))
    y = compiled(lambda x: (x @ weight.t()).softmax(1).view(-1))(x)
    {"weight": lambda: weight.add_(1), "output": lambda: y.mul_(2), "by a graph": bump}[changed]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.square().sum().backward()


def test_an_output_that_was_reshaped_may_be_changed_in_place(on):
    x, weight = on.randn(2, 4, 3), on.randn(3, 5).requires_grad_()
    got, want = (
        torch.autograd.grad(f(x, weight).relu_().sum(), weight)
        for f in (compiled(torch.matmul), torch.matmul)
    )
    same(got, want)


def test_autograd_stops_at_an_input_that_gets_no_gradient(on):
    x, w = on.randn(3).requires_grad_(), on.randn(3).requires_grad_()
    used_up = w.exp()
    used_up.sum().backward()
    compiled(lambda x, other: x * other.detach())(x, used_up).sum().backward()
    same(x.grad, w.exp())


def test_activations_go_with_the_output_and_need_no_collection(on):
    run, x = compiled(lambda x: (x @ x).softmax(0).t()), on.randn(4, 4).requires_grad_()
    run(x)
    gc.disable()
    try:
        storage = weakref.ref(run(x).untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


def test_grad_mode_may_change_inside_a_graph(on):
    def function(x):
        torch.set_grad_enabled(True)
        return x.sin()

    x = on.randn(3).requires_grad_()
    with torch.no_grad():
        y = compiled(function, fullgraph=True)(x)
        assert torch.is_grad_enabled()
    same(torch.autograd.grad(y.sum(), x), x.cos())


def test_a_tensor_subclass_trains(on):
    x = TwoTensor(on.randn(3), on.randn(3)).requires_grad_()
    compiled(torch.sin)(x).sum().backward()
    same([x.grad.a, x.grad.b], [x.a.cos(), x.b.cos()])


def penalised(run, x):
    (gradient,) = torch.autograd.grad(loss := run(x).sum(), x, create_graph=True)
    same(gradient, torch.autograd.grad(run(x).sum(), x))
    return torch.autograd.grad(loss + gradient.square().sum(), x)


def jacobian_product(run, x):
    return torch.autograd.functional.jvp(run, x, x)


@pytest.mark.parametrize("differentiate", [penalised, jacobian_product])
@pytest.mark.parametrize("torchs_wrappers", [False, True])
def test_double_backward_is_refused(on, differentiate, torchs_wrappers, monkeypatch):
    """This backward graph needs only an intermediate, so torch would take the gradient for a constant."""
    if torchs_wrappers:
        monkeypatch.setattr("stepwell.internals.tracing.is_plain_call", lambda *_: False)
    with pytest.raises(RuntimeError, match="does not support double backward"):
        differentiate(compiled(lambda x: x.cumsum(0).exp() * 2), on.randn(4).requires_grad_())


def test_backward_inside_a_compiled_function_is_not_traced():
    def step(x):
        x.sin().sum().backward()
        return x.grad + 1

    compile, x = Interpreted(), torch.ones(3, requires_grad=True)
    same(compile(step)(x), x.cos() + 1)
    assert [graph.kind for graph in compile.graphs] == ["forward", "backward", "inference"]


def test_autocast_does_not_reach_what_aten_runs(on):
    def function(x):
        with torch.autocast(on.device, enabled=False):
            return x @ x

    run, x = (
        torch.compile(function, backend="stepwell", options={"fallback_ops": ["aten.mm"]}),
        on.randn(3, 3),
    )
    with torch.autocast(on.device):
        same(run(x), function(x))


def with_its_detach(x, w):
    logits = x @ w
    loss = logits.square().mean()
    return loss, loss.detach(), logits.detach(), logits.view(-1, 2), logits.T


def last_step_and_memory(x, w):
    states = (x @ w).tanh()
    return states[:, -1], states.detach()


def one_view_twice(x, w):
    y = x @ w
    return y.t(), y.t().detach(), x.detach(), y.view(y.shape), y


@pytest.mark.parametrize("function", [with_its_detach, last_step_and_memory, one_view_twice])
@pytest.mark.parametrize("torchs_wrappers", [False, True])
def test_a_result_beside_its_detach_keeps_its_gradient(on, function, torchs_wrappers, monkeypatch):
    if torchs_wrappers:
        monkeypatch.setattr("stepwell.internals.tracing.is_plain_call", lambda *_: False)
    leaves, seen = (on.whole(4, 3).requires_grad_(), (on.whole(3, 4) / 8).requires_grad_()), []
    for run in (compiled(function, fullgraph=True), function):
        outputs = run(*leaves)
        assert len(set(map(id, outputs))) == len(outputs)
        loss = sum(output.square().sum() for output in outputs)
        seen.append([*outputs, *torch.autograd.grad(loss, leaves)])
    assert [x.requires_grad for x in seen[0]] == [x.requires_grad for x in seen[1]]
    same(*seen, rtol=1e-4, atol=1e-4)


def test_results_that_share_all_their_memory_are_still_two_objects(on):
    first, second = compiled(lambda x: ((y := x + 1), y.view(y.shape)))(on.randn(2, 3))
    first.t_()
    assert second.shape == (2, 3)


def test_a_field_that_torch_adds_to_its_metadata_selects_its_wrappers(monkeypatch):
    boundaries, usual = [], tracing.boundary_of
    monkeypatch.setattr(tracing, "boundary_of", lambda *args: boundaries.append(usual(*args)))
    x = torch.ones(3, requires_grad=True)
    for understood in (metadata._UNDERSTOOD, metadata._UNDERSTOOD - {"is_leaf"}):
        monkeypatch.setattr(metadata, "_UNDERSTOOD", understood)
        same(torch.autograd.grad(compiled(torch.sin)(x).sum(), x), x.cos())
    assert [boundary is None for boundary in boundaries] == [False, True]


def spread_for_logging(x, unused):
    first, second = x.chunk(2)
    return first.sin(), second.sqrt(), unused.log(), x.std(0), torch.fft.fft(x).abs() + x.rsqrt()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("used", [(0,), (0, 2), (2,), (4, 0)])
def test_an_output_that_the_loss_ignores_has_no_part_in_the_gradients(on, dynamic, used):
    """Some outputs have derivatives that are not finite here. A gradient of zeros would make NaN of them."""
    leaves = (
        on.tensor([[1.0, 2], [3, 2], [0, 2], [0, 2]]).requires_grad_(),
        on.randn(3).abs().requires_grad_(),
    )
    found = []
    for run in (compiled(spread_for_logging, "allow", dynamic=dynamic), spread_for_logging):
        outputs = run(*leaves)
        found.append(torch.autograd.grad(sum(outputs[n].sum() for n in used), leaves, allow_unused=True))
    assert [gradient is None for gradient in found[0]] == [gradient is None for gradient in found[1]]
    same(*found, rtol=1e-4, atol=1e-4)


def test_a_complex_output_that_the_loss_ignores(on):
    x = on.randn(4).requires_grad_()
    sine, _ = compiled(lambda x: (x.sin(), torch.fft.fft(x)), "allow")(x)
    same(torch.autograd.grad(sine.sum(), x), x.cos())


def test_a_view_of_an_expanded_leaf_is_refused_with_symbolic_sizes(on):
    def function(x):
        return x.view(x.shape), x * 2

    x, weights = on.randn(1, 4).expand(3, 4).requires_grad_(), on.randn(3, 4)
    view, _ = compiled(function, dynamic=False)(x)
    assert torch.equal(torch.autograd.grad(view, x, weights)[0], weights)
    with pytest.raises(stepwell.StepwellError, match="expanded leaf"):
        compiled(function, dynamic=True)(x)
