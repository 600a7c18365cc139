"""Where in the user's Python the ops of a graph come from."""

import os
import re

import torch
from torch import fx

from stepwell.dialects.core.origins import Source, coming_from
from stepwell.internals.operators import operator_name

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def source_of(node: fx.Node) -> str:
    """The innermost line that led to the node, outside torch itself if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return ":".join(frames[-1]) if frames else ""


def importing(node: fx.Node) -> coming_from:
    """For a `with` around the code that builds a node's ops."""
    file, _, line = source_of(node).rpartition(":")
    return coming_from(Source(file, int(line or 0), operator_name(node.target) or ""))
