"""What both counters do with a frame before their own work: notice a break in the stream, and find the objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.finder import Finder
from edge_cil_runtime.items.item import MAX_OBJECTS, Classify, Step, area

WARNING_INTERVAL = 60.0  # seconds


class BaseCounter(ABC):
    def __init__(self, finder: Finder, ids: Iterator[int] | None) -> None:
        self._finder = finder
        self._ids = count(1) if ids is None else ids
        self._shape: tuple[int, ...] | None = None
        self._time = 0.0
        self._warned = -np.inf

    def update(
        self,
        picture: np.ndarray,
        time: float,
        classify: Classify,
        empty: str | None = None,
        found: Sequence[FoundObject] | None = None,
    ) -> Step:
        """See `Counter.update`."""
        broken = self._shape is not None and (picture.shape != self._shape or time < self._time)
        last = self.finish(classify, empty) if broken else Step()
        if self._shape is None:
            self._start(picture)
        self._shape, self._time = picture.shape, time
        objects = self._finder.find(picture, time) if found is None else _within(found, picture)
        warning = None
        if len(objects) > MAX_OBJECTS:
            if time - self._warned > WARNING_INTERVAL:
                warning = (
                    f"a frame has {len(objects)} objects, and only the largest {MAX_OBJECTS} are followed, "
                    "so counts may be wrong; divide the scene with --zone"
                )
            self._warned = time
            objects = sorted(objects, key=lambda one: -area(one.box))[:MAX_OBJECTS]
        step = self._update(picture, objects, found is None, classify, empty)
        items, dropped = last.items + step.items, last.dropped + step.dropped
        return Step(step.objects, items, dropped, last.passes + step.passes, warning)

    def finish(self, classify: Classify, empty: str | None = None) -> Step:
        """See `Counter.finish`."""
        step = Step() if self._shape is None else self._finish(classify, empty)
        self._shape, self._warned = None, -np.inf
        self._finder.reset()
        return step

    @abstractmethod
    def _start(self, picture: np.ndarray) -> None: ...

    @abstractmethod
    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        """`regions` says that the objects come from the background model, and not from a detector."""

    @abstractmethod
    def _finish(self, classify: Classify, empty: str | None) -> Step: ...


def _within(found: Sequence[FoundObject], picture: np.ndarray) -> list[FoundObject]:
    limits = np.tile(picture.shape[1::-1], 2)
    clipped = (replace(one, box=tuple(np.clip(one.box, 0, limits).tolist())) for one in found)
    return [one for one in clipped if one.box[2] > one.box[0] and one.box[3] > one.box[1]]
