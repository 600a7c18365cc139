"""Compiled kernels on disk. An entry that is missing, damaged or cannot be written costs only a compile."""

import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path

import llvmlite

import stepwell.backends
import stepwell.dialects
import stepwell.lowering

log = logging.getLogger("stepwell")

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("STEPWELL_CACHE_DIR") or Path(caches, "stepwell")).expanduser()


@cache
def _compiler_version() -> str:
    """A digest of the compiler's own source, so that editing a pass needs no new version number."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for package in (stepwell.dialects, stepwell.lowering, stepwell.backends):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join((_compiler_version(), *parts)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / "kernels" / key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == hashlib.sha256(key.encode() + payload).digest() else None


def write(key: str, payload: bytes) -> None:
    folder = directory() / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            Path(staging, key).write_bytes(hashlib.sha256(key.encode() + payload).digest() + payload)
            Path(staging, key).replace(folder / key)
    except OSError as error:
        _warn_unwritable(folder, error.strerror)


@cache
def _warn_unwritable(folder: Path, cause: str) -> None:
    log.warning("kernels are not cached, as %s cannot be written (%s); set STEPWELL_CACHE_DIR", folder, cause)
