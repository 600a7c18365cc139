"""A kernel's code for people to read: each line, with the line of the kernel's IR that it came from.

Worker processes import this file, so it must not import torch.
"""

import re
from typing import NamedTuple

from stepwell.backends.cpu import emit as cpu
from stepwell.backends.cuda import emit as cuda
from stepwell.backends.cuda import toolchain
from stepwell.backends.cuda.resources import Resources, can_assemble, resources_of
from stepwell.backends.llvm.lines import line_tables
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.printer import as_file
from stepwell.dialects.targets.gpu import GPUS
from stepwell.dialects.tile.ops import Kernel

Lines = list[tuple[str, int | None]]

_FIRST_LINE = as_file([""]).count("\n")
_PTX_LOCATION = re.compile(r"\t\.loc\t\d+ (\d+)")
_PTX_TABLE = re.compile(r"\$L__(func_begin|func_end|tmp)\d+:|\t\.file\t|\t\.section\t\.debug")
_LLVM_LOCATION = re.compile(r"^!(\d+) = !DILocation\(line: (\d+)", re.MULTILINE)
_LLVM_USE = re.compile(r",? !dbg !(\d+)")


class Listing(NamedTuple):
    llvm: Lines
    ptx: Lines
    resources: Resources | None


def _numbered(line: str | None) -> int | None:
    return int(line) - _FIRST_LINE if line and int(line) else None


def _ptx_lines(located: str) -> Lines:
    lines: Lines = []
    number = None
    for text in located.splitlines():
        if location := _PTX_LOCATION.match(text):
            number = _numbered(location[1])
        elif not _PTX_TABLE.match(text):
            number = None if text == "}" else number
            lines.append((text, number if text.startswith("\t") else None))
    return lines


def _llvm_lines(plain: str, located: str) -> Lines:
    """The two texts have the same instructions on the same lines. Their metadata comes last."""
    numbers = dict(_LLVM_LOCATION.findall(located))
    uses = (_LLVM_USE.search(text) for text in located.splitlines())
    pairs = zip(plain.splitlines(), uses, strict=False)
    return [(text, _numbered(numbers.get(use[1])) if use else None) for text, use in pairs]


def listing_of(text: str) -> Listing:
    """From the text of one tile kernel that is ready to be emitted."""
    (kernel,) = parse_module(as_file([text]), "kernel").find(Kernel)
    target = kernel.schedule.target
    emit = (cpu if target == "cpu" else cuda).emit_kernel
    with line_tables():
        located = str(emit(kernel))
    llvm = _llvm_lines(str(emit(kernel)), located)
    if target == "cpu":
        return Listing(llvm, [], None)
    ptx = toolchain.to_ptx(located, GPUS[target])
    return Listing(llvm, _ptx_lines(ptx), resources_of(ptx, GPUS[target]) if can_assemble() else None)
