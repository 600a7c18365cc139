"""Random ops have eager's distributions, though not its stream."""

import math

import pytest
import torch
from support.backends import Interpreted, compiled
from support.eager import EXACT, same

import stepwell
from stepwell.dialects.host.interpreter import Caller
from stepwell.dialects.loop.ops import Stage

DRAWS = {
    "rand": torch.rand_like,
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "rand_double": lambda x: torch.rand_like(x, dtype=torch.float64),
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape, device=x.device),
    "randint_64_bits": lambda x: torch.randint(-(2**63), 2**63 - 1, x.shape, device=x.device),
    "randint_63_bits": lambda x: torch.randint_like(x, -(2**62), 2**62, dtype=torch.int64),
    "randint_62_bits": lambda x: torch.randint(3 * 2**61, x.shape, device=x.device),
    "randint_bytes": lambda x: torch.randint_like(x, 256, dtype=torch.uint8),
    "randint_bools": lambda x: torch.randint_like(x, 2, dtype=torch.bool),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x + 3, 0.5),
    "exponential": lambda x: x.clone().exponential_(2),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.5),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "multinomial": lambda x: torch.multinomial(x[:, None] + torch.arange(4, device=x.device), 1)[:, 0],
    "with_replacement": lambda x: torch.multinomial(torch.arange(4.0, device=x.device), x.shape[0], True),
    "rows_with_replacement": lambda x: torch.multinomial(
        x.view(4, -1).add(1).cumsum(1), 5000, True
    ).flatten(),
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


def test_randint_takes_symbolic_bounds_of_any_width(on):
    run = compiled(lambda low, high: torch.randint(low, high, [2000], device=on.device), dynamic=True)
    for low, high in (-5, 9), (-(2**63), 2**63 - 1), (-(2**62) - 7, 2**62 + 9), (2**63 - 4, 2**63 - 1):
        drawn = run(low, high).tolist()
        assert low <= min(drawn) <= low + (high - low) // 50
        assert high - 1 - (high - low) // 50 <= max(drawn) < high


@pytest.mark.parametrize(("low", "high"), [(-256, 257), (-1023, 1024), (300, 512)])
def test_rounding_to_a_float_stays_within_randints_range(on, low, high):
    drawn = compiled(lambda x: torch.randint_like(x, low, high))(on.randn(20_000).bfloat16())
    held = torch.arange(low, high).bfloat16().long()
    assert set(drawn.long().tolist()) == {n for n in held.tolist() if low <= n < high}


@pytest.mark.parametrize("dynamic", [False, True])
def test_randint_refuses_a_range_that_its_dtype_cannot_hold(dynamic):
    run = compiled(lambda high: torch.randint(high, [9], dtype=torch.uint8), "allow", dynamic=dynamic)
    with pytest.raises(RuntimeError, match="assertion" if dynamic else "out of bounds"):
        run(300)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float64, 1e-310), (torch.float64, 5e307), (torch.float32, 1e-44), (torch.float32, 1e38)],
)
def test_multinomial_takes_weights_of_any_magnitude(on, dtype, scale, replacement):
    torch.manual_seed(0)
    weights = (torch.tensor([0, 1, 0, 3, 0], dtype=dtype) * scale).repeat(4000, 1).to(on.device)
    drawn = compiled(lambda p: torch.multinomial(p, 2, replacement))(weights)
    assert drawn.unique().tolist() == [1, 3]
    assert abs((drawn[:, 0] == 3).double().mean() - 0.75) < 0.03


def test_the_smallest_weight_is_drawn_before_a_zero(on):
    weights = torch.tensor([0, 1e-300, 0, 1e300], dtype=torch.float64, device=on.device)
    assert compiled(lambda p: torch.multinomial(p, 2))(weights).tolist() == [3, 1]


def test_multinomial_with_replacement_takes_any_sizes(on):
    run = compiled(lambda p, count: torch.multinomial(p, count, True), fullgraph=True, dynamic=True)
    for length, count in (7, 300), (9000, 500):
        weights = on.tensor([0.0]).repeat(length)
        weights[[0, length // 2, -1]] = 1
        drawn = run(weights, count)
        assert (len(drawn), drawn.unique().tolist()) == (count, [0, length // 2, length - 1])


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_multinomial_with_replacement_is_not_quadratic(target):
    samples, categories = 10_000, 20_000
    report = stepwell.inspect(
        lambda p: torch.multinomial(p, samples, replacement=True), (torch.rand(categories),), target=target
    )
    stages = [op for op in stepwell.parse(report.ir("loop")).walk() if isinstance(op, Stage)]
    points = sum(math.prod(axis.size for axis in stage.declared) for stage in stages)
    assert samples <= points <= (samples + categories) * math.log2(categories)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_refuses_what_is_no_distribution(replacement):
    run = compiled(lambda p: torch.multinomial(p, 2, replacement))
    for row in [0.0, 0.0], [2.0, -1.0], [1.0, math.nan], [1.0, math.inf]:
        with pytest.raises(RuntimeError, match="assertion"):
            run(torch.tensor([[1.0, 1.0], row]))
