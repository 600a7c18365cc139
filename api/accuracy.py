"""The accuracy rule: against float64, our errors are no worse than eager's in general.

Two correct programs round differently, so one input cannot show that. A quick check bounds the largest error
on the first input, and a near miss is judged again by the root-mean-square error over many more.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from stepwell.dialects.core.arrays import span_of

Name = TypeVar("Name")

EAGER_FACTOR, ULPS = 2, 4
"""The quick check's bound on the largest error."""
BIAS_ULPS = 2
"""Four ulps of the largest element can hide an error in every element, such as a 16-bit accumulator's."""
NEAR_MISS = 8
RMS_EAGER_FACTOR, RMS_ULPS = 1.5, 1
REDRAWS, MOST_REDRAWS = 32, 512
FEW_ELEMENTS = 16
"""With fewer, eager can be all but exact by luck, so one input does not tell how far a miss is."""


class Sample(NamedTuple):
    """One result for one input."""

    got: Tensor
    eager: Tensor
    exact: Tensor
    """Eager's, computed with more digits."""


@dataclass(frozen=True)
class Accuracy:
    error: float
    eager_error: float
    """Both are the largest on the first input."""
    problem: str = ""
    """How the result breaks the rule, in words that follow its name."""
    draws: int = 1
    """How many inputs the verdict took."""

    @property
    def holds(self) -> bool:
        return not self.problem

    def __str__(self) -> str:
        verdict = "ok" if self.holds else "MISMATCH"
        over = f" over {self.draws} inputs" if self.draws > 1 else ""
        return f"{verdict}{over} (error {self.error:.1e}, eager's {self.eager_error:.1e})"


def _differences(got: Tensor, exact: Tensor) -> Tensor:
    """Zero where either is not finite."""
    return (got.detach().double() - exact.detach().double()).abs().nan_to_num(0.0, 0.0)


def distance(got: Tensor, exact: Tensor) -> float:
    """The largest difference between elements that are finite in both."""
    differences = _differences(got, exact)
    return float(differences.max()) if differences.numel() else 0.0


def magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return distance(tensor, tensor.new_zeros(()))


def same_special_values(first: Tensor, second: Tensor) -> bool:
    """Whether NaN and each infinity are in the same places."""
    first, second = (x.float() if x.itemsize == 1 else x for x in (first, second))  # float8 has no isinf.
    return all(
        torch.equal(test(first), test(second)) for test in (torch.isnan, torch.isposinf, torch.isneginf)
    )


def _norm(got: Tensor, exact: Tensor) -> float:
    """Of the differences. They are scaled first, as their squares could overflow."""
    largest = distance(got, exact)
    return largest * float((_differences(got, exact) / largest).norm()) if largest else 0.0


def _mismatch(sample: Sample) -> str:
    """What no rounding explains."""
    got, eager, exact = sample
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"is {got.dtype}{list(got.shape)}, and eager's is {eager.dtype}{list(eager.shape)}"
    if not eager.is_floating_point():
        wrong = int((got != eager).sum())
        return f"differs from eager's in {wrong} of {eager.numel()} elements" if wrong else ""
    if same_special_values(got, eager):
        return ""
    excuse = ", but where the exact result has them" if same_special_values(got, exact) else ""
    return f"has NaN or inf in other places than eager's{excuse}"


