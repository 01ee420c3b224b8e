"""The frame loop."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from threading import Event, Thread
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.classify.preprocess import decode, enough_side, to_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.settings import StreamSettings
from edge_cil_runtime.stream.frames import Frame, Notice, Region, Shot, Source
from edge_cil_runtime.stream.live import newest, paced
from edge_cil_runtime.stream.opencv import halved
from edge_cil_runtime.stream.regions import kept_region
from edge_cil_runtime.stream.reuse import Stillness
from edge_cil_runtime.stream.sinks import Sink
from edge_cil_runtime.stream.smoothing import Smoother
from edge_cil_runtime.threads import ordered_map

if TYPE_CHECKING:
    from edge_cil_runtime.loaded import Model

log = logging.getLogger("edge_cil")

AHEAD = 8  # frames of a file in flight; the same on every machine, so that adaptation repeats
LONGEST_PAUSE = 2  # passes that adaptation gets after a frame; more would cost frames and hardly speed it up
WATCH_INTERVAL = 0.2  # seconds between looks for a new revision

Roi = tuple[float, float, float, float]


class Stream:
    """Iterate over it once for its predictions. Each also goes to every sink, as does each notice."""

    def __init__(
        self, model: "Model", source: Source, settings: StreamSettings, adaptation: Adaptation, roi: Roi | None = None
    ) -> None:
        self.model, self.source, self.settings, self.adaptation = model, source, settings, adaptation
        self.sinks: list[Sink] = []
        self.region = None if roi else kept_region(model.store, source)  # may be set while it runs
        self.counts: Counter[str] = Counter()  # answered, reused, missed, dropped
        self.live = source.is_live(settings.realtime)
        self._roi = roi
        self._stop = Event()
        self._keeps_pictures = True
        self._expected = 0  # the next frame's index, if none is dropped
        self._notices: list[Notice] = []
        self._unreadable: dict[str, None] = {}  # each once, though a looped source repeats them
        self._stillness = Stillness() if settings.reuse and source.kind != "folder" else None
        self._smoother = Smoother() if settings.smooth and source.kind != "folder" else None
        self.parallel = not self.live and model.settings.budget_ms is None

    def stop(self) -> None:
        """End the stream after the frames under way. Any thread or signal handler may call it."""
        self._stop.set()

    def look_at(self, region: Region | None) -> None:
        """From the next frame on, see only this part of it, or the whole."""
        self._roi, self.region = None, region

    def answer_afresh(self) -> None:
        """Do not reuse the last answer for the next frame."""
        if self._stillness:
            self._stillness.expire()

    def __iter__(self) -> Iterator[Prediction]:
        return (prediction for _, prediction in self.results(pictures=False))

    def results(self, pictures: bool = True) -> Iterator[tuple[Shot, Prediction]]:
        """Unreadable files do not stop a folder; they are raised together at its end."""
        engine = self.model.warm_up(self.parallel)
        self._keeps_pictures = pictures or any(sink.needs_pictures for sink in self.sinks)
        with ExitStack() as stack:
            for sink in self.sinks:
                stack.enter_context(closing(sink))
            stack.enter_context(closing(self.adaptation))
            stack.callback(self.stop)
            Thread(target=self._watch, name="revisions", daemon=True).start()
            last: Answer | None = None
            for shot in self._answered(engine.backend.max_batch):
                if shot.error:
                    self._notify({"event": "unreadable", "message": str(shot.error)})
                    continue
                last = shot.answer or last
                assert last is not None
                if shot.answer:
                    self.adaptation.observe(shot)
                elif last.revision != self.model.classifier.manifest.revision:
                    self.answer_afresh()
                prediction = self._predict(shot, last)
                self._pass_on_notices()
                for sink in self.sinks:
                    sink.answer(shot, prediction)
                answered = perf_counter()
                yield shot, prediction
                if self.live:
                    budget, single = self.model.budget, engine.cost.typical
                    spare = min(budget - shot.seconds, LONGEST_PAUSE * single) if budget else single
                    self.adaptation.rest(shot, spare - (perf_counter() - answered))
            self._pass_on_notices()
        if self._unreadable:
            raise EdgeCilError("\n".join(self._unreadable))

    def _answered(self, lanes: int) -> Iterator[Shot]:
        items = self.source.read(self._stop)
        if self.live:
            return self._answered_live(items if self.source.kind == "camera" else paced(items, self._stop))
        shots = self.adaptation.viewed(ordered_map(self._prepare, self._shots(items), min(lanes, 4), AHEAD // 2))
        return ordered_map(self._answer, shots, lanes, AHEAD) if self.parallel else map(self._answer, shots)

    def _answered_live(self, items: Iterator[Frame | Notice]) -> Iterator[Shot]:
        """The engine is claimed before the frame is taken, so uploads and teaching cost frames, but no latency."""
        with ExitStack() as claim:
            for item in newest(items, self._stop, lambda: claim.enter_context(self.model.warm_up().turn())):
                shots = list(map(self._answer, self.adaptation.viewed(map(self._prepare, self._shots([item])))))
                claim.close()
                yield from shots

    def _shots(self, items: Iterable[Frame | Notice]) -> Iterator[Shot]:
        for item in items:
            if self._stop.is_set():
                return
            if not isinstance(item, Frame):
                self._notify(item)
                if self._smoother and self.live:
                    self._smoother.reset()
                continue
            started = perf_counter()
            self.counts["dropped"] += item.index - self._expected
            self._expected = item.index + 1
            shot = self._shoot(item)
            shot.seconds = perf_counter() - started
            yield shot

    def _shoot(self, frame: Frame) -> Shot:
        """A decoded frame is shrunk before it joins those in flight, a dozen of which would hold 300 MB at 4K."""
        picture = frame.picture
        if not isinstance(picture, np.ndarray):
            return Shot(frame, self.region)
        if roi := self._roi:
            self.look_at(Region.of(roi, _size(picture)))
        shot = Shot(frame if self._keeps_pictures else replace(frame, picture=b""), self.region)
        seen = _crop(picture, shot.region)
        shot.reused = self._stillness is not None and self._stillness.unchanged(seen, frame.time)
        if not shot.reused:
            shot.shrunk = halved(seen, enough_side(self.model.classifier.manifest.network.preprocessing))
        return shot

    def _prepare(self, shot: Shot) -> Shot:
        if shot.reused:
            return shot
        started = perf_counter()
        try:
            shot.pixels, shot.shrunk = self._pixels(shot), None
        except EdgeCilError as error:
            shot.error = error
        shot.seconds += perf_counter() - started
        return shot

    def _pixels(self, shot: Shot) -> np.ndarray:
        picture, preprocessing = shot.frame.picture, self.model.classifier.manifest.network.preprocessing
        if shot.shrunk is not None:
            image = open_image(shot.shrunk)
        elif self._roi or shot.region:
            image = open_image(picture)
            shot.region = shot.region or Region.of(self._roi or (0, 0, 1, 1), image.size)
            image = image.crop(shot.region.box(image.size))
        else:
            image = decode(picture, preprocessing)
        return to_pixels(image, preprocessing)

    def _answer(self, shot: Shot) -> Shot:
        if shot.view:
            started = perf_counter()
            shot.answer = self.model.answer(shot.view, started - shot.seconds, self.parallel)
            shot.seconds += perf_counter() - started
        return shot

    def _predict(self, shot: Shot, answer: Answer) -> Prediction:
        frame = shot.frame
        prediction = replace(
            self.model.describe(answer, frame.source, shot.seconds),
            passes=0 if shot.reused else answer.passes,
            frame=frame.index,
            time=round(frame.time, 4),
            age_ms=round(1000 * (perf_counter() - frame.captured), 3),
            drift=round(self.adaptation.drift, 3),
            adaptation=self.adaptation.state,
        )
        self.counts.update(answered=1, reused=shot.reused, missed=bool(prediction.missed))
        return self._smoother.settle(prediction, answer.embedding) if self._smoother else prediction

    def _notify(self, notice: Notice) -> None:
        if notice["event"] == "unreadable":
            self._unreadable[notice["message"]] = None
        else:
            log.warning("%s", notice["message"])
        for sink in self.sinks:
            sink.notice(notice)

    def _pass_on_notices(self) -> None:
        for notices in (self._notices, self.adaptation.notices, *(sink.notices for sink in self.sinks)):
            while notices:
                self._notify(notices.pop(0))

    def _watch(self) -> None:
        """Load each new revision beside the loop, so that no frame waits for it."""
        failure = ""
        while not self._stop.wait(WATCH_INTERVAL):
            try:
                self.model.refresh()
            except EdgeCilError as error:
                if failure != (failure := str(error)):
                    self._notices.append({"event": "model_unreadable", "message": f"keeping the loaded model: {error}"})


def _size(picture: np.ndarray) -> tuple[int, int]:
    return picture.shape[1], picture.shape[0]


def _crop(picture: np.ndarray, region: Region | None) -> np.ndarray:
    if region is None:
        return picture
    left, top, right, bottom = region.box(_size(picture))
    return picture[top:bottom, left:right]
