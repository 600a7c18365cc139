"""The report as one page. Its data is compressed JSON, which the script only ever shows as text."""

import base64
import gzip
import json
import os
from importlib.resources import files
from pathlib import Path

from stepwell.dialects.core.errors import StepwellError
from stepwell.report.findings import Findings
from stepwell.report.page.contents import contents
from stepwell.report.recording import Recording

_SCRIPTS = (
    *("dom", "format", "syntax", "address", "matches", "lines", "splitter", "table"),
    *("lineage", "pane", "code", "kernels", "choices", "lanes", "graph"),
    *("passes", "fusion", "memory", "events", "main"),
)
"""They are joined into one module in this order, which starts with what the tabs share."""


def _compressed(name: str, data: object) -> str:
    compressed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), compresslevel=6, mtime=0)
    return f'<script type="application/gzip" id="{name}">{base64.b64encode(compressed).decode()}</script>'


def save(report: Findings, recording: Recording, path: str | os.PathLike[str]) -> None:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    diffs = [step.diff() for step in report.steps]
    data = _compressed("data", contents(report, recording, diffs)) + _compressed("diffs", diffs)
    script = '<script type="module">\n' + "".join(read(f"{name}.js") for name in _SCRIPTS) + "</script>"
    page = read("page.html").replace("<!-- style -->", f"<style>\n{read('page.css')}</style>")
    try:
        Path(path).expanduser().write_text(page.replace("<!-- scripts -->", data + script), encoding="utf-8")
    except OSError as error:
        raise StepwellError(f"the page cannot be written to {os.fspath(path)}: {error.strerror}") from None
