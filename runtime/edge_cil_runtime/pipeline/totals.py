"""How many items of each kind a camera has seen, and the file that keeps this over a restart."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from edge_cil_runtime.events import Event, TotalsEvent, timestamp
from edge_cil_runtime.items.counted import Counted
from edge_cil_runtime.model.files import Damaged, write_atomically
from edge_cil_runtime.model.manifest import ClassEntry
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink


class _Count(BaseModel):
    label: str | None
    direction: str | None
    count: NonNegativeInt
    class_id: str | None = None


class InView(BaseModel):
    """The counted things that may still be in view, with their boxes in the frame's pixels."""

    things: list[Counted] = []
    seen: float = 0.0  # as a Unix time


class _Stored(BaseModel):
    since: str
    counts: list[_Count]
    verdicts: dict[str, NonNegativeInt] = {}
    in_view: InView = InView()


_FILE = TypeAdapter(dict[str, _Stored])  # by zone; "" is a camera without zones


class Totals:
    """Any thread may read or reset it."""

    def __init__(self, camera: str) -> None:
        self.camera = camera
        self.zones: list[str | None] = []  # those that count items
        self._lock = threading.RLock()
        self._counts: dict[str, Counter[tuple[str | None, str | None]]] = {}  # by label and direction
        self._verdicts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._names: defaultdict[str, dict[str, str]] = defaultdict(dict)  # of the zone's classes now, by id
        self._ids: defaultdict[str, dict[str | None, str]] = defaultdict(dict)  # by name, former names included
        self._since: dict[str, str] = {}
        self._in_view: defaultdict[str, InView] = defaultdict(InView)
        self.changes = 0  # it grows with each one

    def count_in(self, zones: list[str | None]) -> None:
        """A zone that has counted before goes on from its totals."""
        with self._lock:
            for zone in zones:
                self._counts.setdefault(zone or "", Counter())
                self._since.setdefault(zone or "", timestamp())
            self.zones = zones

    def follow(self, zone: str | None, classes: Sequence[ClassEntry]) -> None:
        """Take the classes of a zone's model. A renamed class keeps its counts."""
        with self._lock:
            self._names[zone or ""] = {entry.id: entry.name for entry in classes}
            self._rename(zone or "")

    def add(self, zone: str | None, label: str | None, direction: str | None, verdict: str | None = None) -> None:
        with self._lock:
            self._verdicts[zone or ""].update(filter(None, [verdict]))
            self._counts[zone or ""][self._name_now(zone or "", label), direction] += 1
            self.changes += 1

    def in_view(self, zone: str | None) -> InView:
        with self._lock:
            return self._in_view[zone or ""]

    def set_in_view(self, zone: str | None, in_view: InView) -> None:
        with self._lock:
            self._in_view[zone or ""] = in_view
            self.changes += 1

    def reset(self, zone: str | None) -> TotalsEvent:
        """Return the totals as they were, so that no item falls between reading and resetting them."""
        with self._lock:
            before = self.of(zone)
            self._verdicts.pop(zone or "", None)
            self._counts[zone or ""], self._since[zone or ""] = Counter(), timestamp()
            self.changes += 1
        return before

    def of(self, zone: str | None = None) -> TotalsEvent:
        with self._lock:
            return TotalsEvent.of(
                dict(self._counts[zone or ""]), self._since[zone or ""], self.camera, zone, self._verdicts[zone or ""]
            )

    def load(self, path: Path) -> None:
        """The file's other zones are kept too, for the day when they are used again."""
        try:
            stored = _FILE.validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf")) if path.exists() else {}
        except ValidationError as error:
            raise Damaged(path, "it holds no totals; delete it to count from zero") from error
        with self._lock:
            for zone, one in stored.items():
                self._counts[zone] = Counter({(row.label, row.direction): row.count for row in one.counts})
                self._since[zone], self._verdicts[zone] = one.since, Counter(one.verdicts)
                self._in_view[zone] = one.in_view
                self._ids[zone] = {row.label: row.class_id for row in one.counts if row.class_id}
                self._rename(zone)

    def to_json(self) -> bytes:
        with self._lock:
            stored = {
                zone: _Stored(
                    since=self._since[zone],
                    verdicts=self._verdicts[zone],
                    in_view=self._in_view[zone],
                    counts=[
                        _Count(label=label, direction=way, count=n, class_id=self._ids[zone].get(label))
                        for (label, way), n in counts.items()
                    ],
                )
                for zone, counts in self._counts.items()
            }
        return _FILE.dump_json(stored)

    def _name_now(self, zone: str, label: str | None) -> str | None:
        """An item that was in view during a rename still has the old name. A forgotten class keeps its last one."""
        return self._names[zone].get(self._ids[zone].get(label, ""), label)

    def _rename(self, zone: str) -> None:
        counts: Counter[tuple[str | None, str | None]] = Counter()
        for (label, direction), count in self._counts[zone].items():
            counts[self._name_now(zone, label), direction] += count
        before = self._ids[zone]
        ids = before | {name: id_ for id_, name in self._names[zone].items()}
        if counts != self._counts[zone] or any(ids.get(label) != before.get(label) for label, _ in counts):
            self.changes += 1
        self._counts[zone], self._ids[zone] = counts, ids


class TotalsFile(Sink):
    """Writes the newest totals, so one write covers all the items that came during the last."""

    def __init__(self, totals: Totals, path: Path) -> None:
        self._totals, self._path, self._written = totals, path, totals.changes
        totals.load(path)  # this may rename counts, or give them ids

    def on_frame(self, results: Sequence[Result]) -> None:
        self._write()

    def on_event(self, event: Event) -> None:
        self._write()

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        if (changes := self._totals.changes) != self._written:
            write_atomically(self._path, self._totals.to_json())
            self._written = changes
