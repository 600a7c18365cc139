"""Letting reports see the graphs that `torch.compile` hands us."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from stepwell.backends.compile.driver import Executable, compile_module
from stepwell.frontend.diagnostics.crashes import leaving_ir_on_crash
from stepwell.frontend.importer.imported import Imported
from stepwell.lowering.settings import Observer, Settings, together

Watcher = Callable[[Imported, Settings], AbstractContextManager[Observer]]

WATCHERS: list[Watcher] = []
"""Shared by all threads, as autograd compiles a backward graph in one of its own."""


def compile_watched(imported: Imported, settings: Settings) -> Executable:
    with leaving_ir_on_crash(imported.module, settings), ExitStack() as stack:
        observers = [stack.enter_context(watcher(imported, settings)) for watcher in list(WATCHERS)]
        return compile_module(imported.module, settings, together(*observers))
