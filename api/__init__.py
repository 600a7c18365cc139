"""Stepwell, a compiler for PyTorch: `torch.compile(model, backend="stepwell")`.

The functions here import the compiler when they are called, so that importing the package needs no torch.
"""

from __future__ import annotations

import importlib
import typing

from stepwell.dialects.core.errors import StepwellError

if typing.TYPE_CHECKING:
    import os
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager
    from pathlib import Path

    import torch
    from torch.export import ExportedProgram

    from stepwell.backends.exported.model import LoadedModel
    from stepwell.debugging.finder import Diagnosis
    from stepwell.dialects.core.module import Module
    from stepwell.report import Report

__all__ = [
    "StepwellError",
    "__version__",
    "diagnose",
    "export",
    "export_c",
    "inspect",
    "load",
    "parse",
    "register_with_accelerate",
    "watch",
]
__version__ = "0.1.0"


def export(
    model: Callable[..., typing.Any] | ExportedProgram,
    args: Sequence[typing.Any] | None,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, typing.Any] | None = None,
    dynamic_shapes: typing.Any = None,
    target: str = "auto",
    options: Mapping[str, typing.Any] | None = None,
) -> None:
    """Compile `model(*args, **kwargs)` for inference, and save it with its weights in one file for `load`.

    `dynamic_shapes` is that of `torch.export.export`, and `options` are those of `torch.compile`. A GPU's
    `target` needs no GPU. An `ExportedProgram` has its own inputs, so its `args` may be None.
    """
    from stepwell.frontend.export.exporting import export_model

    export_model(model, args, path, kwargs, dynamic_shapes, target, options)


def export_c(
    path: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, target: str | None = None
) -> list[Path]:
    """From a file that `export` saved, write `OUTPUT.o`, `OUTPUT.h` and `OUTPUT.weights` for a program in C.

    By default `output` is the file's own name, and `target` the file's own. The model must have no fallbacks.
    """
    from stepwell.backends.c.writing import write_c

    return write_c(path, output, target)


def load(
    path: str | os.PathLike[str],
    *,
    device: str | int | torch.device | None = None,
    weights: str | os.PathLike[str] | Mapping[str, torch.Tensor] | None = None,
    recompile: bool = True,
) -> LoadedModel:
    """The model that `export` saved. It holds machine code, so load only a file that you trust.

    `weights`, a safetensors file or a `state_dict`, replace those in the file. If its code does not suit this
    machine or this Stepwell, its graph is compiled again, or without `recompile` that is an error.
    """
    from stepwell.backends.exported.model import load_model

    return load_model(path, device, weights, recompile)


def inspect(
    fn: Callable[..., typing.Any],
    args: Sequence[typing.Any],
    kwargs: Mapping[str, typing.Any] | None = None,
    target: str = "sm_90",
    options: Mapping[str, typing.Any] | None = None,
    *,
    measure: bool = False,
) -> Report:
    """What `fn(*args, **kwargs)` compiles to for `target`. CPU tensors will do, and no GPU is needed.

    `fn` really runs, once, so its side effects happen. `options` are those of `torch.compile`.
    `measure` times each kernel, for which the tensors must be on a device that runs `target`.
    """
    from stepwell.report.inspection import inspect_call

    return inspect_call(fn, args, kwargs or {}, target, options, measure)


def watch() -> AbstractContextManager[Report]:
    """`with stepwell.watch() as report:` reports on all that this backend compiles inside, in any thread."""
    from stepwell.report.watching import watching

    return watching()


def diagnose(
    fn: Callable[..., typing.Any],
    args: Sequence[typing.Any],
    kwargs: Mapping[str, typing.Any] | None = None,
    *,
    options: Mapping[str, typing.Any] | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Diagnosis | None:
    """The first pass and op at which `fn(*args, **kwargs)` differs from eager or crashes, if there is one.

    `fn` really runs, once. A small reproducer goes to `folder`, or to a new temporary one.
    """
    from stepwell.debugging.finder import diagnose_call

    return diagnose_call(fn, args, kwargs or {}, options, folder)


def parse(text: str) -> Module:
    """Read and verify IR of any level. `str` of the result is its text."""
    from stepwell.text.reading import read_module

    return read_module(text)


def register_with_accelerate() -> None:
    """Let accelerate, and so the Hugging Face Trainer, take `torch_compile_backend="stepwell"`."""
    from stepwell.integrations.accelerate import register

    register()


def __getattr__(name: str) -> typing.Any:
    """`stepwell.extend` and `stepwell.testing` need no import of their own."""
    if name not in ("extend", "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
