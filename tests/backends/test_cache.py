"""The cache on disk. Whatever happens to it, results are right and there is at most one warning."""

import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.backends import compiled

from stepwell import StepwellError
from stepwell.backends import cache
from stepwell.backends.cache import GRAPHS, KERNELS, TUNING
from stepwell.backends.compile import kernels
from stepwell.backends.llvm import machine


@pytest.fixture
def compilations(monkeypatch, folder):
    """The kernels that LLVM is asked to compile, starting from an empty cache."""
    seen, compile_kernel = [], machine.compile_kernel
    monkeypatch.setattr(machine, "compile_kernel", lambda text: seen.append(text) or compile_kernel(text))
    return seen


def run(function, *shape):
    x = torch.randn(shape)
    torch.testing.assert_close(compiled(function)(x), function(x))


def python(source, **settings):
    """Another process, which imports no torch."""
    imports = "import os\nfrom stepwell.backends.cache import KERNELS\n"
    return subprocess.Popen(
        [sys.executable, "-c", imports + source], stderr=subprocess.PIPE, text=True, **settings
    )


def test_the_same_work_compiles_once_whatever_it_is_called(compilations):
    run(lambda x: x.sin() * 2, 40)
    run(lambda other: other.sin().mul(2), 40)
    assert len(compilations) == 1
    run(lambda x: x.sin() * 3, 40)
    run(lambda x: x.sin() * 2, 41)
    assert len(compilations) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[:-9],
        lambda entry: entry[:200] + bytes([entry[200] ^ 1]) + entry[201:],
        lambda entry: entry.replace(b"cache 1", b"cache 2", 1),
        lambda _: b"",
    ],
    ids=["truncated", "bit-flipped", "a later format", "empty"],
)
def test_a_damaged_entry_is_compiled_again(compilations, damage, caplog):
    run(torch.sin, 40)
    (entry,) = KERNELS.folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    run(torch.sin, 40)
    run(torch.sin, 40)
    assert (len(compilations), caplog.messages) == (2, [])


def test_a_cache_that_cannot_be_made_gives_one_warning(compilations, folder, caplog):
    folder.write_text("a file, where the folder should be")
    run(torch.sin, 40)
    run(torch.cos, 40)
    TUNING.write(TUNING.key_of("product"), b"fastest")
    assert len(caplog.messages) == 1
    assert "cannot be written" in caplog.text


def test_a_read_only_cache_still_serves(compilations, monkeypatch, caplog):
    """Permissions do not bind root, so the refusals are simulated."""

    def refuse(*arguments, **settings):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    run(torch.sin, 40)
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    run(torch.sin, 40)
    assert (len(compilations), caplog.messages) == (1, [])
    run(torch.cos, 40)
    run(torch.tan, 40)
    assert len(caplog.messages) == 1
    assert "Read-only file system" in caplog.text


