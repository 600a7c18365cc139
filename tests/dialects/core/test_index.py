"""Index expressions fold, and folding never changes a value."""

import gc
import operator
import weakref

from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell.dialects.core import index
from stepwell.dialects.core.index import Symbol, evaluate, highest, is_less, lowest, recombine, upper_bound
from stepwell.dialects.core.types import DType, Tensor, unflatten

m, n = Symbol("m", low=1), Symbol("n", low=2)
i, j, k = Symbol("i", m), Symbol("j", n + 1), Symbol("k", 8)

FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
divisors = st.sampled_from([1, 2, 3, 8, 16, 24, -4, m, n, n + 1, 8 * n, m * n])
trees = st.recursive(
    st.sampled_from([i, j, k, m, n]) | st.integers(-9, 24),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["*", "//", "%"]), tree, divisors)
    ),
    max_leaves=8,
)


@st.composite
def points(draw):
    point = {m: draw(st.integers(1, 9)), n: draw(st.integers(2, 9))}
    return point | {axis: draw(st.integers(0, evaluate(axis.size, point) - 1)) for axis in (i, j, k)}


def build(tree):
    if not isinstance(tree, tuple):
        return tree
    return (FUNCTIONS | {"min": index.minimum, "max": index.maximum})[tree[0]](*map(build, tree[1:]))


def compute(tree, point):
    if not isinstance(tree, tuple):
        return evaluate(tree, point)
    return (FUNCTIONS | {"min": min, "max": max})[tree[0]](*(compute(part, point) for part in tree[1:]))


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(trees, trees, points())
def test_folding_and_ranges_agree_with_ints(tree, other, point):
    expression, value = build(tree), compute(tree, point)
    assert evaluate(expression, point) == evaluate(recombine(expression), point) == value
    assert lowest(expression) <= value <= highest(expression)
    assert (bound := upper_bound(expression)) is None or value <= evaluate(bound, point)
    assert not is_less(expression, build(other)) or value < compute(other, point)


def test_a_middle_digit_recombines():
    column = Symbol("column", 5120)
    flat = 5120 * k + column
    assert recombine(4096 * (flat // 4096) + 64 * (flat % 4096 // 64) + flat % 64) is flat


def test_equal_expressions_are_one_object():
    assert (i + k) * 2 - k is k + 2 * i


def test_an_expression_that_nothing_uses_is_freed():
    axis = Symbol("passing", 1234)
    expression = index.total((axis, k, 1))
    references = weakref.ref(axis), weakref.ref(expression)
    del axis, expression
    gc.collect()
    assert not any(reference() for reference in references)


def test_digits_come_apart_with_symbolic_sizes():
    flat = i * (n + 1) + j
    assert (flat // (n + 1), flat % (n + 1)) == (i, j)
    assert (64 * i + k) // 128 is i // 2
    assert (pair := Symbol("pair", 2 * n)) // n % 2 is pair // n


def test_digits_go_back_together():
    flat = Symbol("flat", 12 * m * n)
    assert Tensor(DType.F16, (m, n, 12)).contiguous().offset(unflatten(flat, (m, n, 12))) is flat
