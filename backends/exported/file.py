"""The `.stepwell` file, which is a safetensors file.

It holds the weights under their own names, and the rest as tensors of bytes under `stepwell/`:

| Entry | Holds |
|---|---|
| `stepwell/manifest.json` | the interface, the options, and what the code needs of a machine |
| `stepwell/graphs/N.sw` | each program's graph, from which any later release can compile it again |
| `stepwell/programs/N.sw`, `stepwell/kernels/N/NAME` | its host program, and the code of each kernel |

Its metadata has the format's version, and a CRC-32 of each entry.
"""

import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stepwell.backends.binary import Binary
from stepwell.backends.exported.code import Code, Requirements
from stepwell.backends.exported.interface import Interface
from stepwell.dialects.core.errors import StepwellError

FORMAT_VERSION = 1

_MANIFEST, _GRAPH, _PROGRAM = "stepwell/manifest.json", "stepwell/graphs/{}.sw", "stepwell/programs/{}.sw"
_KERNELS = "stepwell/kernels/"


@dataclass(frozen=True)
class Description:
    """All of a model that does not depend on the machine, apart from its weights."""

    graphs: list[str]
    interface: Interface
    traced_on: str
    """The device that the graphs' calls of ATen name."""
    skip_passes: list[str]


def _checksum(entry: Tensor) -> str:
    memory = entry.reshape(-1).view(torch.uint8).numpy() if entry.numel() else np.empty(0, np.uint8)
    return f"{entry.dtype}{list(entry.shape)} {zlib.crc32(memory.data):08x}"


def require_writable(path: object) -> None:
    """So that a mistyped path does not cost a whole compilation."""
    if not isinstance(path, str | os.PathLike):
        raise StepwellError(
            f"path must name a file, such as 'model.stepwell', and is a {type(path).__name__}"
        )
    if (place := Path(path)).is_dir():
        raise StepwellError(f"{place} is a folder; name a file in it")
    if not os.access(place.parent, os.W_OK):
        raise StepwellError(f"{place} cannot be written, as its folder is missing or read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only once it is whole."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes a file that only its owner can read.
        yield partial
        partial.chmod(mode)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise StepwellError(
            f"{path} cannot be written: {getattr(error, 'strerror', None) or error}"
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def write(path: Path, model: Description, code: Code, weights: Sequence[Tensor]) -> None:
    manifest = asdict(model) | {"requirements": asdict(code.requirements)}
    texts = {_GRAPH.format(n): text for n, text in enumerate(manifest.pop("graphs"))}
    texts |= {_PROGRAM.format(n): text for n, text in enumerate(code.programs)}
    texts[_MANIFEST] = json.dumps(manifest)
    parts = {name: text.encode() for name, text in texts.items()}
    parts |= {_KERNELS + label: binary.serialised() for label, binary in code.binaries.items()}
    entries = {name: torch.frombuffer(bytearray(part), dtype=torch.uint8) for name, part in parts.items()}
    storages = set()
    for operand, weight in zip(model.interface.weights, weights, strict=True):
        entry = weight.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = entry.untyped_storage().data_ptr()
        entries[operand.name] = entry.clone() if storage in storages else entry  # safetensors refuses views.
        storages.add(storage)
    checksums = json.dumps({name: _checksum(entry) for name, entry in entries.items()})
    with replacing(path) as partial:
        save_file(entries, partial, {"format": "pt", "stepwell": str(FORMAT_VERSION), "checksums": checksums})


def open_safetensors(path: str | os.PathLike[str], what: str) -> Any:
    try:
        Path(path).open("rb").close()  # The library's own errors do not say why.
        return safe_open(path, "pt")
    except OSError as error:
        raise StepwellError(f"{os.fspath(path)} cannot be read: {error.strerror or error}") from None
    except SafetensorError as error:
        raise StepwellError(
            f"{os.fspath(path)} is not {what}, or is truncated or damaged ({error})"
        ) from None


class File:
    """An open `.stepwell` file. Each entry is checked when it is read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self._file = os.fspath(path), open_safetensors(path, "a file from stepwell.export")
        metadata = self._file.metadata() or {}
        if not metadata.keys() & {"stepwell", "checksums"}:
            raise StepwellError(f"{self.name} holds only weights, and is not a file from stepwell.export")
        try:
            if not 1 <= (version := int(metadata["stepwell"])) <= FORMAT_VERSION:
                raise StepwellError(
                    f"{self.name} has format version {version}, and this Stepwell reads up to "
                    f"{FORMAT_VERSION}; upgrade Stepwell"
                )
            self._checksums: Mapping[str, str] = json.loads(metadata["checksums"])
        except (KeyError, ValueError):
            raise self._damaged("its metadata") from None
        if set(self._checksums) != set(self._file.keys()):
            raise self._damaged("its list of entries")
        manifest = json.loads(self._bytes(_MANIFEST))
        self.requirements = Requirements(**manifest.pop("requirements"))
        interface = Interface.from_json(manifest.pop("interface"))
        self.description = Description(self._texts(_GRAPH, interface), interface, **manifest)

    def code(self) -> Code:
        """Only for a machine that meets the requirements."""
        names = (name for name in self._checksums if name.startswith(_KERNELS))
        binaries = {name.removeprefix(_KERNELS): Binary.deserialised(self._bytes(name)) for name in names}
        return Code(self._texts(_PROGRAM, self.description.interface), binaries, self.requirements)

    def tensor(self, name: str) -> Tensor:
        """It lies in the file's own pages."""
        entry: Tensor = self._file.get_tensor(name)
        if _checksum(entry) != self._checksums[name]:
            raise self._damaged(f"the entry {name}")
        return entry

    def _texts(self, pattern: str, interface: Interface) -> list[str]:
        return [self._bytes(pattern.format(n)).decode() for n in range(len(interface.signatures))]

    def _bytes(self, name: str) -> bytes:
        return self.tensor(name).numpy().tobytes()

    def _damaged(self, part: str) -> StepwellError:
        return StepwellError(
            f"{self.name} is damaged: {part} is not as it was written; copy or export it again"
        )
