"""`stepwell export`."""

import logging
import zipfile
from pathlib import Path

import torch
import typer

import stepwell


def _read(path: Path) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise stepwell.StepwellError(f"{path} is not a file from torch.export.save, or is truncated")
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback before it raises.
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = error.__cause__ or error.__context__ or error
        raise stepwell.StepwellError(f"torch.export.load cannot read {path}: {cause}") from None


def run(program: Path, output: Path, target: str) -> None:
    if output.exists() and output.samefile(program):
        raise stepwell.StepwellError(f"the output would overwrite {program}; name another with --output")
    stepwell.export(_read(program), None, output, target=target)
    typer.echo(f"wrote {output}")
