"""The accuracy rule: against a float64 run, err at most twice as much as eager does, or by a few ulps."""

from dataclasses import dataclass
from typing import Self

import torch

EAGER_FACTOR = 2
ULPS = 4


def distance(got: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest difference between elements that are finite in both."""
    differences = (got.double() - exact.double()).abs().nan_to_num(0.0, 0.0)
    return float(differences.max()) if differences.numel() else 0.0


def magnitude(tensor: torch.Tensor) -> float:
    """The largest finite absolute value."""
    return distance(tensor, tensor.new_zeros(()))


def same_special_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether NaN and each infinity are in the same places."""
    return all(
        torch.equal(test(first), test(second)) for test in (torch.isnan, torch.isposinf, torch.isneginf)
    )


def allowed_error(eager: torch.Tensor, exact: torch.Tensor) -> float:
    """Ulps are those of the largest element, since a small one may be the difference of two large ones."""
    return max(EAGER_FACTOR * distance(eager, exact), ULPS * torch.finfo(eager.dtype).eps * magnitude(exact))


@dataclass(frozen=True)
class Accuracy:
    """How far a result and eager's are from the float64 one."""

    error: float
    eager_error: float
    holds: bool

    @classmethod
    def of(cls, got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> Self:
        error = distance(got, exact)
        alike = got.dtype == eager.dtype and same_special_values(got, eager)
        return cls(error, distance(eager, exact), alike and error <= allowed_error(eager, exact))

    def __str__(self) -> str:
        verdict = "ok" if self.holds else "MISMATCH"
        return f"{verdict} (error {self.error:.1e}, eager's {self.eager_error:.1e})"
