"""Things that happen beside a stream's answers, such as a lost camera."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

EventKind = Literal[
    "camera_lost",
    "camera_back",
    "unreadable",
    "broker_lost",
    "broker_back",
    "sink_behind",
    "sink_failed",
    "uncertain_full",
    "correction_started",
    "correction_ended",
    "not_adapting",
    "adaptation_failed",
    "adaptation_rolled_back",
    "model_unreadable",
    "synced",
    "sync_failed",
]


def timestamp(seconds: float | None = None) -> str:
    """Format a Unix time, or the present, as local time in ISO 8601 with its offset."""
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Event:
    kind: EventKind
    message: str
    timestamp: str = field(default_factory=timestamp)
    camera: str | None = None  # the pipeline fills this in

    def to_dict(self) -> dict[str, Any]:
        return {"event": self.kind, "message": self.message, "timestamp": self.timestamp, "camera": self.camera}


Emit = Callable[[Event], None]  # any thread may call it
