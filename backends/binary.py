"""What compiling one kernel gives, and what the cache keeps."""

import marshal
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Binary:
    host_code: bytes
    """An object file that defines the kernel's label: a CPU kernel itself, or a GPU kernel's launcher."""
    cubin: bytes = b""
    shared_bytes: int = 0
    is_dependent: bool = False
    """Whether it waits for the previous kernel itself, and so allows programmatic dependent launch."""
    aligned: tuple[int, ...] = ()
    """The buffers that must start at a multiple of 16 bytes, by position."""
    written: tuple[int, ...] = ()

    def serialised(self) -> bytes:
        return marshal.dumps(astuple(self))

    @classmethod
    def deserialised(cls, payload: bytes) -> "Binary":
        return cls(*marshal.loads(payload))
