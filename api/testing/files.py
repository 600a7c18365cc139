"""Text tests of passes."""

import os

from stepwell.cli.opt.command import Request, transform
from stepwell.text.reading import read_file


def check_file(path: str | os.PathLike[str], target: str | None = None) -> None:
    """Run the passes on a file's `# PASS:` lines. A `# CHECK:` line that fails is an `AssertionError`."""
    transform(Request(read_file(path), os.fspath(path), target=target, check=True))
