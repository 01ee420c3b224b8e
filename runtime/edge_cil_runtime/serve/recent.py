"""The newest items with their pictures, to look at and to teach from. They are held in memory only."""

from collections import deque
from dataclasses import dataclass

from edge_cil_runtime.events import Event
from edge_cil_runtime.results import ItemEvent
from edge_cil_runtime.serve.pictures import encode
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.uncertain import seen_picture

KEPT_ITEMS = 200
PICTURE_SIDE = 512


@dataclass(frozen=True)
class RecentItem:
    event: Event
    jpeg: bytes


class RecentItems(Sink):
    needs_crops = True

    def __init__(self) -> None:
        self._items: deque[RecentItem] = deque(maxlen=KEPT_ITEMS)

    def newest_first(self) -> list[RecentItem]:
        return list(reversed(self._items.copy()))

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent):
            image = seen_picture(event)
            image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
            self._items.append(RecentItem(event.without_picture(), encode(image, "JPEG", quality=92)))
