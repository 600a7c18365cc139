"""Compiled optimizer steps."""

import pytest
import torch
from support.backends import compiled
from support.eager import same, seeded
from torch import nn, optim

from stepwell.cli.counting import CountingCompiler

SHAPES = [(5, 7), (7,), (3, 2, 4), (7,)]
OPTIMIZERS = {
    "adamw": optim.AdamW,
    "adamw_foreach": lambda parameters, lr: optim.AdamW(parameters, lr.item(), foreach=True),
    "sgd": lambda parameters, lr: optim.SGD(parameters, lr.item(), momentum=0.9, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_eagers_in_a_few_kernels(on, name):
    """A learning rate that is a tensor changes without recompiling."""

    def fit(wrap):
        parameters = seeded(lambda: [nn.Parameter(on.randn(*shape)) for shape in SHAPES])
        optimizer = OPTIMIZERS[name](parameters, lr=on.tensor(0.1))
        step, rate = wrap(optimizer.step), optimizer.param_groups[0]["lr"]
        for count in range(4):
            for parameter in parameters:
                parameter.grad = on.randn(*parameter.shape)
            with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
                launches = compile.launches_of(step)
            rate *= 0.7
        return parameters, launches

    torch.compiler.reset()
    compile = CountingCompiler()
    (got, launches), (want, _) = fit(compile), fit(lambda step: step)
    same(got, want)
    assert 0 < launches <= len(SHAPES)


def test_lists_with_numbers_tensors_and_lists(on):
    def step(xs, ys):
        torch._foreach_mul_(xs, [2, 3])
        torch._foreach_add_(xs, ys, alpha=0.5)
        torch._foreach_addcdiv_(xs, ys, torch._foreach_maximum(ys, 1), [0.5, 2])
        norm = nn.utils.get_total_norm(xs, foreach=True)
        return *torch._foreach_div(xs, norm), *torch._foreach_pow(2.0, ys), *torch._foreach_lerp(xs, ys, 0.3)

    def make():
        return [[on.whole(3), on.whole(2, 2, dtype=torch.float64)] for _ in range(2)]

    same(compiled(step, fullgraph=True)(*seeded(make)), step(*seeded(make)))
