"""Updates through views in which several elements share one address."""

import math

import pytest
import torch
from support.backends import compiled
from support.eager import EXACT, check, check_gradients, same


def fill_all(view):
    view.fill_(3)


def fill_a_column(view):
    view[..., 1].fill_(-0.0)


def fill_one_copy(view):
    view[1, ::2].fill_(1)


def add_to_one_copy(view):
    view[2] += 1


def clamp_one_copy(view):
    torch.nn.functional.relu(view[0], inplace=True)


UPDATES = fill_all, fill_a_column, fill_one_copy, add_to_one_copy, clamp_one_copy


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_through_an_expanded_view_writes_its_value(on, update, dynamic):
    def program(x):
        base = x * 2
        view = base.expand(3, *x.shape)
        update(view)
        return view * 1, base

    def make():
        return (on.tensor([[1e8, -math.inf, math.nan, 0.1], [math.inf, 0.0, -3, 2]]).t(),)

    check(compiled, program, make, dynamic, **EXACT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16])
def test_an_input_is_updated_through_its_expanded_view(on, dtype):
    def program(x, other):
        view, _ = torch.broadcast_tensors(x[:, None], other)
        view[1:3].zero_()
        return view.clone()

    check(compiled, program, lambda: (on.whole(5, dtype=dtype), on.randn(7)), **EXACT)
    with torch.inference_mode():
        check(compiled, program, lambda: (on.whole(5, dtype=dtype), on.randn(7)), **EXACT)


def test_gradients_pass_an_update_through_an_expanded_view(on):
    def program(x, w):
        view = (x * 2).expand(3, 4)
        view[1, ::2].mul_(3)
        return view * w

    check_gradients(compiled, program, lambda: (on.whole(4), on.whole(3, 4)))


def test_overlapping_windows_keep_what_was_written_to_one_of_them(on):
    def program(x):
        base = x * 2
        base.as_strided((3, 2), (1, 1))[1].add_(1)
        return base

    check(compiled, program, lambda: (on.whole(4),), **EXACT)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_through_an_expanded_view_of_a_slice_leaves_the_rest_alone(on, update, dynamic):
    def program(x):
        view = x.expand(3, *x.shape)
        update(view)
        return view * 2

    run = compiled(program, dynamic=dynamic)
    for start in (1, 2):
        memory = on.whole(4, 12)
        expected = memory.clone()
        same(run(memory[1:3, start:10:2][:, :4]), program(expected[1:3, start:10:2][:, :4]), **EXACT)
        same(memory, expected, **EXACT)


def test_an_update_through_an_expanded_view_under_vmap(on):
    def row(x):
        base = x * 2
        base.expand(3, 4)[1, ::2].fill_(1)
        return base

    check(compiled, lambda x: torch.vmap(row)(x), lambda: (on.whole(5, 4) + 1e8,), **EXACT)


def test_an_input_that_is_itself_expanded_is_refused_untouched():
    x = torch.zeros(4).expand(3, 4)
    with pytest.raises(Exception, match=r"test_overlaps.py:\d+ updates a tensor that was expanded"):
        compiled(lambda x: x[0].fill_(1) * 2)(x)
    assert not x.any()


def test_an_expanded_input_may_be_read_by_ops_that_are_named_like_updates(on):
    def program(mask, other):
        return (mask & other) | mask[:].unsqueeze_(0), other.logical_xor_(mask)

    check(
        compiled, program, lambda: (on.whole(4, dtype=torch.bool).expand(3, 4), on.whole(3, 4) > 0), **EXACT
    )
