"""Random ops have eager's distributions, though not its stream."""

import pytest
import torch
from support.backends import Interpreted, compiled
from support.eager import EXACT, same

from stepwell.dialects.host.calls import Caller

DRAWS = {
    "rand": torch.rand_like,
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "rand_double": lambda x: torch.rand_like(x, dtype=torch.float64),
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape, device=x.device),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x + 3, 0.5),
    "exponential": lambda x: x.clone().exponential_(2),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.5),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "multinomial": lambda x: torch.multinomial(x[:, None] + torch.arange(4, device=x.device), 1)[:, 0],
    "with_replacement": lambda x: torch.multinomial(torch.arange(4.0, device=x.device), x.shape[0], True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(on, name):
    """The Kolmogorov-Smirnov distance between two samples this large is below 0.02 in 999 of 1,000 runs."""
    torch.manual_seed(0)
    x = on.tensor([0.0]).repeat(20_000)
    got, want = compiled(DRAWS[name], fullgraph=True)(x), DRAWS[name](x)
    assert got.dtype is want.dtype
    got, want = got.double().sort().values, want.double().sort().values
    below = (torch.searchsorted(sample, want, right=True) for sample in (got, want))
    assert torch.sub(*below).abs().max() / len(x) < 0.02


def test_randperm_permutes(on):
    run = compiled(lambda x: x[torch.randperm(len(x), device=x.device)], fullgraph=True)
    x = on.tensor(range(50))
    first, second = run(x), run(x)
    same(first.sort().values, x)
    assert not torch.equal(first, second)


def test_bits_are_philox(monkeypatch):
    """The first element takes the seed's counter plus its op's stream, so this seed makes it zero."""
    monkeypatch.setattr(Caller, "__call__", lambda *_: [torch.tensor([0, -(1 << 44)])])
    drawn = Interpreted()(lambda: torch.rand(1, dtype=torch.float64), fullgraph=True)()
    zero_counter_and_key = 0xFF1DAE59_6CD10DF2
    same(drawn, torch.tensor([zero_counter_and_key % 2**53 / 2**53], dtype=torch.float64), **EXACT)
