"""`stepwell cache` and `stepwell doctor`."""

import re
import sys

import pytest
import torch

from stepwell import StepwellError
from stepwell.backends.cache import KERNELS, SECTIONS, TUNING
from stepwell.backends.cuda import driver, toolchain
from stepwell.cli import doctor


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """A cache with one entry in each section."""
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "[red] é"))
    for section in SECTIONS:
        section.write(section.key_of("entry"), bytes(2000))
    return tmp_path / "[red] é"


def entries():
    return [len(list(section.files())) for section in SECTIONS]


def problems(done):
    return re.findall(r"^(\S.*?) +PROBLEM", done.output, re.MULTILINE)


@pytest.mark.parametrize("arguments", [["cache"], ["cache", "show"]])
def test_the_cache_is_shown(command, folder, arguments):
    lines = command(*arguments).output.splitlines()
    assert lines[0] == str(folder)
    assert [line.split()[:4] for line in lines[2:]] == [[s.name, "1", "2.0", "kB"] for s in SECTIONS]


def test_clearing_keeps_tuning_unless_asked_and_never_touches_other_files(command, folder):
    (notes := KERNELS.folder / "notes.txt").write_text("mine")
    assert "Kept: 1 tuning" in command("cache", "clear").output
    assert entries() == [section is TUNING for section in SECTIONS]
    command("cache", "clear", "--all")
    assert (sum(entries()), notes.read_text()) == (0, "mine")


def test_a_cache_that_does_not_exist_is_empty(command, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "none"))
    assert "0 entries" in command("cache", "clear").output
    assert command("cache").exit_code == 0
    assert not (tmp_path / "none").exists()


def test_the_doctor_finds_a_healthy_machine_healthy(command, folder):
    done = command("doctor")
    assert (done.exit_code, problems(done), entries()) == (0, [], [1] * len(SECTIONS))
    assert torch.__version__ in done.output
    assert "numba-cuda" in done.output
    assert done.output.count("with the right result") == 1 + torch.cuda.device_count()


def test_the_doctor_names_each_ailment_with_its_remedy(command, folder, monkeypatch):
    next(KERNELS.folder.iterdir()).chmod(0o666)
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    monkeypatch.setattr(toolchain, "assemble", lambda *_: 1 / 0)
    monkeypatch.setenv("STEPWELL_OPTIONS", "fallback")
    done = command("doctor")
    assert (done.exit_code, problems(done)[:4]) == (1, ["torch", "Assembler", "Cache", "Kernel on cpu"])
    for remedy in ('pip install "torch==', 'pip install "stepwell[cu1', "chmod -R", "write name=value"):
        assert remedy in " ".join(done.output.split())


def test_the_doctor_outlives_a_broken_torch_and_an_unwritable_cache(command, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setitem(sys.modules, "torch", None)
    done = command("doctor")
    assert {"torch", "Cache"} <= set(problems(done))
    assert "Reinstall" in done.output
    assert "Set STEPWELL_CACHE_DIR" in done.output


def test_the_doctor_says_what_an_old_driver_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    check = dict(doctor._checks())["Driver"]
    monkeypatch.setattr(driver, "version", lambda: (12, 2))
    assert check() == "for CUDA 12.2; programmatic dependent launch needs 12.3"
    monkeypatch.setattr(driver, "version", lambda: (11, 8))
    with pytest.raises(StepwellError, match=r"supports CUDA 11\.8, and Stepwell needs 12\.0"):
        check()
