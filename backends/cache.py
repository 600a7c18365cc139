"""What one process leaves on disk for the next. An entry that is missing, damaged or unwritable is a miss.

Each entry is one file, which appears by an atomic rename and carries a checksum, so nothing needs a lock.
"""

import hashlib
import logging
import os
import re
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from weakref import WeakSet

import llvmlite

from stepwell.dialects.core.errors import StepwellError

log = logging.getLogger("stepwell")

DEFAULT_MEGABYTES = 2000

PACKAGES = (
    *("stepwell", "stepwell.dialects", "stepwell.internals"),
    *("stepwell.lowering", "stepwell.backends", "stepwell.frontend"),
)
"""In a checkout, each has a folder of its own."""

_HEADER = b"stepwell cache 1\n"
_SEAL_BYTES = len(_HEADER) + hashlib.sha256().digest_size
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")
"""Nothing else is counted or deleted, as the folder may be one that the user has other files in."""

_room: dict[Path, int] = {}
"""The bytes that this process may still write to a cache before it has to measure it again."""
_warned: set[Path] = set()


def directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("STEPWELL_CACHE_DIR") or Path(caches, "stepwell")).expanduser()


def cap() -> int:
    """The most bytes that the sections which are not precious may take."""
    megabytes = os.environ.get("STEPWELL_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise StepwellError(
            f"STEPWELL_CACHE_MB is {megabytes!r}; give a whole number of megabytes, such as 500"
        )
    return int(megabytes) * 10**6


@cache
def compiler_version() -> str:
    """A digest of all of the compiler's source, so that editing a pass needs no new version number."""
    digest, specs = hashlib.sha256(llvmlite.__version__.encode()), map(find_spec, PACKAGES)
    folders = [Path(folder) for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    for source in dict.fromkeys(source for folder in folders for source in sorted(folder.rglob("*.py"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _seal(key: str, payload: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + payload).digest()


def is_trusted(status: os.stat_result) -> bool:
    """Entries hold machine code, so one that another user could have written is never used."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _warn(problem: str) -> None:
    if directory() not in _warned:
        _warned.add(directory())
        log.warning("%s. `stepwell doctor` says how to mend it.", problem)


def read_trusted(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if is_trusted(os.fstat(file.fileno())):
                return file.read()
            _warn(f"Stepwell ignores the entries in {path.parent} that other users could have written")
    except OSError:
        pass
    return None


class Carrier(ABC):
    """Takes entries to another machine. It is told of those in use, and asked for those that are missing."""

    @abstractmethod
    def note(self, name: str, entry: bytes) -> None: ...

    @abstractmethod
    def find(self, name: str) -> Iterator[bytes]: ...


CARRIERS = WeakSet[Carrier]()


@dataclass(frozen=True)
class Section:
    """A folder of the cache, for one kind of entry."""

    name: str
    precious: bool = False
    """The entries were measured, and cannot simply be computed again. They outlive upgrades, the cap and a
    plain `stepwell cache clear`, so whoever reads one must check that it still makes sense."""

    @property
    def folder(self) -> Path:
        return directory() / self.name

    def key_of(self, *parts: str) -> str:
        """`parts` are all that the entry depends on, apart from the compiler itself."""
        return hashlib.sha256(
            repr(("" if self.precious else compiler_version(), *parts)).encode()
        ).hexdigest()

    def _candidates(self, key: str) -> Iterator[bytes]:
        if entry := read_trusted(self.folder / key):
            with suppress(OSError):
                os.utime(self.folder / key)  # The cap drops what was used longest ago.
            yield entry
        for carrier in list(CARRIERS):
            with suppress(OSError):
                yield from carrier.find(f"{self.name}-{key}")

    def _tell_carriers(self, key: str, entry: bytes) -> None:
        for carrier in list(CARRIERS):
            carrier.note(f"{self.name}-{key}", entry)

    def read(self, key: str) -> bytes | None:
        for entry in self._candidates(key):
            if entry[:_SEAL_BYTES] == _seal(key, payload := entry[_SEAL_BYTES:]):
                self._tell_carriers(key, entry)
                return payload
        return None

    def write(self, key: str, payload: bytes) -> None:
        self._tell_carriers(key, _seal(key, payload) + payload)
        try:
            self.store(key, payload)
        except OSError as error:
            _warn(
                f"Stepwell will have to compile again, as {self.folder} cannot be written ({error.strerror})"
            )

    def store(self, key: str, payload: bytes) -> None:
        """As `write`, but a failure is an `OSError`."""
        entry, root = _seal(key, payload) + payload, directory()
        for folder in (root, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            with suppress(FileNotFoundError):  # Another process has cleared the cache meanwhile.
                os.replace(partial, self.folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        if not self.precious:
            _room[root] = _room.get(root, 0) - len(entry)
            if _room[root] < 0:
                _room[root] = _trim()

    def files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """The entries, and what killed writers have left."""
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                if _OUR_FILE.fullmatch(path.name):
                    yield path, path.stat()

    def clear(self) -> None:
        for path, _ in self.files():
            path.unlink(missing_ok=True)


KERNELS = Section("kernels")
GRAPHS = Section("graphs")
TUNING = Section("tuning", precious=True)
SECTIONS = (KERNELS, GRAPHS, TUNING)


def _trim() -> int:
    """Drops the entries used longest ago until a sixteenth of the cap is free, and gives that many bytes."""
    files = [file for section in SECTIONS if not section.precious for file in section.files()]
    room = cap() // 16
    excess = sum(status.st_size for _, status in files) + room - cap()
    for path, status in sorted(files, key=lambda file: file[1].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
    return room
