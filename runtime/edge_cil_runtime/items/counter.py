"""What both counters do with a frame before their own work: notice a break in the stream, and find the objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from time import perf_counter

import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.boxes import clipped, rounded
from edge_cil_runtime.items.counted import Counted, Sightings, find_again
from edge_cil_runtime.items.finder import Finder
from edge_cil_runtime.items.item import MAX_OBJECTS, Classify, Inspect, Step, area
from edge_cil_runtime.items.tracker import LONG_GAP

QUIET = 60.0  # seconds after which a warning is given again
BREAK = 3.0  # seconds between two frames, beyond which things that cannot be followed are ended
STALL_SECONDS, STALL = 1.5, 4  # a stall lasts this long, and this many times the interval before it


class Counter(ABC):
    """Turns the frames of one zone into items."""

    inspect: Inspect | None = None  # set it before each frame, if the model inspects
    counted: Sequence[Counted] = ()  # the things that have been reported and may still be in view

    def __init__(self, finder: Finder, ids: Iterator[int] | None) -> None:
        self._finder = finder
        self._ids = count(1) if ids is None else ids
        self._shape: tuple[int, ...] | None = None
        self._time = 0.0
        self._interval = np.inf  # between the last two frames
        self._doubted = False  # things may have been mistaken for each other since frames last came quickly
        self._told_of_gap = -np.inf
        self._crowded = -np.inf  # when a frame last had too many objects
        self._before_break: tuple[Sequence[Counted], float] = (), 0.0

    def update(
        self,
        picture: np.ndarray,
        time: float,
        classify: Classify,
        empty: str | None = None,
        found: Sequence[FoundObject] | None = None,
    ) -> Step:
        """Take the next frame.

        Args:
            picture: The zone, as an RGB array.
            time: Seconds into the stream.
            classify: Answers a batch of crops.
            empty: The class that means "nothing there", if the model has one.
            found: A detector's objects. With None, whatever differs from the background is an object.
        """
        broken = self._shape is not None and (picture.shape != self._shape or time < self._time)
        last = self.finish(classify, empty) if broken else Step()
        gap = 0.0 if self._shape is None else time - self._time
        stalled, self._interval = gap > max(STALL_SECONDS, STALL * self._interval), gap or np.inf
        if self._shape is None:
            self._shape, self._size = picture.shape, np.array(picture.shape[1::-1])
            (self.counted, seconds), self._before_break = self._before_break, ((), 0.0)
            self._start(find_again(self.counted, picture, seconds))
        before, self._time = self._time, time
        if found is None and (coasted := self._coast()):
            return coasted
        started = perf_counter()
        if found is None:
            objects = self._finder.find(picture, time)
        else:
            objects = [replace(one, box=rounded(clipped(np.array(one.box), self._size))) for one in found]
        warning, finding = None, perf_counter() - started
        if len(objects) > MAX_OBJECTS:
            if time - self._crowded > QUIET:
                warning = (
                    f"a frame has {len(objects)} objects, and only the largest {MAX_OBJECTS} are followed, "
                    "so counts may be wrong; divide the scene with --zone"
                )
            self._crowded, objects = time, sorted(objects, key=lambda one: -area(one.box))[:MAX_OBJECTS]
        lost = not self._can_follow(objects)
        self._doubted = lost or (self._doubted and gap > LONG_GAP)
        if lost and gap > BREAK:
            self._time = before  # things end where they were last seen
            last = self._finish(classify, empty)
            self._time = time
            self._start(find_again(self.counted, picture, gap))
        step = self._update(picture, objects, found is None, classify, empty)
        items, dropped = last.items + step.items, last.dropped + step.dropped
        unseen = 0.0
        if stalled or ((self._doubted or self._is_outrun()) and time - self._told_of_gap > QUIET):
            unseen, self._told_of_gap = gap, time
        return Step(step.objects, items, dropped, last.passes + step.passes, warning, finding, unseen)

    def finish(self, classify: Classify, empty: str | None = None) -> Step:
        """End all that is in view. The next frame, if any, starts afresh."""
        step = Step() if self._shape is None else self._finish(classify, empty)
        self._shape, self._crowded, self._told_of_gap = None, -np.inf, -np.inf
        self._doubted = False
        self._finder.reset()
        return step

    def resume(self, counted: Sequence[Counted], seconds: float) -> None:
        """Before a first frame, give the things that were counted before a break of this many seconds."""
        self._before_break = counted, seconds

    def _coast(self) -> Step | None:
        """Return this frame's step if it can be told without a look at the picture."""
        return None

    def _can_follow(self, objects: list[FoundObject]) -> bool:
        """Tell whether what was in the last frame can be told apart among this frame's objects."""
        return True

    def _is_outrun(self) -> bool:
        """Tell whether frames, however regular, are too rare for the speed of the things."""
        return False

    @abstractmethod
    def _start(self, still_there: Sightings) -> None:
        """Prepare for a first frame, in which these counted things have been found again."""

    @abstractmethod
    def _update(
        self, picture: np.ndarray, objects: list[FoundObject], regions: bool, classify: Classify, empty: str | None
    ) -> Step:
        """`regions` says that the objects come from the background model, and not from a detector."""

    @abstractmethod
    def _finish(self, classify: Classify, empty: str | None) -> Step: ...
