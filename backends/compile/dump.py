"""`STEPWELL_DUMP`: the IR after every step, and each kernel's code, as files."""

import itertools
import os
import tempfile
from pathlib import Path

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.lowering.settings import Observer, together


class _Dump(Observer):
    """Each compilation gets a new folder. Files are numbered in the order of their steps."""

    def __init__(self, root: Path, label: str) -> None:
        self.steps = itertools.count()
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=f"{len(os.listdir(root)):03}-{label}-", dir=root))
        except OSError as error:
            raise StepwellError(f"STEPWELL_DUMP must name a folder that can be written: {error}") from error

    def changed(self, level: str, step: str, module: Module) -> None:
        (self.folder / f"{next(self.steps):02}-{level}-{step}.sw").write_text(str(module), encoding="utf-8")

    def emitted(self, level: str, kernel: str, text: str) -> None:
        (self.folder / f"{kernel}.{'ll' if level == 'llvm' else level}").write_text(text, encoding="utf-8")


def with_dump(observer: Observer | None, label: str) -> Observer | None:
    root = os.environ.get("STEPWELL_DUMP")
    return together(_Dump(Path(root).expanduser(), label), observer) if root else observer