def test_a_disk_that_fills_in_mid_write_leaves_nothing(folder):
    writer = python(
        "for name in 'ab': KERNELS.write(KERNELS.key_of(name), bytes(100_000))",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    (warning,) = writer.communicate()[1].splitlines()
    assert "cannot be written" in warning
    assert (writer.returncode, list(KERNELS.folder.iterdir())) == (0, [])


def test_a_kill_in_mid_write_spoils_nothing(folder):
    key = KERNELS.key_of("kernel")
    KERNELS.write(key, b"first")
    writer = python(f"os.replace = lambda *_: os.kill(os.getpid(), 9)\nKERNELS.write({key!r}, b'second')")
    writer.communicate()
    assert writer.returncode == -signal.SIGKILL
    assert (KERNELS.read(key), len(list(KERNELS.files()))) == (b"first", 2)
    KERNELS.clear()
    assert list(KERNELS.folder.iterdir()) == []


def test_four_processes_fill_read_and_trim_it_at_once(folder, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_MB", "1")
    source = """
for n in list(range(60)) * 5:
    key, payload = KERNELS.key_of(str(n)), bytes([n]) * 30_000
    assert KERNELS.read(key) in (None, payload)
    KERNELS.write(key, payload)
"""
    writers = [python(source) for _ in range(4)]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [("", 0)] * 4
    # Which entries stay is a race: one process may drop what another has just written again.
    whole = [n for n in range(60) if KERNELS.read(KERNELS.key_of(str(n))) == bytes([n]) * 30_000]
    assert 0 < len(whole) == len(list(KERNELS.folder.iterdir())) < 40


def test_an_upgrade_compiles_again_and_keeps_tuning(compilations, monkeypatch):
    run(torch.sin, 40)
    TUNING.write(TUNING.key_of("product"), b"fastest")
    monkeypatch.setattr(cache, "compiler_version", lambda: "the next release")
    run(torch.sin, 40)
    assert (len(compilations), TUNING.read(TUNING.key_of("product"))) == (2, b"fastest")


def test_a_copy_is_warm_on_a_like_machine_and_misses_on_another(compilations, folder, monkeypatch):
    run(torch.sin, 40)
    shutil.copytree(folder, folder.parent / "copy")
    shutil.rmtree(folder)
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(folder.parent / "copy"))
    run(torch.sin, 40)
    assert len(compilations) == 1
    other = replace(kernels.host_cpu(), features="+sse2")
    monkeypatch.setattr(kernels, "host_cpu", lambda: other)
    run(torch.sin, 40)
    assert len(compilations) == 2


def test_it_is_private_whatever_the_umask(folder):
    python("KERNELS.write(KERNELS.key_of('kernel'), b'code')", umask=0).communicate()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))] == [
        0o700,
        0o700,
        0o600,
    ]


def test_code_that_others_could_have_written_is_not_run(compilations, caplog):
    run(torch.sin, 40)
    (entry,) = KERNELS.folder.iterdir()
    entry.chmod(0o666)
    run(torch.sin, 40)
    run(torch.sin, 40)
    assert (len(compilations), len(caplog.messages)) == (2, 1)
    assert not cache.is_trusted(os.stat_result((0o600, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0)))


def test_the_cap_drops_what_was_used_longest_ago_and_no_tuning(folder, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_MB", "1")
    TUNING.write(record := TUNING.key_of("product"), bytes(2_000_000))
    GRAPHS.write(in_use := GRAPHS.key_of("in use"), bytes(50_000))
    for n in range(40):
        KERNELS.write(key := KERNELS.key_of(str(n)), bytes(50_000))
        os.utime(KERNELS.folder / key, (n, n))
        os.utime(GRAPHS.folder / in_use, (0, 0))
        assert GRAPHS.read(in_use)
        assert sum(status.st_size for s in (KERNELS, GRAPHS) for _, status in s.files()) <= 10**6
    kept = [n for n in range(40) if KERNELS.read(KERNELS.key_of(str(n)))]
    assert kept == list(range(kept[0], 40))
    assert len(kept) >= 16
    assert TUNING.read(record)


@pytest.mark.parametrize("text", ["2GB", "-1", "1.5"])
def test_a_cap_that_is_no_number_is_named(folder, monkeypatch, text):
    monkeypatch.setenv("STEPWELL_CACHE_MB", text)
    with pytest.raises(StepwellError, match=f"STEPWELL_CACHE_MB is '{text}'"):
        KERNELS.write(KERNELS.key_of("kernel"), b"code")


def test_an_edit_in_any_package_is_a_miss(folder, tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    folders = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for name in folders.values():
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    specs = {name: SimpleNamespace(submodule_search_locations=[tmp_path / f]) for name, f in folders.items()}
    monkeypatch.setattr(cache, "find_spec", specs.get)
    monkeypatch.setattr(cache, "compiler_version", cache.compiler_version.__wrapped__)
    packages = [file.parent for name in folders.values() for file in (tmp_path / name).rglob("__init__.py")]
    assert len(packages) > 30
    for package in packages:
        for section in (cache.KERNELS, cache.GRAPHS):
            section.write(section.key_of("entry"), b"code")
            assert section.read(section.key_of("entry")) == b"code"
        with max(package.glob("*.py")).open("a") as source:
            source.write("# edited\n")
        assert [s.read(s.key_of("entry")) for s in (cache.KERNELS, cache.GRAPHS)] == [None, None], package
