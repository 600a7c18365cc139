"""A fault inside the compiler leaves a file that repeats it."""

import hashlib
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import fx

from stepwell.backends import cache
from stepwell.dialects.core.errors import IRError, StepwellError, explained
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import as_file, lines_of, source_comment
from stepwell.frontend.diagnostics.scripts import script_of
from stepwell.lowering.extensions import ExtensionFailed
from stepwell.lowering.settings import Settings, machine_of

_NOT_OURS = (MemoryError, OSError, torch.OutOfMemoryError)


class CompilerCrashed(StepwellError):
    """A fault of Stepwell's own, or IR that an extension left broken."""


@contextmanager
def _leaving(suffix: str, text: Callable[[], str], command: Callable[[str], list[str]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Broken IR comes from a pass. Any other error of ours already says what to do.
        is_clear = isinstance(error, StepwellError) and not isinstance(error, IRError | ExtensionFailed)
        if is_clear or isinstance(error, _NOT_OURS):
            raise
        if isinstance(error, ExtensionFailed) and suffix == ".py":
            # A script would lack the user's lowering. Dynamo drops notes, so they join the message.
            raise ExtensionFailed(explained(error)) from error.__cause__
        try:
            (folder := cache.directory() / "crashes").mkdir(mode=0o700, parents=True, exist_ok=True)
            contents = text().encode(errors="backslashreplace")
            (path := folder / f"crash_{hashlib.sha256(contents).hexdigest()[:12]}{suffix}").write_bytes(
                contents
            )
            advice = f"To repeat it: {shlex.join(command(str(path)))}"
        except Exception as unwritable:  # The first error is the one to report.
            advice = f"No reproducer could be written: {explained(unwritable)}"
        if isinstance(error, ExtensionFailed):
            loading = "Add --load with the file that registers the extension."
            raise ExtensionFailed(f"{explained(error)}\n{advice}\n{loading}") from error.__cause__
        crash = CompilerCrashed(f"Stepwell failed to compile a graph: {explained(error)}\n{advice}")
        raise crash.with_traceback(error.__traceback__) from error


@contextmanager
def leaving_ir_on_crash(module: Module, settings: Settings) -> Iterator[None]:
    """Compiling uses the module up, so its text is taken first."""
    functions = [lines_of(op) for op in module]

    def text() -> str:
        return as_file(
            "\n".join(line + source_comment(op.origin if op else None) for line, op in lines)
            for lines in functions
        )

    def command(path: str) -> list[str]:
        target = machine_of(settings.target)
        skips = [word for name in sorted(settings.skip_passes) for word in ("--skip", name)]
        level = "llvm" if target == "cpu" else "ptx"
        return ["stepwell", "opt", path, "--to", level, "--target", target, *skips]

    with _leaving(".sw", text, command):
        try:
            yield
        except IRError as error:
            if settings.schedules:
                error.add_note("A pinned schedule may be the cause. The command below leaves those out.")
            raise


@contextmanager
def leaving_script_on_crash(graph: fx.GraphModule) -> Iterator[None]:
    """For the import, where there is no IR yet."""
    call = 'torch.compile(program, backend="stepwell")(*inputs)'
    with _leaving(".py", lambda: script_of(graph, None, call), lambda path: ["python", path]):
        yield
