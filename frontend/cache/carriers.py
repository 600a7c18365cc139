"""Cache entries that travel: with `torch.compiler.save_cache_artifacts`, and in what `aot_compile` saves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.backends.cache import CARRIERS, Carrier, read_trusted
from stepwell.internals.artifacts import loaded_artifacts, record_artifact


class _TorchsArtifacts(Carrier):
    def note(self, name: str, entry: bytes) -> None:
        record_artifact(f"stepwell-{name}", entry)

    def find(self, name: str) -> Iterator[bytes]:
        return filter(None, map(read_trusted, loaded_artifacts(f"stepwell-{name}")))


class Luggage(Carrier):
    """The entries that one compiled function uses. They serve for as long as this object lives."""

    def __init__(self, entries: dict[str, bytes]) -> None:
        self.entries, self._packers = entries, set[int]()
        CARRIERS.add(self)

    @contextmanager
    def packing(self) -> Iterator[None]:
        self._packers.add(threading.get_ident())
        try:
            yield
        finally:
            self._packers.discard(threading.get_ident())

    def note(self, name: str, entry: bytes) -> None:
        if threading.get_ident() in self._packers:
            self.entries[name] = entry

    def find(self, name: str) -> Iterator[bytes]:
        return filter(None, [self.entries.get(name)])


CARRIERS.add(_ARTIFACTS := _TorchsArtifacts())
