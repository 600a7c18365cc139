"""All that is known of some compilations, from which a `Report` answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from stepwell.backends.compile import workers
from stepwell.backends.compile.listings import Listing, listing_of
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import as_file, source_comment
from stepwell.dialects.host.ops import Entry
from stepwell.lowering.settings import Settings
from stepwell.report.recorder import Recorder, Row

if TYPE_CHECKING:
    from stepwell.frontend.importer.fallback import Fallback
    from stepwell.report.dynamo import DynamoLog
    from stepwell.report.roofline import Rooflines
    from stepwell.report.timing import Stopwatch

_COMMENTS = {"llvm": ";", "ptx": "//"}


def levels_of(target: str) -> list[str]:
    return ["graph", "loop", *(["cpu", "llvm"] if target == "cpu" else ["gpu", "llvm", "ptx"])]


class Recording:
    def __init__(self, target: str | None = None) -> None:
        self.graphs: list[Recorder] = []
        self.fallbacks: list[Fallback] = []
        self.dynamo: DynamoLog | None = None
        self.stopwatch: Stopwatch | None = None
        self._target = target
        self._listings: dict[str, Listing] = {}

    @property
    def targets(self) -> list[str]:
        found = dict.fromkeys(graph.settings.target for graph in self.graphs)
        return [self._target] if self._target else list(found)

    @property
    def levels(self) -> list[str]:
        found = {level for target in self.targets or ["cpu", "sm_90"] for level in levels_of(target)}
        return [level for level in ("graph", "loop", "gpu", "cpu", "llvm", "ptx") if level in found]

    def require_level(self, level: str) -> None:
        if level not in self.levels:
            raise StepwellError(
                f"{level!r} is not a level of the target {' or '.join(map(repr, self.targets))}; "
                f"choose from {', '.join(map(repr, self.levels))}"
            )

    @contextmanager
    def recorder(self, module: Module, settings: Settings) -> Iterator[Recorder]:
        """For the time that `module` is lowered. Its entry gets a name that no other graph here has."""
        entries = [entry for entry in module.find(Entry) if not entry.is_region]
        for entry in entries if self.graphs else ():
            entry.label += f"_{len(self.graphs)}"
        yield (recorder := Recorder(entries[0].label if entries else "kernels", settings))
        recorder.finish(module)
        self.graphs.append(recorder)

    def rooflines(self) -> "Rooflines | None":
        if self.stopwatch is None:
            return None
        from stepwell.report.roofline import Rooflines  # Only timing needs torch.

        costs = {name: facts.cost for graph in self.graphs for name, facts in graph.kernels.items()}
        return Rooflines(self.stopwatch, costs)

    def rows(self, level: str) -> dict[str, list[list[Row]]]:
        """Each function's last lines at "graph", "loop" or "tile", once for each graph that has it."""
        found: dict[str, list[list[Row]]] = {}
        for graph in self.graphs:
            for label, rows in graph.rows.get(level, {}).items():
                found.setdefault(label, []).append(rows)
        return found

    def listings(self) -> dict[str, Listing]:
        """The code of every kernel. LLVM is slow, so it is made only when someone asks."""
        texts = {
            label: "\n".join(row.text for row in graph.rows["tile"][label])
            for graph in self.graphs
            for label in graph.tiled_kernels
        }
        jobs = {
            label: partial(listing_of, text) for label, text in texts.items() if label not in self._listings
        }
        workers.run_all(jobs, self._listings.__setitem__)
        return {label: self._listings[label] for label in texts}

    def listing(self, label: str) -> Listing:
        return self._listings.get(label) or self.listings()[label]

    def text(self, level: str, with_sources: bool = False) -> str:
        """The text at the end of a level. Kernels with one label are one kernel."""
        self.require_level(level)

        def comment(row: Row) -> str:
            return source_comment(row.mark) if with_sources else ""

        if level not in _COMMENTS:
            functions = self.rows(level if level in ("graph", "loop") else "tile").values()
            return as_file("\n".join(row.text + comment(row) for row in rows) for rows, *_ in functions)
        texts, tiles = [], self.rows("tile")
        for label, listing in self.listings().items():
            if lines := listing.ptx if level == "ptx" else listing.llvm:
                comments = [comment(row).replace("#", _COMMENTS[level], 1) for row in tiles[label][0]]
                code = "".join(f"{text}{'' if n is None else comments[n]}\n" for text, n in lines)
                texts.append(f"{_COMMENTS[level]} kernel {label}\n{code}")
        return "\n".join(texts)
