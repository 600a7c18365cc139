"""Ops that ATen runs for us."""

import logging

import pytest
import torch
from support.backends import Interpreted, compiled
from support.eager import LOOSE, check, check_gradients, same, seeded

from stepwell.frontend.aten import LOWERINGS
from stepwell.frontend.importer import fallback


def allowing(function, **settings):
    return compiled(function, fallback="allow", **settings)


@torch.library.custom_op("stepwell_test::strides", mutates_args=())
def strides(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(), device=x.device)


@strides.register_fake
def _(x):
    return x.new_empty(x.dim(), dtype=torch.int64)


@torch.library.custom_op("stepwell_test::grow", mutates_args=["x"])
def grow(x: torch.Tensor, amount: float) -> None:
    x.add_(amount)


def two_factorizations(x):
    inverse = torch.linalg.pinv(x)
    return torch.linalg.qr(inverse)[0]


def test_error_names_every_op_and_its_line():
    first = two_factorizations.__code__.co_firstlineno
    with pytest.raises(RuntimeError) as raised:
        compiled(two_factorizations)(torch.eye(3))
    message = str(raised.value)
    assert f"aten.linalg_pinv.atol_rtol_tensor at {__file__}:{first + 1}" in message
    assert f"aten.linalg_qr.default at {__file__}:{first + 2}" in message
    assert "options={'fallback': 'allow'}" in message


def test_each_op_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(fallback, "_logged", set())
    with caplog.at_level(logging.WARNING, "stepwell"):
        for size in (3, 4):
            allowing(two_factorizations)(torch.eye(size))
    logged = [record.getMessage() for record in caplog.records if record.name == "stepwell"]
    assert len(logged) == 2 and "linalg_pinv" in logged[0] and "linalg_qr" in logged[1]


def test_a_fault_in_a_lowering_is_no_fallback(monkeypatch):
    monkeypatch.setattr(LOWERINGS["aten.sin"], "function", lambda b, x: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        allowing(torch.sin)(torch.ones(3))


def test_aten_sees_eager_strides(on):
    check(allowing, lambda x: strides((x.t() + 1)[::2, 1:]), lambda: (on.randn(4, 6),))


def test_complex_tensors_pass_between_calls(on):
    def spectrum(x):
        return (torch.fft.rfft(x * 2, n=x.shape[1] + 2) * 1j).abs() + 1

    check(allowing, spectrum, lambda: (on.randn(3, 8),), dynamic=True, **LOOSE)
    check_gradients(allowing, spectrum, lambda: (on.randn(3, 8),), **LOOSE)


def test_real_part_is_a_view_of_a_complex_result(on):
    def parts(x):
        z = torch.fft.fft(x)
        return z, z.real, z.imag * 2

    check(allowing, parts, lambda: (on.randn(8),), **LOOSE)


def test_custom_op_mutates_an_input(on):
    def step(x):
        before = x * 2
        grow(x, 1.5)
        return before + x

    check(allowing, step, lambda: (on.whole(5),))


def test_control_flow_runs_through_aten(on):
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    run = allowing(branch, fullgraph=True)
    for x in (on.tensor([1.0, 2.0]), on.tensor([-1.0, -2.0])):
        same(run(x), branch(x))


def test_an_op_that_checks_its_result_keeps_its_place_by_a_token(on):
    check_gradients(
        allowing, torch.linalg.inv, lambda: (on.randn(3, 3) + 4 * torch.eye(3).to(on.device),), **LOOSE
    )


def test_a_symbolic_float_reaches_aten(on):
    check(allowing, lambda x: torch.special.zeta(x, 1 + 1 / x.shape[0]), lambda: (on.whole(5, low=2),), True)


def test_the_reason_is_recorded():
    compile = Interpreted(fallback="allow")
    compile(lambda z: z.sin())(torch.ones(2, dtype=torch.complex64))
    ((listed,),) = (graph.fallbacks for graph in compile.graphs)
    assert listed.op == "aten.sin.default" and "complex" in listed.reason


stamped = []


@torch.library.custom_op("stepwell_test::stamp", mutates_args=["cache"])
def stamp(cache: torch.Tensor, row: torch.Tensor) -> None:
    stamped.append(cache.untyped_storage().data_ptr())
    cache[0] = row


def stamp_and_read(cache, x):
    stamp(cache, x * 2)
    return cache.flip(0) + 1


def stamp_two_views(cache, x):
    stamp(cache[2:].t(), x[2:])
    stamp(cache.t(), x + 1)
    return cache.sum(0)


@pytest.mark.parametrize("function", [stamp_and_read, stamp_two_views])
def test_a_custom_op_updates_the_cache_itself(on, function, monkeypatch):
    monkeypatch.setattr(fallback, "_logged", set())
    run, memory = allowing(function, fullgraph=True), on.whole(2, 8, 8)
    for slot in (0, 1):
        expected, x = memory.clone(), on.whole(8)
        want = function(expected[slot], x)
        stamped.clear()
        same([run(memory[slot], x), memory], [want, expected])
        assert set(stamped) == {memory.data_ptr()}
    assert fallback._logged == {"stepwell_test.stamp.default"}


def test_a_slice_that_torch_would_misplace_for_a_custom_op_is_refused(on):
    memory = torch.zeros(8, 8, device=on.device)
    with pytest.raises(RuntimeError, match="takes a view of an updated input"):
        allowing(lambda cache, x: stamp(cache[1:3], x))(memory[2:], on.whole(8))
    assert not memory.any()


def test_a_custom_op_does_not_spoil_what_was_read_or_saved_before(on):
    def function(cache, x):
        before = cache.t() * 2
        stamp(cache, x.detach())
        return before + (cache * x).sin()

    seen = []
    for run in (allowing(function), function):
        cache, x = seeded(lambda: (on.whole(8, 8), on.whole(8).requires_grad_()))
        output = run(cache, x)
        seen.append([output, cache, *torch.autograd.grad(output.sum(), x)])
    same(*seen, **LOOSE)