class _Evidence:
    """What the inputs so far say about one result. `verdict` is None while more are needed."""

    def __init__(self, first: Sample, precision: torch.dtype | None) -> None:
        got, eager, exact = first
        self.verdict: Accuracy | None = None
        self.draws = 1
        self.error = distance(got, exact) if got.shape == exact.shape else math.inf
        self.eager_error = distance(eager, exact)
        if (problem := _mismatch(first)) or not eager.is_floating_point():
            self._conclude(problem)
            return
        self.ulp = torch.finfo(precision or eager.dtype).eps
        self.bound = self._bound(first)
        self.is_small = eager.numel() < FEW_ELEMENTS
        self.norms = [self._norms(first)]
        ours, eagers, results = self.norms[0]
        is_biased = not self.is_small and ours > max(EAGER_FACTOR * eagers, BIAS_ULPS * self.ulp * results)
        if self.error <= self.bound and not is_biased:
            self._conclude("")
        elif not self.is_small and (problem := self._far_miss()):
            self._conclude(problem)

    def add(self, sample: Sample) -> None:
        self.draws += 1
        # Where eager itself overflows, and the exact run does not, so may or may not we.
        if (problem := _mismatch(sample)) and same_special_values(sample.eager, sample.exact):
            return self._conclude(f"{problem} on input {self.draws - 1}")
        self.norms.append(self._norms(sample))
        self.bound = max(self.bound, self._bound(sample))
        if self.draws <= REDRAWS:
            return None
        if problem := self._far_miss():
            return self._conclude(problem)
        excess = self._excess(*(math.hypot(*each) for each in zip(*self.norms, strict=True)))
        if excess <= 1:
            return self._conclude("")
        # A few ill-conditioned inputs can outweigh the rest. While a fair share hold, more are drawn.
        holding = sum(1 for each in self.norms if self._excess(*each) <= 1)
        if 4 * holding < self.draws or self.draws > MOST_REDRAWS:
            self._conclude(
                f"has an error of {self.error:.3g}, and over {self.draws} inputs "
                f"a root-mean-square error of {excess:.3g} times what is allowed"
            )
        return None

    def _bound(self, sample: Sample) -> float:
        """Ulps are those of the largest element, as a small one may be the difference of two large ones."""
        _, eager, exact = sample
        return max(EAGER_FACTOR * distance(eager, exact), ULPS * self.ulp * magnitude(exact))

    def _far_miss(self) -> str:
        if self.error <= NEAR_MISS * self.bound:
            return ""
        return f"has an error of {self.error:.3g}, and {self.bound:.3g} is allowed"

    @staticmethod
    def _norms(sample: Sample) -> tuple[float, float, float]:
        """All three count the same elements, so their ratios are those of the root mean squares."""
        got, eager, exact = sample
        return _norm(got, exact), _norm(eager, exact), _norm(exact, exact.new_zeros(()))

    def _excess(self, ours: float, eagers: float, results: float) -> float:
        allowed = max(RMS_EAGER_FACTOR * eagers, RMS_ULPS * self.ulp * results)
        if not ours:
            return 0.0
        return ours / allowed if allowed else math.inf

    def _conclude(self, problem: str) -> None:
        self.verdict = Accuracy(self.error, self.eager_error, problem, self.draws)


def judge_each(
    draw: Callable[[int], Mapping[Name, Sample]], precision: torch.dtype | None = None
) -> dict[Name, Accuracy]:
    """`draw(0)` gives the results for the input in question, and `draw(n)` those for others of its kind.

    Ulps are those of `precision`, which by default is each result's dtype.
    """
    evidence = {name: _Evidence(sample, precision) for name, sample in draw(0).items()}
    number = 0
    while undecided := [name for name, each in evidence.items() if not each.verdict]:
        number += 1
        samples = draw(number)
        for name in undecided:
            evidence[name].add(samples[name])
    return {name: each.verdict for name, each in evidence.items() if each.verdict}


def judge(draw: Callable[[int], Sample], precision: torch.dtype | None = None) -> Accuracy:
    """`judge_each` for a lone result."""
    return judge_each(lambda number: {0: draw(number)}, precision)[0]


def perturbed(inputs: Any, number: int) -> Any:
    """Another input of the same kind, where only one is at hand. Number 0 is that one itself.

    Float tensors, also in lists, tuples and dicts, are copied with their strides. Each element moves a little
    towards zero, which changes every rounding and overflows nothing. Whole numbers, as in a mask, stay.
    """
    random = torch.Generator().manual_seed(number)

    def moved(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.layout is torch.strided):
            return x
        start = int(x.storage_offset()) if x.numel() else 0
        memory = x.detach().as_strided([start + span_of(x)], [1], 0).double()
        shares = torch.rand(memory.shape, generator=random, dtype=torch.float64, device="cpu").to(x.device)
        reach = max(2**-10, 2 * torch.finfo(x.dtype).eps)
        memory = torch.where(memory == memory.round(), memory, memory * (1 - reach * shares))
        return memory.to(x.dtype).as_strided(x.shape, x.stride(), start).requires_grad_(x.requires_grad)

    return map_aggregate(inputs, moved) if number else inputs


def in_float64(inputs: Any) -> Any:
    """The same values, for the exact run."""

    def widened(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return x

    return map_aggregate(inputs, widened)
