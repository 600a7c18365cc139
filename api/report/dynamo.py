"""What Dynamo did with the frames that it met: graph breaks, recompiles, and frames left in eager."""

import re
from typing import Any

from stepwell.internals.dynamo import graph_breaks, traced_frames
from stepwell.report.records import Event

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")
_EXPLANATION = re.compile(r"^\s*Explanation: (.*)", re.MULTILINE)


def _brief(reason: str) -> str:
    """Dynamo's heading and its explanation, without the hints and stacks that follow."""
    heading, explanation = reason.strip().partition("\n")[0], _EXPLANATION.search(reason)
    return f"{heading}: {explanation[1]}" if explanation else heading


class DynamoLog:
    """Dynamo's records since this was made. They cover every backend, not only ours."""

    def __init__(self) -> None:
        self.graph_breaks: list[Event] = []
        self.recompiles: list[Event] = []
        self.eager_frames: list[Event] = []
        self._seen = {id(record): record for record in (*graph_breaks(), *traced_frames())}
        self._frames: dict[str, Any] = {}

    def _new(self, records: list[Any]) -> list[Any]:
        new = [record for record in records if id(record) not in self._seen]
        self._seen |= {id(record): record for record in new}
        return new

    def catch_up(self) -> None:
        for record in self._new(graph_breaks()):
            location = "".join(f"{frame.filename}:{frame.lineno}" for frame in record.user_stack[-1:])
            if (event := Event(location, _brief(record.reason))) not in self.graph_breaks:
                self.graph_breaks.append(event)
        # The record of a frame that is over the recompile limit does not name its function.
        frames = traced_frames()
        self._frames |= {self._frame_of(record): record for record in frames if record.co_name}
        for record in self._new(frames):
            named = self._frames.get(self._frame_of(record))
            if named is None or record.is_forward is False:
                continue
            location = f"{named.co_filename}:{record.fail_user_frame_lineno or named.co_firstlineno}"
            name = _RESUMED.sub(r"\1, after a break", named.co_name)
            if record.fail_reason or record.has_guarded_code is False:
                reason = _brief(record.fail_reason or "Dynamo skipped it")
                self.eager_frames.append(Event(location, f"{name}: {reason}"))
            elif record.recompile_reason:
                guard = _brief(record.recompile_reason).partition(": ")[2].partition("  #")[0].strip()
                self.recompiles.append(Event(location, f"{name}: {guard or _brief(record.recompile_reason)}"))

    def _frame_of(self, record: Any) -> str:
        return str(record.compile_id).partition("/")[0]
