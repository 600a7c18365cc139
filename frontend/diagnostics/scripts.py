"""A graph of ATen ops as a Python script that stands alone."""

import re
from functools import reduce
from typing import Any

import torch
from torch import fx

from stepwell.frontend.locations import source_of
from stepwell.internals.operators import operator_name
from stepwell.internals.symbols import SymbolicNumber, traced_value

_HEADER = """import math
import operator
from math import inf, nan
from pathlib import Path

import torch
from torch import device
"""


def script_of(graph: fx.GraphModule, inputs_file: str | None, ending: str) -> str:
    """Defines `program` and `inputs`. These are read from a file beside the script, or else are zeros."""
    parameters = [node for node in graph.graph.nodes if node.op in ("placeholder", "get_attr")]
    lines = [f"def program({', '.join(node.name for node in parameters)}):"]
    for node in graph.graph.nodes:
        if node.op == "call_function":
            source = re.sub(r"\s", " ", source_of(node))
            comment = f"  # {source}" if source else ""
            lines.append(f"    {node.name} = {_call(node)}{comment}")
        elif node.op == "output":
            lines.append(f"    return {node.args[0]!r}")
    if inputs_file:
        inputs = f"inputs = torch.load(Path(__file__).with_name({inputs_file!r}))"
    else:
        examples = (
            reduce(getattr, node.target.split("."), graph) if node.op == "get_attr" else node.meta.get("val")
            for node in parameters
        )
        inputs = "".join(["inputs = [\n", *(f"    {_zeros_like(each)},\n" for each in examples), "]"])
    return "\n\n".join([_HEADER, "\n".join(lines) + "\n", inputs, ending]) + "\n"


def _call(node: fx.Node) -> str:
    target: Any = node.target
    module = getattr(target, "__module__", "").lstrip("_")
    name = f"torch.ops.{path}" if (path := operator_name(target)) else f"{module}.{target.__name__}"
    return f"{name}({', '.join([*map(repr, node.args), *(f'{k}={v!r}' for k, v in node.kwargs.items())])})"


def _number(number: Any) -> Any:
    """A size that depends on data has no traced value."""
    return (traced_value(number) or 2) if isinstance(number, SymbolicNumber) else number  # type: ignore[arg-type]


def _zeros_like(example: Any) -> str:
    if isinstance(example, torch.Tensor) and example.layout is torch.strided:
        shape, strides = ([_number(n) for n in part] for part in (example.shape, example.stride()))
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        zeros = f"torch.zeros({span}, dtype={example.dtype}, device={str(example.device)!r})"
        return f"{zeros}.as_strided({shape}, {strides})"
    return repr(_number(example)) if isinstance(example, SymbolicNumber | int | float) else "None"
