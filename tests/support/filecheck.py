"""Text tests of passes, in the manner of LLVM's FileCheck.

A `.sw` file names its passes on a `# PASS:` line, and says what the result must look like:

    # CHECK: text         some later line contains the text
    # CHECK-NEXT: text    the very next line does
    # CHECK-NOT: text     no line does, between the neighbouring matches
"""

import re

from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.verifier import verify

_DIRECTIVE = re.compile(r"^\s*# (PASS|CHECK|CHECK-NEXT|CHECK-NOT): *(.*?)\s*$", re.MULTILINE)


def run_passes(text, manager):
    """The module after the passes that its text names."""
    module = parse_module(text)
    names = [name for kind, rest in _DIRECTIVE.findall(text) if kind == "PASS" for name in rest.split(", ")]
    assert names, "the file has no `# PASS:` line"
    for name in names:
        manager.passes[name].run(module)
        verify(module)
    return module


def check_output(text, output):
    checks = [(kind, wanted) for kind, wanted in _DIRECTIVE.findall(text) if kind != "PASS"]
    assert checks, "the file has no `# CHECK:` line"
    lines, position, banned = [*output.splitlines(), "<end>"], 0, []
    for kind, wanted in [*checks, ("CHECK", "<end>")]:
        if kind == "CHECK-NOT":
            banned.append(wanted)
            continue
        places = range(position, position + 1 if kind == "CHECK-NEXT" else len(lines))
        found = next((place for place in places if wanted in lines[place]), None)
        assert found is not None, f"{kind}: `{wanted}` is missing after line {position} of\n{output}"
        for unwanted in banned:
            assert all(unwanted not in line for line in lines[position:found]), (
                f"`{unwanted}` is in\n{output}"
            )
        position, banned = found + 1, []
