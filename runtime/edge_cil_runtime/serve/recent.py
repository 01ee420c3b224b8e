"""The newest items and rejects with their pictures, to look at and to teach from. They are held in memory only."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import time_ns
from typing import Any
from uuid import uuid4

from edge_cil_runtime.drawing import draw_inspection
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inspection.verdict import Verdict
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.serve.pictures import LARGE_SIDE, encode_photo, encode_preview, shrunk
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.uncertain import seen_picture

KEPT_ITEMS, KEPT_REJECTS = 200, 50
PICTURE_SIDE = 512
BACKLOG = 100  # pictures that wait to be encoded


@dataclass(frozen=True)
class RecentItem:
    record: dict[str, Any]
    jpeg: bytes
    verdict: Verdict | None  # in the pixels of the picture, before it was shrunk
    model: Model  # the one that saw it

    @classmethod
    def of(cls, record: dict[str, Any], seen: Result | ItemEvent, model: Model) -> "RecentItem":
        verdict = seen.answer.inspection
        jpeg = encode_photo(seen_picture(seen), PICTURE_SIDE if verdict is None else LARGE_SIDE)
        if not isinstance(verdict, Verdict):
            return cls(record, jpeg, None, model)
        left, top, right, bottom = seen.box if isinstance(seen, ItemEvent) else verdict.box
        return cls(record, jpeg, verdict.moved(-left, -top, (right - left, bottom - top)), model)

    def with_heat_map(self) -> bytes:
        image = shrunk(open_image(self.jpeg), PICTURE_SIDE)
        draw_inspection(image, [self.verdict] if self.verdict else [])
        return encode_preview(image)


class RecentItems:
    """Rejects have a list of their own, so that good parts do not push them out."""

    def __init__(self) -> None:
        self.items: deque[RecentItem] = deque(maxlen=KEPT_ITEMS)
        self.rejects: deque[RecentItem] = deque(maxlen=KEPT_REJECTS)
        self.version = 0

    def add(self, item: RecentItem) -> None:
        if item.record["event"] == "item":
            self.items.appendleft(item)
        if item.record["item"].get("defect"):
            self.rejects.appendleft(item)
        self.version = time_ns() // 1000

    def find(self, event_id: str) -> RecentItem | None:
        return next(
            (one for one in (*self.items.copy(), *self.rejects.copy()) if one.record["event_id"] == event_id), None
        )


class ItemCollector(Sink):
    """One camera's items. In a zone that counts none, a reject is the first frame of a run of defects."""

    needs_pictures = needs_crops = True

    def __init__(self, recent: RecentItems, pipeline: Pipeline) -> None:
        self._recent, self._pipeline = recent, pipeline
        self._encoder, self._room = ThreadPoolExecutor(1, "items"), threading.Semaphore(BACKLOG)
        self._rejecting: dict[str | None, bool] = {}  # by zone

    def on_result(self, result: Result) -> None:
        if result.totals or result.uninspected == "budget":
            return
        before, self._rejecting[result.zone] = self._rejecting.get(result.zone), bool(result.defect)
        if result.defect and not before:
            place = {"camera": result.camera} | ({"zone": result.zone} if result.zone else {})
            item = {"label": result.label, "confidence": result.confidence, **result.inspected.to_dict()}
            record = {"event": "reject", "item": item, "timestamp": result.timestamp, **place, "event_id": uuid4().hex}
            self._add(record, result)

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent):
            self._add(event.to_dict(), event)

    def close(self) -> None:
        self._encoder.shutdown()

    def _add(self, record: dict[str, Any], seen: Result | ItemEvent) -> None:
        model = next((zone.model for zone in self._pipeline.zones if zone.name == seen.zone), self._pipeline.model)
        if self._room.acquire(blocking=False):
            added = self._encoder.submit(lambda: self._recent.add(RecentItem.of(record, seen, model)))
            added.add_done_callback(lambda _: self._room.release())
