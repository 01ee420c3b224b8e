"""Things that happen beside a stream's answers, such as a lost camera or a change of state."""

from collections import Counter
from collections.abc import Callable, Mapping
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
    "webhook_lost",
    "webhook_back",
    "sink_behind",
    "sink_failed",
    "uncertain_full",
    "items_full",
    "too_many_objects",
    "frame_gap",
    "uninspected",
    "other_region",
    "zones_changed",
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
VERDICTS = {False: "good", True: "defective", None: "uninspected"}  # by `defect`

ItemCounts = Mapping[tuple[str | None, str | None], int]  # by label and direction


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
        return {"event": self.kind, **self.details(), "timestamp": self.timestamp, **place, "event_id": self.event_id}

    def without_picture(self) -> "Event":
        """Return what an output should hold on to if it has no use for a picture."""
        return self

    def details(self) -> dict[str, Any]:
        """Return the record's fields that depend on its kind."""
        return {"message": self.message}


@dataclass(frozen=True, kw_only=True)
class StateEvent(Event):
    """A zone's label or verdict has changed."""

    label: str | None
    confidence: float
    previous: str | None
    time: float  # seconds into the stream
    verdict: Mapping[str, Any] = field(default_factory=dict)  # `defect` and the like, if the model inspects

    @classmethod
    def of(
        cls,
        label: str | None,
        confidence: float,
        previous: str | None,
        time: float,
        zone: str | None,
        verdict: Mapping[str, Any] = {},
    ) -> Event:
        message = label or "unknown"
        return cls(
            "state",
            message,
            zone=zone,
            label=label,
            confidence=confidence,
            previous=previous,
            time=time,
            verdict=verdict,
        )

    def details(self) -> dict[str, Any]:
        state = {"label": self.label, "confidence": self.confidence, "previous": self.previous, **self.verdict}
        return {"state": state, "time": self.time}


@dataclass(frozen=True, kw_only=True)
class TotalsEvent(Event):
    """How many items of each kind a zone has seen."""

    counts: dict[str, int]  # by label
    unknown: int
    directions: dict[str, dict[str, Any]]  # with a line, `counts` and `unknown` for each direction
    since: str  # when it was last reset
    verdicts: dict[str, int] = field(default_factory=dict)  # `good`, `defective` and `uninspected`, once there is one

    @classmethod
    def of(
        cls, items: ItemCounts, since: str, camera: str, zone: str | None, verdicts: Mapping[str, int] = {}
    ) -> "TotalsEvent":
        ways = sorted({way for _, way in items if way})
        directions = {way: _by_label({key: n for key, n in items.items() if key[1] == way}) for way in ways}
        whole = _by_label(items)
        named = [*whole["counts"].items(), ("unknown", whole["unknown"])]
        verdicts = {name: verdicts.get(name, 0) for name in VERDICTS.values() if verdicts}
        named += [(name, count) for name, count in verdicts.items() if name != "good"]
        message = ", ".join(f"{label} {count}" for label, count in named if count) or "no items"
        return cls(
            "totals", message, camera=camera, zone=zone, directions=directions, since=since, verdicts=verdicts, **whole
        )

    def details(self) -> dict[str, Any]:
        directions = {"directions": self.directions} if self.directions else {}
        return {"counts": self.counts, "unknown": self.unknown, **self.verdicts, **directions, "since": self.since}


def _by_label(items: ItemCounts) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for (label, _), count in items.items():
        counts[label or ""] += count
    unknown = counts.pop("", 0)
    return {"counts": dict(sorted(counts.items())), "unknown": unknown}


Emit = Callable[[Event], None]  # any thread may call it
