"""Text tests of passes, in the manner of LLVM's FileCheck.

A `.sw` file names its passes on a `# PASS:` line, and says what the result must look like:

    # CHECK: text         some later line contains the text
    # CHECK-NEXT: text    the very next line does
    # CHECK-NOT: text     no line does, between the neighbouring matches
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.tokens import LINE_BREAK

_DIRECTIVE = re.compile(r"\s*#\s*(PASS|CHECK(?:-\w+)?):(.*)")
_KINDS = ("PASS", "CHECK", "CHECK-NEXT", "CHECK-NOT")


class CheckFailed(StepwellError, AssertionError):
    pass


class _Directive(NamedTuple):
    kind: str
    text: str
    location: str


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _directives(text: str, file: str) -> Iterator[_Directive]:
    for number, line in enumerate(LINE_BREAK.split(text), 1):
        if found := _DIRECTIVE.match(line):
            directive = _Directive(found[1], _spaced(found[2]), f"{file}:{number}:{found.start(1) + 1}")
            if directive.kind not in _KINDS or not directive.text:
                raise StepwellError(
                    f"{directive.location}: write one of {', '.join(_KINDS)}, a colon and some text"
                )
            yield directive


def named_passes(text: str, file: str) -> list[str]:
    lines = (each.text for each in _directives(text, file) if each.kind == "PASS")
    return [name for line in lines for name in line.replace(",", " ").split()]


def check_output(text: str, output: str, file: str) -> None:
    checks = [each for each in _directives(text, file) if each.kind != "PASS"]
    if not checks:
        raise StepwellError(f"{file}: there is no `# CHECK:` line")
    lines, position, banned = list(map(_spaced, output.splitlines())), 0, list[_Directive]()

    def fail(check: _Directive, problem: str) -> None:
        raise CheckFailed(
            f"{check.location}: {check.kind}: `{check.text}` {problem} of the output:\n{output}"
        )

    def forbid_up_to(end: int) -> None:
        for check in banned:
            for line_index in range(position, end):
                if check.text in lines[line_index]:
                    fail(check, f"is on line {line_index + 1}")
        banned.clear()

    for check in checks:
        if check.kind == "CHECK-NOT":
            banned.append(check)
            continue
        is_next = check.kind == "CHECK-NEXT"
        candidates = range(len(lines))[position : position + 1 if is_next else None]
        if (
            found := next((line_index for line_index in candidates if check.text in lines[line_index]), -1)
        ) < 0:
            fail(
                check,
                f"is not on line {position + 1}" if is_next else f"is on no line from {position + 1} on",
            )
        forbid_up_to(found)
        position = found + 1
    forbid_up_to(len(lines))
