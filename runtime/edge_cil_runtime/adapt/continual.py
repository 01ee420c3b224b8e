"""Continual adaptation: detect drift, correct the picture, and on a varied stream also step LayerNorm."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edge_cil_runtime.adapt.base import Adaptation, Context
from edge_cil_runtime.adapt.drift import DriftDetector
from edge_cil_runtime.adapt.jobs import JobRunner
from edge_cil_runtime.adapt.search import EVIDENCE_FRAMES, KeptFrame, Remedy, Search
from edge_cil_runtime.adapt.steps import Steps
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.looks import look_of
from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.events import Event
from edge_cil_runtime.snapshot import Sample, Snapshot

MEASURE_EVERY = 4  # frames, unless a drift is beginning or being corrected
WINDOW = 8  # the measured frames that `drift` is a fraction of
DRIFTING, OVER = 5 / WINDOW, 1 / WINDOW  # the values of `drift` at which a drift starts and ends
CLEAN_FRAMES = 16
MAX_AGE = 600  # frames
# The frames from one search to the next. The last wait repeats.
WAITS_FOR_EVIDENCE = (16, 24, 48, 96, 128)
WAITS_TO_REFINE = (24, 128, 512)


@dataclass(frozen=True)
class _Measured(Sample):
    original: Sample | None = None
    statistics: np.ndarray | None = None
    number: int = 0
    remedied: bool = False  # whether it belongs to the current drift, and so got the remedy


class Continual(Adaptation):
    def __init__(self, context: Context, snapshot: Snapshot) -> None:
        self._searcher, self._steps = JobRunner(context.live), Steps(context, snapshot)
        super().__init__(context, self._searcher, self._steps.runner)
        self._snapshot, self._number = snapshot, 0
        self._remedy: Remedy | None = None
        self._forget()
        if self._steps.obstacle:
            context.emit(Event("not_adapting", f"{self._steps.obstacle}; only the picture is corrected"))
        elif context.live and context.budget and self._steps.possible(snapshot.classifier):
            self._guarded(lambda: self._steps.network(snapshot.classifier))  # importing torch later would delay frames

    @property
    def drift(self) -> float:
        return sum(self._drifted) / WINDOW

    def _activity(self) -> str:
        if self._remedy and (self._steps.runner.busy or self._steps.norms is not None):
            return "adapting"
        return "correcting" if self._remedy and self._remedy.correction else "watching"

    def _forget(self) -> None:
        self._end_drift()
        self._forget_frames()

    def _end_drift(self) -> None:
        self._set_remedy(None)
        self._drifted = deque([False] * WINDOW, maxlen=WINDOW)
        self._frames: list[KeptFrame] = []
        self._searches = self._search_due = 0
        self._ignore_until = self._number  # frames in flight were prepared for the old state
        self._searcher.abandon()

    def _forget_frames(self) -> None:
        """Drop whatever holds class numbers, which a new revision changes."""
        classifier = self._snapshot.classifier
        self._detector = DriftDetector(classifier.looks) if classifier.names else None
        self._clean: deque[KeptFrame] = deque(maxlen=CLEAN_FRAMES)
        self._steps.forget_frames()

    def _set_remedy(self, remedy: Remedy | None) -> None:
        was_correcting, is_correcting = (bool(one and one.correction) for one in (self._remedy, remedy))
        self._remedy = remedy
        if remedy is None:
            self._steps.drop()
        if is_correcting and not was_correcting:
            self._context.emit(Event("correction_started", "the light has changed, so frames are being corrected"))
        elif was_correcting and not is_correcting:
            self._context.emit(Event("correction_ended", "frames are no longer being corrected"))

    def _prepare(self, snapshot: Snapshot, samples: Sequence[Sample]) -> list[Sample]:
        if snapshot is not self._snapshot:
            before, self._snapshot = self._snapshot, snapshot
            if before.manifest.embedding_key != snapshot.manifest.embedding_key or not snapshot.classifier.names:
                self._end_drift()
            self._forget_frames()
        return [self._prepare_one(sample) for sample in samples]

    def _prepare_one(self, sample: Sample) -> Sample:
        self._number += 1
        remedy, beginning = self._remedy, self.drift > 0 and not self._searches
        if not self._detector or not (remedy or beginning or self._number % MEASURE_EVERY == 0):
            return sample
        statistics = look_of(sample.pixels)
        measured = partial(_Measured, original=sample, statistics=statistics, number=self._number)
        # Each frame is tested by itself, so the first one after the drift is already answered unadapted.
        if not remedy or not self._belongs_to(remedy, statistics):
            return measured(sample.pixels)
        pixels = remedy.correction(sample.pixels) if remedy.correction else sample.pixels
        return measured(pixels, self._steps.norms, corrected=bool(remedy.correction), remedied=True)

    def _belongs_to(self, remedy: Remedy, statistics: np.ndarray) -> bool:
        assert self._detector
        same_lighting = self._detector.same_lighting(statistics, remedy.drift.statistics)
        return same_lighting and remedy.drift.includes(statistics, self._snapshot.classifier.looks)

    def _learn(self, snapshot: Snapshot, sample: Sample, answer: Answer) -> None:
        if not isinstance(sample, _Measured) or sample.number <= self._ignore_until or snapshot is not self._snapshot:
            return
        assert self._detector and sample.original and sample.statistics is not None
        label, known = int(answer.probabilities.argmax()), answer.familiarity >= THRESHOLD
        if self._remedy:  # it may be newer than this sample
            drifted = self._belongs_to(self._remedy, sample.statistics)
        else:
            drifted = self._detector.has_drifted(sample.statistics, label, known)
        self._drifted.append(drifted)
        if self._frozen:
            return
        embedding = None if sample.remedied else answer.embedding
        frame = KeptFrame(sample.original.pixels, sample.statistics, sample.number, label, embedding)
        if drifted:
            self._remember(frame)
        elif known and not self._frames:
            self._clean.append(frame)
        if sample.remedied:
            self._steps.remember(sample.pixels, label, answer.familiarity)
        self._act()

    def _remember(self, frame: KeptFrame) -> None:
        """Keep frames evenly over a long time, so that they hold several classes even if each stays for a while."""
        frames = [*(kept for kept in self._frames if frame.number - kept.number < MAX_AGE), frame]
        if len(frames) > EVIDENCE_FRAMES[-1]:
            numbers = np.array([kept.number for kept in frames])
            del frames[1 + (numbers[2:] - numbers[:-2]).argmin()]
        self._frames = frames

    def _act(self) -> None:
        if self._frames and self.drift <= (OVER if self._remedy else 0):
            return self._end_drift()
        if self.drift >= DRIFTING and self._number >= self._search_due and not self._searcher.busy:
            self._start_search()
        if self._remedy:
            self._steps.start_if_due(self._snapshot, self._frames, self._remedy.correction)
        if not self._searcher.busy:  # a search already takes its share of the camera's time
            self._steps.runner.give_time(self._snapshot.queue.times)

    def _start_search(self) -> None:
        assert self._detector
        latest = np.median([frame.statistics for frame in self._frames[-3:]], axis=0)
        self._frames = [frame for frame in self._frames if self._detector.same_lighting(frame.statistics, latest)]
        if len(self._frames) >= EVIDENCE_FRAMES[0]:
            search = Search(self._snapshot, self._frames, list(self._clean))
            run = search.run_if_promising if self.sees_crops else search.run
            self._searcher.start(partial(run, self._remedy), self._adopt)

    def _adopt(self, remedy: Remedy | None) -> None:
        useful = remedy and (remedy.correction or self._steps.possible(self._snapshot.classifier))
        if useful and not self._remedy:
            self._searches = 0
        self._set_remedy(remedy if useful else None)
        waits = WAITS_TO_REFINE if remedy else WAITS_FOR_EVIDENCE
        self._search_due = self._number + waits[min(self._searches, len(waits) - 1)]
        self._searches += 1
