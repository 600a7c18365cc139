"""Where in the user's Python the ops of a graph come from."""

import os
import re
from functools import lru_cache

import torch
from torch import fx

from stepwell.dialects.core.origins import Source, coming_from
from stepwell.internals.operators import operator_name

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@lru_cache(maxsize=1024)
def _stack(trace: str) -> tuple[Source, ...]:
    """Innermost first, and without torch's own lines if there are others."""
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames[-1:]
    return tuple(Source(file, int(line)) for file, line in reversed(frames))


def source_of(node: fx.Node) -> str:
    """The innermost line that led to the node."""
    stack = _stack(node.meta.get("stack_trace") or "")
    return stack[0].location if stack else ""


def importing(node: fx.Node) -> coming_from:
    """For a `with` around the code that builds a node's ops."""
    own, *callers = _stack(node.meta.get("stack_trace") or "") or [Source("", 0)]
    return coming_from(Source(own.file, own.line, operator_name(node.target) or "", tuple(callers)))
