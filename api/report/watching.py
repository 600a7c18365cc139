"""A report of whatever `torch.compile` hands us, in a `with` block or in a whole process."""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.diagnostics.watchers import WATCHERS
from stepwell.frontend.importer.imported import Imported
from stepwell.internals.dynamo import keeping_traced_frames
from stepwell.lowering.settings import Observer, Settings
from stepwell.report.dynamo import DynamoLog
from stepwell.report.recording import Recording
from stepwell.report.report import Report


@contextmanager
def watching(lists_at_once: bool = False) -> Iterator[Report]:
    recording = Recording()
    recording.dynamo = dynamo = DynamoLog()

    @contextmanager
    def watcher(imported: Imported, settings: Settings) -> Iterator[Observer]:
        dynamo.catch_up()
        with recording.recorder(imported.module, settings) as recorder:
            yield recorder
        recording.fallbacks += imported.fallbacks
        if lists_at_once:
            recording.listings()

    WATCHERS.append(watcher)
    with keeping_traced_frames():
        try:
            yield Report(recording)
        finally:
            WATCHERS.remove(watcher)
            dynamo.catch_up()


def report_at_exit(destination: str) -> None:
    """`STEPWELL_REPORT`: "1" for standard error, or a file, which is a page if its name ends in ".html"."""
    path = None if destination == "1" else Path(destination).expanduser().absolute()
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise StepwellError(f"STEPWELL_REPORT must be 1, or a file in a folder that can be written: {path}")
    # At exit no worker process can start, so the kernels' code is listed as they come.
    report = (stack := ExitStack()).enter_context(watching(lists_at_once=True))

    def write() -> None:
        stack.close()
        is_child = multiprocessing.parent_process() is not None
        if path is None:
            print(report, file=sys.stderr)
        elif report.graphs or not is_child:
            tag = os.environ.get("RANK") or (str(os.getpid()) if is_child else "")
            own = path.with_stem(f"{path.stem}.{tag}") if tag else path
            if own.suffix.lower() in (".html", ".htm"):
                report.save_html(own)
            else:
                own.write_text(f"{report}\n", encoding="utf-8")
            outcome = f"{len(report.graphs)} graph(s)" if report.graphs else "nothing was compiled"
            print(f"Stepwell's report ({outcome}) is in {own}", file=sys.stderr)

    atexit.register(write)
