"""The figures of a run, and their JSON file. Reading one needs no torch."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, get_type_hints

from stepwell.dialects.core.errors import StepwellError

FORMAT = 1
EAGER, INDUCTOR, STEPWELL = "eager", "inductor", "stepwell"
"""A compiler's label starts with one of these. A mode other than the usual one follows."""
_NOT_OURS = "is not a file from `stepwell bench --json`"

T = TypeVar("T")


class Compiler(NamedTuple):
    family: str
    mode: str
    """Empty for the usual one."""

    @property
    def label(self) -> str:
        return f"{self.family} {self.mode}".strip()


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, StepwellError) else f"{type(error).__name__}: {error}"


def _checked(record: type[T], given: dict[str, Any]) -> T:
    """A record from the fields in a file, each of which must have its declared type."""
    made, types = record(**given), get_type_hints(record)
    for name, value in given.items():
        if not isinstance(value, types[name] | int if isinstance(0.0, types[name]) else types[name]):
            raise TypeError(f"{name} is {value!r}")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"{name} is too large")
        if name in ("step_ms", "floor_ms") and value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}")
    return made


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
    fallbacks: str | None = None
    """The ops that Stepwell left to ATen."""

    @property
    def passed(self) -> bool:
        return not self.failure and bool(self.accurate)


@dataclass
class KernelFigures:
    name: str
    launches: int
    ms: float | None
    floor_ms: float | None
    bytes: int
    flops: int
    registers: int | None
    spills: int | None
    operators: str
    schedule: str


@dataclass
class BlockFigures:
    """What a block has beyond each compiler's figures."""

    bytes: int = 0
    flops: int = 0
    """Both are the least that a step needs."""
    floor_ms: float | None = None
    kernels: list[KernelFigures] = field(default_factory=list)
    kernels_failure: str | None = None

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        figures = _checked(cls, {name: value for name, value in given.items() if name != "kernels"})
        figures.kernels = [_checked(KernelFigures, each) for each in given.get("kernels", ())]
        return figures


@dataclass
class Measurement:
    description: str = ""
    compilers: dict[str, Figures] = field(default_factory=dict)
    block: BlockFigures | None = None
    """None for a workload."""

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
                    {label: _checked(Figures, figures) for label, figures in each["compilers"].items()},
                    BlockFigures.checked(each["block"]) if each.get("block") else None,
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
