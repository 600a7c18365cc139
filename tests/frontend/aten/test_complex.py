"""Complex tensors, which kernels see as pairs of reals."""

import pytest
import torch
from support.backends import compiled, interpret_imported
from support.eager import LOOSE, check, check_gradients, same
from support.lowered import TARGETS, run_and_check
from support.opinfo import entries, try_entry

COMPILED = "add rsub mul true_divide abs angle sgn exp conj imag sum addmm where cat unbind gather ne"


def pairs(on, *shape):
    return torch.complex(on.randn(*shape), on.randn(*shape))


@pytest.mark.parametrize("name", COMPILED.split())
def test_an_operator_and_its_gradient(name):
    entry = entries(torch.complex64, "cpu")[name]
    outcome = try_entry(entry, torch.complex64, "cpu", 1, interpret_imported, gradients=True)
    assert outcome.verdict == "compiled", outcome.detail


def rotary(x, turn):
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn[: x.shape[1], None]
    return torch.view_as_real(turned).flatten(3).to(x.dtype)


def from_angles(x, angles):
    return rotary(x, torch.polar(torch.ones_like(angles), angles))


@pytest.mark.parametrize("target", TARGETS)
def test_a_rotary_embedding_is_one_kernel(target):
    def function(x, table):
        return rotary(x, torch.view_as_complex(table.float()))

    record = run_and_check(function, [torch.randn(2, 9, 3, 32).bfloat16(), torch.randn(20, 16, 2)], target)
    assert record.launches == 1
    assert "host.call" not in record.text["loop"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_trains(on, dynamic):
    check(compiled, rotary, lambda: (on.randn(2, 9, 3, 8), pairs(on, 20, 4)), dynamic, **LOOSE)
    check_gradients(compiled, from_angles, lambda: (on.randn(2, 9, 3, 8), on.randn(20, 4)), dynamic, **LOOSE)


def test_views_share_memory_as_in_eager(on):
    def function(z, x):
        w = z.t() * 2j
        return (
            z.real,
            w,
            w[1:],
            w.imag,
            w.conj(),
            *w.split(2),
            torch.view_as_complex(x),
            torch.view_as_real(w),
        )

    check(compiled, function, lambda: (pairs(on, 3, 4), on.randn(5, 2)), **LOOSE)


def test_a_lazy_conjugate_as_an_input_or_a_gradient(on):
    run, z = compiled(lambda z: z * (1 + 2j), "allow"), pairs(on, 4).requires_grad_()
    same(run(z.conj()), z.conj() * (1 + 2j), **LOOSE)
    upstream = pairs(on, 4).conj()
    same(torch.autograd.grad(run(z), z, upstream), upstream * (1 - 2j), **LOOSE)


def test_an_input_is_read_before_it_is_updated(on):
    def function(z, x):
        before = z * 2, z.real + 1, torch.view_as_complex(x) * 2
        z.mul_(1j)
        x.add_(1)
        return *before, z.imag * 3

    check(
        lambda f, **more: compiled(f, "allow", **more),
        function,
        lambda: (pairs(on, 4), on.randn(3, 2)),
        **LOOSE,
    )


def test_the_parts_of_a_conjugate(on):
    def function(x, y):
        z = torch.complex(x, y).conj()
        return z.imag * z.real, torch.view_as_real(z * 2j) * 1

    check_gradients(compiled, function, lambda: (on.randn(5), on.randn(5)), **LOOSE)
    check(compiled, lambda z: (z.conj().imag, z.conj().imag + 1), lambda: (pairs(on, 4),), **LOOSE)


def test_a_mask_picks_complex_elements(on):
    check(compiled, lambda z, x: z[x > 0] * 2, lambda: (pairs(on, 9), on.randn(9)), **LOOSE)
