"""Parsing text of any level. An op is known to the parser once its dialect has been imported."""

import stepwell.dialects.gpu.ops
import stepwell.dialects.graph.algebra
import stepwell.dialects.graph.movement
import stepwell.dialects.graph.ops
import stepwell.dialects.host.ops
import stepwell.dialects.loop.ops
import stepwell.dialects.scalar.ops
import stepwell.dialects.tile.ops  # noqa: F401
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.text import Module


def read_module(text: object) -> Module:
    if not isinstance(text, str):
        raise StepwellError(f"parse takes the IR's text as a str, not a {type(text).__name__}")
    return parse_module(text)
