"""What tuning found for one kernel on one kind of GPU, as JSON in the cache."""

import json
from dataclasses import asdict, dataclass

from stepwell.backends.cache import TUNING
from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.parser import Parser
from stepwell.dialects.core.printer import print_attribute, print_ops
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.schedule import Schedule

VERSION = 1


@dataclass(frozen=True)
class Record:
    kernel: str
    device: str
    schedule: Schedule
    microseconds: float

    def serialised(self) -> bytes:
        return json.dumps(
            {"version": VERSION, **asdict(self), "schedule": print_attribute(self.schedule)}
        ).encode()

    @classmethod
    def deserialised(cls, payload: bytes) -> "Record | None":
        """None for the record of a later release."""
        fields = json.loads(payload)
        if fields.pop("version") > VERSION:
            return None
        try:
            return cls(**fields | {"schedule": Parser(fields["schedule"]).attribute(Schedule)})
        except IRError:
            return None


def key_of(kernel: Kernel, device: str) -> str:
    """Neither size hints, the direction nor the name count, so a new length tunes nothing."""
    bare = kernel.clone({})
    bare.label, bare.size_hints, bare.schedule, bare.backwards = "kernel", {}, None, False
    return TUNING.key_of(print_ops([bare]).partition("\n")[2], device)


def read(key: str) -> Record | None:
    payload = TUNING.read(key)
    return Record.deserialised(payload) if payload else None


def write(key: str, record: Record) -> None:
    TUNING.write(key, record.serialised())
