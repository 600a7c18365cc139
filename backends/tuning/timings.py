"""The times of memory-bound kernels under their schedules, as a file with a line of JSON for each kernel."""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.parser import Parser, parse_module
from stepwell.dialects.core.printer import print_attribute, print_ops
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.schedule import Schedule

FORMAT = 1


class Trial(NamedTuple):
    schedule: Schedule
    microseconds: float
    registers: int


class Timed(NamedTuple):
    kernel: Kernel
    trials: list[Trial]


def append(path: Path, timings: Iterable[Timed]) -> None:
    with lzma.open(path, "at") as file:
        for kernel, trials in timings:
            rows = [(print_attribute(s), round(time, 2), registers) for s, time, registers in trials]
            print(json.dumps({"format": FORMAT, "kernel": print_ops([kernel]), "trials": rows}), file=file)


def read(path: Path) -> list[Timed]:
    try:
        with lzma.open(path, "rt") as file:
            return [_parsed(line) for line in file]
    except (OSError, EOFError, lzma.LZMAError, ValueError, KeyError, TypeError, IRError) as error:
        raise StepwellError(f"cannot read timings from {path}: {error}") from error


def _parsed(line: str) -> Timed:
    fields = json.loads(line)
    if fields["format"] != FORMAT:
        raise ValueError(f"they have format {fields['format']}, and this version reads {FORMAT}")
    (kernel,) = parse_module(fields["kernel"]).find(Kernel)
    trials = [Trial(Parser(text).attribute(Schedule), *figures) for text, *figures in fields["trials"]]
    return Timed(kernel, trials)
