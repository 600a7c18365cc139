"""A module's text at one moment, and the difference between two moments."""

import difflib
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from stepwell.dialects.core.function import Function
from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import lines_of

CONTEXT = 2
_VALUE = re.compile(r"%\d+")


@dataclass(frozen=True)
class Snapshot:
    functions: dict[str, list[str]] = field(default_factory=dict)
    """The lines of each top-level op, by its label."""
    keys: list[int] = field(default_factory=list)
    """For each line, a number that it keeps for as long as its op and that op's operands stay the same."""


class Camera:
    """Takes snapshots of one module as it changes. Diffs by text alone would drown in renumbered values."""

    def __init__(self) -> None:
        self.latest = Snapshot()
        self._keys: dict[object, int] = {}
        self._new_keys = itertools.count()

    def take(self, module: Module) -> Snapshot:
        functions, keys = {}, dict[object, int]()
        for function in module:
            lines = lines_of(function)
            functions[label_of(function)] = [sys.intern(text) for text, _ in lines]
            open_ops: list[Op] = []
            for text, op in lines:
                identity = (op, _VALUE.sub("", text), *op.operands) if op else open_ops.pop()
                keys[identity] = self._keys.get(identity) or next(self._new_keys) + 1
                if op and op.has_region:
                    open_ops.append(op)
        self._keys, taken = keys, Snapshot(functions, list(keys.values()))
        if taken != self.latest:
            self.latest = taken
        return self.latest


def label_of(op: Op) -> str:
    return op.label if isinstance(op, Function) else f"{op.name} {id(op)}"


def hunks(before: Snapshot, after: Snapshot) -> Iterator[str]:
    if before is after:
        return
    old, new = (
        [(label, text) for label, lines in s.functions.items() for text in lines] for s in (before, after)
    )
    matcher = difflib.SequenceMatcher(None, before.keys, after.keys, autojunk=False)
    for group in matcher.get_grouped_opcodes(CONTEXT):
        kind, start, _, new_start, _ = next(change for change in group if change[0] != "equal")
        yield f"@@ {(new[new_start] if kind == 'insert' else old[start])[0]}"
        for kind, start, end, new_start, new_end in group:
            if kind != "equal":
                yield from (f"-{text}" for _, text in old[start:end])
            yield from (f"{' ' if kind == 'equal' else '+'}{text}" for _, text in new[new_start:new_end])
