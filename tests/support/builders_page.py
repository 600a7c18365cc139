"""Builds docs/builders.md from the signatures and docstrings of the builders' methods."""

import inspect
import re

from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.scalar.functions import FUNCTIONS
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.frontend.aten.builder import OpBuilder

INTRODUCTION = """# Builder reference

Generated from the builders' methods, by `STEPWELL_TEST_UPDATE=1 pytest tests/api/test_docs.py`.
[Writing and testing a pass](extending.md) shows them in use.

A `Value` is the result of an op. An `Index` is an int or a symbolic size, such as an entry of `x.shape`.
An `Operand` is a value or any number. `DType` and `Combiner` are in `stepwell.extend`: `extend.DType.F32`,
`extend.Combiner.MAX`. A negative dimension counts from the end.
"""
BUILDERS = [
    (
        ScalarBuilder,
        "Any builder",
        "Every rewrite and lowering has these.",
        "apply cast widen constant create",
    ),
    (
        GraphBuilder,
        "On tensors",
        "A rewrite of the graph level and a lowering also have these.",
        "apply broadcast reshape unsqueeze transpose swap slice select flip pad concat reduce sum matmul",
    ),
    (OpBuilder, "In a lowering", "", "dtype shape full iota add sub mul div less equal where is_nan"),
]


def entry(builder, name):
    member = getattr(builder, name)
    assert member.__doc__, f"{builder.__name__}.{name} needs a docstring"
    if isinstance(member, property):
        heading = f"b.{name}"
    else:
        source = " ".join(inspect.getsource(member).split())
        parameters, result = re.match(r"def \w+\( ?self, (.*?),? ?\) -> (.*?):", source).groups()
        heading = f"b.{name}({parameters}) -> {result}"
    return f"- `{heading}`<br>\n  {' '.join(member.__doc__.split())}"


def page():
    parts = [INTRODUCTION.rstrip()]
    for builder, title, remark, names in BUILDERS:
        parts += [f"## {title}", remark, "\n".join(entry(builder, name) for name in names.split())]
    functions = ", ".join(f"`{name}`" for name in sorted(FUNCTIONS))
    parts += ["## Functions", f"`apply` takes {functions}."]
    parts.append("The [dialect reference](dialects.md#functions) has the operands and dtypes of each.")
    return "\n\n".join(filter(None, parts)) + "\n"
