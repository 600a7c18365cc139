"""`stepwell run`: a script, as `python` would run it, with accelerate knowing our name."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from stepwell.integrations.accelerate import register_on_import


def run_script(script: Path, arguments: Sequence[str]) -> None:
    register_on_import()
    sys.argv = [str(script), *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")
