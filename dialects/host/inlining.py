"""Putting the nests of each region where it is run.

By now they are fused and their strides are chosen. Copies of a nest become one kernel, and the launches of a
region join the segment around them, so a call of it costs the host nothing.
"""

from stepwell.dialects.core.function import Return
from stepwell.dialects.core.ir import Builder
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.host.control import Invoke, callee
from stepwell.dialects.host.ops import Program


def inline_regions(module: Module) -> None:
    """A region stands ahead of its callers, so its own calls have been inlined when it is."""
    programs = module.find(Program)
    for invoke in (each for program in programs for each in program.body.find(Invoke)):
        body, builder = callee(invoke, invoke.function).body, Builder.ahead_of(invoke)
        values = dict(zip(body.arguments, invoke.buffers, strict=True))
        for op in body:
            if not isinstance(op, Return):
                remark("inlined", op, builder.insert(op.clone(values)), invoke)
        invoke.erase()
    for program in programs:
        if program.is_region:
            program.erase()
