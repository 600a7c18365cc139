"""Scripts that are not edited: `stepwell run`, accelerate, and options from the environment."""

import subprocess
import sys

import pytest
import torch

import stepwell
from stepwell.frontend.environment import with_environment
from stepwell.frontend.options import Options

SCRIPT = """
import importlib.util, sys
import neighbour

assert __name__ == "__main__" and "torch" not in sys.modules and importlib.util.find_spec("accelerate")
from accelerate.utils import TorchDynamoPlugin

print(sys.argv[1:], TorchDynamoPlugin(backend="stepwell").to_kwargs()["backend"])
sys.exit(7)
"""


def test_a_script_runs_as_python_would_run_it_and_may_name_us(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (script := tmp_path / "my script.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ["--help", "--version", "a b", "--", "-x=$HOME"]
    ran = subprocess.run(
        [sys.executable, "-m", "stepwell", "run", script, *arguments], capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout) == (7, f"{arguments} stepwell\n"), ran.stderr


def test_a_missing_script_is_named(command):
    result = command("run", "nowhere.py")
    assert result.exit_code == 2 and "nowhere.py" in result.stderr


def test_accelerate_compiles_with_us_once_registered(monkeypatch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    stepwell.register_with_accelerate(), stepwell.register_with_accelerate()
    monkeypatch.setenv("STEPWELL_OPTIONS", "fallback=error")
    try:
        model = Accelerator(cpu=True, dynamo_backend="stepwell").prepare(torch.nn.FractionalMaxPool2d(2, 2))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(RuntimeError, match="Stepwell cannot compile these ops"):
        model(torch.ones(1, 1, 5, 5))


def test_the_environment_says_what_the_call_does_not(monkeypatch):
    monkeypatch.setenv(
        "STEPWELL_OPTIONS", " fallback=error  freeze=True\nskip_passes=pipeline,vectorise autotune=0"
    )
    skipped = frozenset({"pipeline", "vectorise"})
    assert with_environment(None, {"freeze": False}) == Options(fallback="error", skip_passes=skipped)
    assert with_environment("max-autotune", None).autotune and with_environment(None, None).freeze


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fallback=never", "choose from 'allow', 'error'"),
        ("freze=true", "'freze' is not an option"),
        ("freeze=maybe", "choose from False, True"),
        ("fallback = error", "write name=value"),
        ("fallback=error,freeze=true", "write name=value"),
        ('{"fallback": "error"}', "write name=value"),
    ],
)
def test_a_mistake_in_the_environment_names_the_variable(monkeypatch, text, message):
    monkeypatch.setenv("STEPWELL_OPTIONS", text)
    with pytest.raises(stepwell.StepwellError, match=f"STEPWELL_OPTIONS is .*{message}"):
        with_environment(None, None)
