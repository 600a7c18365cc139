"""Correct programs on which one input often fails the quick check, and which hold when judged again."""

from functools import cache

import pytest
import torch
from support.backends import compiled

from stepwell.accuracy import Sample, in_float64, judge_each
from stepwell.testing.extended import extended_precision
from stepwell.testing.programs import Input, Program

ATTENTION = "F.scaled_dot_product_attention"


def program(expression, *shapes, dtype=torch.float32, layout="contiguous", gradients=True):
    inputs = tuple(Input(shape, dtype, layout, "fine") for shape in shapes)
    return Program(
        inputs, (f"v0 = {expression}",), ("v0",), by=tuple(range(len(shapes))) if gradients else ()
    )


PROGRAMS = {
    "float64 attention": program(
        f"F.linear({ATTENTION}(x0, x1, x2), x3).tanh()",
        *[(1, 2, 7, 64), (1, 2, 2, 64), (1, 2, 2, 64), (2, 64)],
        dtype=torch.float64,
    ),
    "causal attention": program(f"{ATTENTION}(x0, x1, x2, is_causal=True)", *[(1, 2, 3, 5)] * 3),
    "two keys with a bias": program(f"{ATTENTION}(x0, x1, x2, x3)", *[(2, 1, 2, 16)] * 3, (1, 2)),
    "two layers": program(
        "F.linear(F.layer_norm(F.linear(x0, x1).softmax(1), (8,)), x2)", (5, 36), (8, 36), (8, 8)
    ),
    "thin layer": program("F.linear(x0, x1).clamp(0, 2)", (2, 130), (3, 130), gradients=False),
    "norm of two": program("F.layer_norm(x0 @ x1, (2,))", (5, 72), (72, 2)),
    "equal elements": program("x0.contiguous().sum()", (70_000,), layout="expanded", gradients=False),
    "centred sum": program("(x0 - x0.mean()).sum()", (16, 16), gradients=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_holds_whichever_input_comes_first(name):
    subject = PROGRAMS[name]
    run = compiled(subject.function())

    @cache
    def draw(seed):
        with extended_precision():
            exact = subject.observe(subject.function(torch.float64), in_float64(subject.arguments(seed)))
        got, eager = subject.observe(run, subject.arguments(seed)), subject.run(seed)
        return {name: Sample(got[name], eager[name], exact[name]) for name in got}

    for first in range(200):
        verdicts = judge_each(lambda number, first=first: draw(first + number))
        assert not {name: each.problem for name, each in verdicts.items() if not each.holds}, first
