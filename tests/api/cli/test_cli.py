"""The command itself, and `stepwell opt`."""

import subprocess
import sys

import pytest
import torch

import stepwell


@pytest.fixture(scope="module")
def report():
    return stepwell.inspect(
        lambda a, b: (a @ b).relu(), (torch.ones(70, 64).half(), torch.ones(64, 72).half())
    )


@pytest.fixture
def file_at(report, tmp_path):
    def write(level):
        (path := tmp_path / f"{level}.sw").write_text(report.ir(level))
        return path

    return write


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stepwell", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "stepwell.cli" in imported and "torch" not in imported
    assert all(name in done.stdout for name in ("demo", "opt", "bench"))


def test_version(command):
    assert command("--version").stdout == f"stepwell {stepwell.__version__}\n"


@pytest.mark.parametrize("subcommand", ["demo", "bench"])
def test_a_missing_extra_is_named(subcommand):
    script = "import sys; sys.modules['transformers'] = None; from stepwell.cli import app; app()"
    done = subprocess.run([sys.executable, "-c", script, subcommand], capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs transformers" in done.stderr and "[models]" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("level", ["graph", "loop", "gpu"])
def test_opt_prints_what_it_read(command, report, file_at, level):
    assert command("opt", file_at(level)).stdout == report.ir(level)


@pytest.mark.parametrize(
    ("start", "end"), [("graph", "loop"), ("loop", "gpu"), ("loop", "ptx"), ("gpu", "ptx")]
)
def test_opt_lowers_as_the_compiler_does(command, report, file_at, start, end):
    assert command("opt", file_at(start), "--to", end).stdout == report.ir(end)


def test_opt_lowers_for_other_targets(command, file_at):
    assert "target = cpu" in command("opt", file_at("graph"), "--to", "cpu").stdout
    assert ".target sm_80" in command("opt", file_at("graph"), "--to", "ptx", "--target", "sm_80").stdout


@pytest.mark.parametrize(
    ("level", "arguments", "message"),
    [
        ("graph", "--to ptx --target cpu", "'ptx' is not a level of the target 'cpu'"),
        ("graph", "--target cpu", "no effect without --to"),
        ("loop", "--to llvm --target cpu", "scheduled for sm_90"),
        ("gpu", "--to loop", "already below the loop level"),
    ],
)
def test_opt_refuses_what_cannot_be_done(command, file_at, level, arguments, message):
    result = command("opt", file_at(level), *arguments.split())
    assert result.exit_code != 0 and message in result.stderr


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"stepwell 1\n\n [bold]nonsense\n", "3:2: "),
        (b"", "1:1: "),
        (b"\n \xff\xfe", "2:2: save this as UTF-8"),
    ],
)
def test_opt_names_the_file_and_line_of_an_error(command, tmp_path, contents, message):
    (path := tmp_path / "[red]bad.sw").write_bytes(contents)
    result = command("opt", path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"error: {path}:{message}")
