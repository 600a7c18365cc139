"""Parsing text of any level. An op is known to the parser once its dialect has been imported."""

import os
from typing import BinaryIO

import stepwell.dialects.gpu.ops
import stepwell.dialects.graph.algebra
import stepwell.dialects.graph.movement
import stepwell.dialects.graph.ops
import stepwell.dialects.graph.sorting.ops
import stepwell.dialects.host.ops
import stepwell.dialects.loop.ops
import stepwell.dialects.scalar.ops
import stepwell.dialects.tile.ops  # noqa: F401
from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.tokens import LONGEST_TEXT, TOO_LONG


def read_module(text: object, file: str = "") -> Module:
    if not isinstance(text, str):
        raise StepwellError(f"parse takes the IR's text as a str, not a {type(text).__name__}")
    return parse_module(text, file, has_limits=True)


def read_stream(stream: BinaryIO, name: str) -> str:
    contents = stream.read(LONGEST_TEXT + 1)
    if len(contents) > LONGEST_TEXT:
        raise IRError(f"{name}:1:1: {TOO_LONG}")
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        *earlier, line = error.object[: error.start].split(b"\n")
        raise IRError(f"{name}:{len(earlier) + 1}:{len(line) + 1}: save this as UTF-8: {error}") from None


def read_file(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as stream:
            return read_stream(stream, os.fspath(path))
    except OSError as error:
        raise StepwellError(f"{os.fspath(path)}: {error.strerror}") from None
