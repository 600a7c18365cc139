"""Kernels for our own operators, for when torch runs a graph that holds one, as it does a branch of `cond`.

Each call is compiled by itself from the operator's lowering, so that dropout draws the same numbers.
"""

from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell.backends.compile.driver import compile_module
from stepwell.frontend.importer.walk import import_graph
from stepwell.frontend.operators import COMPUTING
from stepwell.frontend.options import Options
from stepwell.internals.tracing import BoxedCall, trace_alone

MOST_KEPT = 256

_compiled: OrderedDict[Hashable, BoxedCall] = OrderedDict()


def _described(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device, argument.shape, argument.stride()
    return repr(argument)


def _run(operator: Any, *arguments: Any) -> Any:
    key = operator, *map(_described, arguments)
    if (call := _compiled.get(key)) is None:
        imported = import_graph(trace_alone(operator, arguments), "inference")
        executable = compile_module(imported.module, Options().settings(imported.device))
        call = _compiled[key] = imported.convention.wrap(executable)
        if len(_compiled) > MOST_KEPT:
            _compiled.popitem(last=False)
    results = call([argument for argument in arguments if isinstance(argument, Tensor)])
    return results if results[1:] else results[0]


for _name in COMPUTING:
    torch.library.impl(
        f"stepwell::{_name}", ("cpu", "cuda"), partial(_run, getattr(torch.ops.stepwell, _name).default)
    )
