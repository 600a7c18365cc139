import pytest
import torch
from typer.testing import CliRunner

from stepwell.cli import app


@pytest.fixture
def command():
    """Runs `stepwell` in this process. An error that would reach the user as a traceback is raised."""
    torch.compiler.reset()
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"}
    )
