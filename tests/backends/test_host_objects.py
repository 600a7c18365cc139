"""Native code that handles Python's objects. It needs no torch, so any release of Python can run this."""

import gc
import sys
import weakref

import pytest

from stepwell.backends.host.objects import PythonFunction
from stepwell.backends.llvm.code import I64


class Thing:
    pass


def stepping(step):
    """`f(things, n)`, which takes every kind of step, and calls `step` in the middle of them."""
    f = PythonFunction(2)
    things, n = f.arguments
    f.spread(things, parts := [f.new_slot(), f.new_slot()])
    made = f.apply(Thing)
    with f.code.when(f.truth(n)):
        f.apply(step, f.gather([*parts, made]))
    f.drop([made])
    f.give([f.gather_list(parts), f.box(f.code.udiv(I64(12), f.unbox(n)))])
    return f.loaded()


def failing(things):
    raise KeyError("from a step")


@pytest.mark.parametrize(
    ("step", "count", "n", "error"),
    [(len, 2, 4, None), (failing, 2, 4, KeyError), (len, 3, 4, TypeError), (len, 2, 1 << 70, OverflowError)],
    ids=["no error", "a step raises", "too many items", "an int is too large"],
)
def test_a_call_keeps_no_reference(step, count, n, error):
    made = []
    run = stepping(lambda things: made.append(weakref.ref(things[2])) or step(things))
    things = [Thing() for _ in range(count)]
    before = list(map(sys.getrefcount, (things, *things)))
    for _ in range(3):
        if error:
            with pytest.raises(error):
                run(things, n)
        else:
            assert run(things, n) == (things, 3)
    assert list(map(sys.getrefcount, (things, *things))) == before
    assert [reference() for reference in made] == [None] * 3 * (count == 2)


def test_a_wrong_number_of_arguments_is_an_error():
    with pytest.raises(TypeError):
        stepping(len)([])


def test_a_function_frees_its_constants_even_in_a_cycle():
    owner = Thing()
    owner.run = stepping(lambda things, owner=owner: None)
    assert owner.run([1, 2], 6) == ([1, 2], 2)
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None
