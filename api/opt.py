"""`stepwell opt`: reading a file of IR, and printing it at its own level or a lower one."""

from pathlib import Path

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.text import Module
from stepwell.dialects.tile.ops import Kernel
from stepwell.lowering.settings import Settings
from stepwell.reading import read_module


def _lowered(module: Module, level: str, target: str | None) -> str:
    from stepwell.listing import Listing  # Lowering needs torch, and reading does not.

    if level == "loop" and module.find(Kernel):
        raise StepwellError("its kernels are already below the loop level")
    # Kernels that have a schedule keep it, so they have chosen their target.
    schedules = [schedule for op in module if (schedule := getattr(op, "schedule", None))]
    chosen = next((s.target for s in schedules if s.target != "cpu"), "cpu" if schedules else None)
    if chosen and target and chosen != target:
        raise StepwellError(f"its kernels are scheduled for {chosen}, so --target cannot be {target}")
    listing = Listing(Settings(target or chosen or ("cpu" if level == "cpu" else "sm_90")))
    listing.require_level(level)
    listing.add(module)
    return listing.text(level)


def run(path: Path, level: str | None, target: str | None) -> str:
    try:
        module = read_module(path.read_text(encoding="utf-8"))
        return _lowered(module, level, target) if level else str(module)
    except (StepwellError, OSError, UnicodeDecodeError) as error:
        raise StepwellError(f"{path}: {error}") from error
