"""`stepwell cache`: what the cache holds, and emptying it."""

from rich.filesize import decimal
from rich.table import Table

from stepwell.backends import cache
from stepwell.cli.terminal import console
from stepwell.dialects.core.errors import StepwellError


def usage(*sections: cache.Section) -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = [status.st_size for section in sections for _, status in section.files()]
    return len(sizes), sum(sizes)


def show() -> None:
    table = Table("Section", "Entries", "Size", "Kept", box=None, pad_edge=False)
    table.columns[1].justify = table.columns[2].justify = "right"
    for section in cache.SECTIONS:
        count, size = usage(section)
        kept = "until `clear --all`" if section.precious else f"within a shared cap of {decimal(cache.cap())}"
        table.add_row(section.name, str(count), decimal(size), kept)
    console().print(str(cache.directory()), soft_wrap=True)
    console().print(table)


def clear(everything: bool) -> None:
    doomed = [section for section in cache.SECTIONS if everything or not section.precious]
    count, size = usage(*doomed)
    try:
        for section in doomed:
            section.clear()
    except OSError as error:
        raise StepwellError(f"{error.filename} cannot be removed: {error.strerror}") from error
    console().print(f"Removed from {cache.directory()}: {count} entries, {decimal(size)}", soft_wrap=True)
    if kept := usage(*cache.SECTIONS)[0]:
        console().print(f"Kept: {kept} tuning records, which --all removes too")
