"""How the commands write: results to stdout, and progress and errors to stderr."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

PIPE_WIDTH = 120


def console(stderr: bool = False) -> Console:
    """Prints text as it is, since prompts and IR are full of what looks like markup."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if isinstance(made.file, io.TextIOWrapper) and made.file.errors != "backslashreplace":
        made.file.reconfigure(errors="backslashreplace")  # The locale may lack a character of the text.
    if not made.is_terminal:
        made.width = PIPE_WIDTH
    return made


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that announces a stage. A terminal shows it beside a clock, and a log gets a line."""
    errors = console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Redrawing competes with timed code for the interpreter, so it is rare.
    with Progress(
        *columns, console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal
    ) as display:
        task = display.add_task(title)

        def announce(stage: str) -> None:
            display.update(task, description=f"{title}: {stage}", refresh=True)
            if not errors.is_terminal:
                errors.print(f"{title}: {stage}")

        yield announce


def describe_device(device: str) -> str:
    import torch

    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    return f"{name}, torch {torch.__version__}"
