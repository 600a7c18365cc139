"""Stepwell installed outside the checkout, and used with no C compiler in reach."""

import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

import stepwell

ROOT = Path(__file__).parents[2]
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values()
SOURCES = (*FOLDERS, "pyproject.toml", "README.md")

USE_THE_BACKEND = """
import sys, torch
x, weight = torch.randn(5, 9), torch.randn(9, 7)
layer = lambda x: (x @ weight).softmax(-1)
compiled = torch.compile(layer, backend="stepwell", options={"fallback": "error"})
torch.testing.assert_close(compiled(x), layer(x))
print(sys.modules["stepwell.backends.compile.driver"].__file__)
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def sources(tmp_path):
    """A copy, since a build leaves files behind."""
    (copy := tmp_path / "sources").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    return copy


def wheel(sources):
    run(sys.executable, "-m", "build", "--no-isolation", sources)
    (built,) = sources.glob("dist/*.whl")
    return built


def git_url(sources):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "--message", "Sources")):
        run("git", *identity, *command, cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.mark.sampled
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_backend_and_the_command_work(package, sources, tmp_path):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    # A path lends our dependencies. The `.pth` files in it do not run, so the editable install stays out.
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    python, command = prefix / "bin/python", prefix / "bin/stepwell"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, package(sources))
    shutil.rmtree(sources)

    bare = {
        "cwd": tmp_path,
        "env": {"PATH": str(prefix / "bin"), "HOME": str(tmp_path), "STEPWELL_DUMP": "dump"},
    }
    assert run(python, "-c", USE_THE_BACKEND, **bare).startswith(str(packages))
    assert run(command, "--version", **bare) == f"stepwell {stepwell.__version__}\n"
    (graph,) = tmp_path.glob("dump/*/00-graph-import.sw")
    lowered = run(command, "opt", graph, "--to", "llvm", "--target", "cpu", "--html", "page.html", **bare)
    assert "define" in lowered
    assert "new Page(" in (tmp_path / "page.html").read_text()
    assert {path.name for path in packages.iterdir() if path.is_dir()} == {
        "stepwell",
        f"stepwell-{stepwell.__version__}.dist-info",
    }
    assert (packages / "stepwell/py.typed").exists()
