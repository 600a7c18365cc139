"""The figures of a run, and their JSON file. Reading one needs no torch."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, get_type_hints

from stepwell.dialects.core.errors import StepwellError

FORMAT = 1
EAGER, INDUCTOR, STEPWELL = "eager", "inductor", "stepwell"
"""A compiler's label starts with one of these. A mode other than the usual one follows."""
_NOT_OURS = "is not a file from `stepwell bench --json`"


@dataclass
class Figures:
    """One workload under one compiler. None is what was not measured."""

    step_ms: float | None = None
    tokens_per_second: float | None = None
    first_call_s: float | None = None
    warm_first_call_s: float | None = None
    tracing_s: float | None = None
    """The part of the first call that Dynamo took, without the compiler."""
    warm_tracing_s: float | None = None
    kernels: int | None = None
    peak_bytes: int | None = None
    grown_bytes: int | None = None
    """How much more memory is held after the timed steps than before them."""
    error: float | None = None
    eager_error: float | None = None
    accurate: bool | None = None
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return not self.failure and bool(self.accurate)

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        figures = cls(**given)
        for name, kind in get_type_hints(cls).items():
            value = getattr(figures, name)
            if not isinstance(value, kind | int if isinstance(0.0, kind) else kind):
                raise TypeError(f"{name} is {value!r}")
            if isinstance(value, int) and abs(value) > sys.float_info.max:
                raise ValueError(f"{name} is too large")
        if figures.step_ms is not None and not 0 < figures.step_ms < math.inf:
            raise ValueError(f"step_ms is {figures.step_ms}")
        return figures


@dataclass
class Measurement:
    description: str = ""
    compilers: dict[str, Figures] = field(default_factory=dict)

    def of(self, family: str) -> dict[str, Figures]:
        return {label: figures for label, figures in self.compilers.items() if label.startswith(family)}

    def fastest(self, family: str) -> float | None:
        """In milliseconds. A wrong result does not count."""
        valid = (each for each in self.of(family).values() if family != STEPWELL or each.passed)
        return min((each.step_ms for each in valid if each.step_ms), default=None)


@dataclass
class Results:
    machine: str
    method: str
    workloads: dict[str, Measurement] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(
            each.passed for workload in self.workloads.values() for each in workload.of(STEPWELL).values()
        )

    def save(self, path: Path) -> None:
        try:
            path.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise StepwellError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise StepwellError(
                    f"{path} has format {stored['format']!r}, and this Stepwell reads format {FORMAT}"
                )
            workloads = {
                name: Measurement(
                    str(each["description"]),
                    {label: Figures.checked(figures) for label, figures in each["compilers"].items()},
                )
                for name, each in stored["workloads"].items()
            }
            return cls(str(stored["machine"]), str(stored["method"]), workloads)
        except OSError as error:
            raise StepwellError(f"cannot read {path}: {error.strerror}") from None
        except RecursionError:
            raise StepwellError(f"{path} {_NOT_OURS}: it is nested too deeply") from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise StepwellError(f"{path} {_NOT_OURS}: {problem}") from None

    def include(self, other: "Results") -> None:
        """A ratio counts only within one run, so a workload is replaced whole."""
        if other.machine != self.machine:
            raise StepwellError(
                f"figures from {self.machine} and from {other.machine} do not go in one table"
            )
        self.workloads |= other.workloads
        self.method = self.method if other.method in self.method else f"{self.method}, or {other.method}"
