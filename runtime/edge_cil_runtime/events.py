"""Things that happen beside a stream's answers, such as a lost camera or a change of state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal
from uuid import uuid4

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
    "state",
    "item",
    "totals",
]
FINDINGS = ("state", "item", "totals")  # these tell what the camera saw; the others are notices, which are logged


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
    zone: str | None = None
    event_id: str = field(default_factory=lambda: uuid4().hex, compare=False)  # it lets a receiver drop repeats

    def to_dict(self) -> dict[str, Any]:
        place = {"camera": self.camera} | ({"zone": self.zone} if self.zone else {})
        return {"event": self.kind, **self._details(), "timestamp": self.timestamp, **place, "event_id": self.event_id}

    def _details(self) -> dict[str, Any]:
        return {"message": self.message}


@dataclass(frozen=True, kw_only=True)
class StateEvent(Event):
    """A zone's label has changed."""

    label: str | None
    confidence: float
    previous: str | None
    time: float  # seconds into the stream

    @classmethod
    def of(cls, label: str | None, confidence: float, previous: str | None, time: float, zone: str | None) -> Event:
        message = label or "unknown"
        return cls("state", message, zone=zone, label=label, confidence=confidence, previous=previous, time=time)

    def _details(self) -> dict[str, Any]:
        state = {"label": self.label, "confidence": self.confidence, "previous": self.previous}
        return {"state": state, "time": self.time}


Emit = Callable[[Event], None]  # any thread may call it
