"""The code in the docs runs, and prints what they show. `STEPWELL_TEST_UPDATE=1` rewrites what they show.

A block after `<!-- file: NAME -->` is saved under that name. Any other `python` or `sh` block runs, and a
`text` block right after it is its output.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from support import builders_page, dialects_page

from stepwell.lowering import extensions

DOCS = Path(__file__).parents[2] / "docs"
UPDATE = os.environ.get("STEPWELL_TEST_UPDATE")
STALE = "the page is out of date: run STEPWELL_TEST_UPDATE=1 pytest tests/api/test_docs.py"

BLOCK = re.compile(
    r"(?:<!-- file: (?P<file>\S+) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)```\n"
    r"(?:\n```text\n(?P<output>.*?)```\n)?",
    re.DOTALL,
)


def without_figures(text):
    """Tile sizes follow the cost model, and a page need not change with each."""
    return re.sub(r"_[0-9a-f]{8}\b|\d+", "", text).split()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for extension in list(extensions.REGISTERED):
        extension.remove()
    for saved in tmp_path.glob("*.py"):
        sys.modules.pop(saved.stem, None)


@pytest.mark.parametrize(
    "name", ["tutorial", "extending", "report", "debugging", "deploying", "language_models"]
)
def test_a_pages_code_runs(name, folder, command, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, name, ModuleType(name))  # Dynamo imports a function's module.
    namespace, page = vars(sys.modules[name]), DOCS / f"{name}.md"

    def run(block):
        if block["file"]:
            (folder / block["file"]).write_text(block["code"])
        elif block["language"] == "python":
            exec(block["code"], namespace)
        for line in block["code"].splitlines() if block["language"] == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            result = command(*arguments)
            assert (program, result.exit_code) == ("stepwell", 0), result.stderr
            print(result.stdout, end="")
        printed = capsys.readouterr().out.replace(f"{folder}{os.sep}", "").strip("\n")
        if block["output"] is None:
            return block[0]
        return f"{block.string[block.start() : block.start('output')]}{printed}\n```\n"

    fresh = BLOCK.sub(run, page.read_text())
    if UPDATE:
        page.write_text(fresh)
    assert without_figures(page.read_text()) == without_figures(fresh), STALE


@pytest.mark.parametrize(("name", "generator"), [("dialects", dialects_page), ("builders", builders_page)])
def test_a_reference_follows_the_declarations(name, generator):
    page, fresh = DOCS / f"{name}.md", generator.page()
    if UPDATE:
        page.write_text(fresh)
    assert page.read_text() == fresh, STALE
