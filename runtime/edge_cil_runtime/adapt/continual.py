"""Continual adaptation: watch for drift, correct the picture, and where the stream is varied, step LayerNorm too."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.adapt.base import NO_TORCH, Adaptation, Context
from edge_cil_runtime.adapt.correction import Correction
from edge_cil_runtime.adapt.memory import Memory, Sample
from edge_cil_runtime.adapt.schedule import Schedule
from edge_cil_runtime.adapt.steps import Steps
from edge_cil_runtime.adapt.trial import PLAUSIBLE, Trial, Verdict
from edge_cil_runtime.adapt.watch import Watch
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.looks import Looks, look_of
from edge_cil_runtime.events import Event
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.snapshot import Sample as View
from edge_cil_runtime.snapshot import Snapshot

WATCH_EVERY = 4  # frames, while nothing is wrong
WINDOW = 8  # frames behind `drift`
DRIFTING, OVER = 5 / WINDOW, 1 / WINDOW
SLIPPED = 0.2  # the loss of familiarity at which a correction no longer fits
UNCHECKED = 128  # frames at most from a step to the trial that checks it
WITHIN = 0.3  # of the way from the usual look to the drift's; under half, since a drift that is on tends to go on


@dataclass(frozen=True)
class Episode:
    """One drift, and what answers it. It is replaced whole."""

    look: np.ndarray
    homes: tuple[np.ndarray, ...]  # how the stream would look without it
    correction: Correction | None

    def covers(self, look: np.ndarray, looks: Looks) -> bool:
        return all(looks.progress(look, home, self.look) >= WITHIN for home in self.homes)


@dataclass(frozen=True)
class _Measured(View):
    original: np.ndarray | None = None
    look: np.ndarray | None = None
    covered: bool = False  # by the episode, whose treatment it got
    epoch: int = 0


class Continual(Adaptation):
    def __init__(self, context: Context, snapshot: Snapshot) -> None:
        super().__init__(context)
        self._snapshot = snapshot
        self._steps = Steps(context, self._worker)
        self._epoch = self._number = 0
        self._classifier = snapshot.classifier
        self._forget()
        if not self._steps.available:
            context.emit(Event("not_adapting", f"{NO_TORCH}; only the picture is corrected"))
        elif context.live and context.budget and self._steps.possible(self._classifier):
            self._guarded(lambda: self._steps.side_path(self._classifier))  # importing torch later would hold up frames

    @property
    def drift(self) -> float:
        return sum(self._flags) / WINDOW

    def _activity(self) -> str:
        if self._episode and (self._worker.busy or self._steps.norms is not None):
            return "adapting"
        return "correcting" if self._episode and self._episode.correction else "watching"

    def _forget(self) -> None:
        self._epoch += 1
        self._memory, self._watch, self._schedule = Memory(), Watch(), Schedule()
        self._flags: deque[bool] = deque([False] * WINDOW, maxlen=WINDOW)
        self._strays: list[Sample] = []
        self._episode: Episode | None = None
        self._trial: Iterator[None] | None = None
        self._tried: tuple[np.ndarray, float] | None = None  # the last trial's look, and the familiarity it reached
        self._steps.drop()

    def _prepare(self, snapshot: Snapshot, samples: Sequence[View]) -> list[View]:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._take_up_revision()
        return [self._view(sample.pixels) for sample in samples]

    def _view(self, pixels: np.ndarray) -> View:
        episode, norms = self._episode, self._steps.norms
        self._number += 1
        suspicious = self.drift > 0 and (self._tried is None or self._strays)
        acting = episode and (episode.correction or self._steps.within_reach(self._memory))
        if not self._classifier.names or not (acting or suspicious or self._number % WATCH_EVERY == 0):
            return View(pixels)
        look = look_of(pixels)
        # Each frame is judged by itself, so the first one after the drift already gets the stored values.
        if episode is None or not episode.covers(look, self._classifier.looks):
            return _Measured(pixels, original=pixels, look=look, epoch=self._epoch)
        corrected = episode.correction(pixels) if episode.correction else pixels
        return _Measured(
            corrected,
            norms,
            corrected=bool(episode.correction),
            original=pixels,
            look=look,
            covered=True,
            epoch=self._epoch,
        )

    def _learn(self, snapshot: Snapshot, view: View, answer: Answer) -> None:
        if self._trial and not self._frozen:
            self._advance_trial()
        if not isinstance(view, _Measured) or view.look is None or view.original is None or view.epoch != self._epoch:
            return
        if answer.revision != self._classifier.manifest.revision:
            return
        label, looks = int(answer.probabilities.argmax()), self._classifier.looks
        if self._episode:  # it may be newer than this frame's view
            drifted = view.covered or self._episode.covers(view.look, looks)
        else:
            drifted = self._watch.has_drifted(view.look, label, answer.familiarity, looks)
        self._flags.append(drifted)
        if self._frozen:
            return
        if drifted:
            plain = None if view.covered else (answer.familiarity, label)
            self._remember(Sample(view.original, view.look, label, answer.familiarity, self._number, plain))
        self._act()

    def _act(self) -> None:
        if self._episode and self.drift <= OVER:
            return self._forget()
        if not self._episode and self.drift == 0 and not self._trial:
            self._memory = Memory()
            self._schedule.calm_at(self._number)
        enough = self.drift >= DRIFTING and len(self._memory.samples) >= DRIFTING * WINDOW
        if enough and not self._trial and self._number >= self._schedule.due:
            self._trial = self._try()
        while self._trial and not self._context.live:
            self._advance_trial()
        if self._episode and self._steps.take(self._memory, self._episode.correction, self._classifier, self._number):
            self._schedule.no_later_than(self._number + UNCHECKED)

    def _remember(self, sample: Sample) -> None:
        """When the look moves on from the last one tried, start afresh, unless the correction still does its job."""
        self._memory.add(sample)
        if self._tried is None or self._trial:
            return
        (look, familiarity), looks = self._tried, self._classifier.looks
        working = self._episode and sample.familiarity > familiarity - SLIPPED
        # A new light makes frames like each other; a run of unlike things does not, and earns no new trial.
        apart = looks.distance(sample.look, self._strays[-1].look) if self._strays else 0
        moved = looks.distance(sample.look, look) > max(float(looks.limit), apart) and not working
        self._strays = [*self._strays, sample] if moved else []
        if len(self._strays) >= DRIFTING * WINDOW:
            self._memory, self._tried, self._schedule = Memory(), None, Schedule()
            self._steps.renew()
            while self._strays:
                self._memory.add(self._strays.pop(0))

    def _take_up_revision(self) -> None:
        """Class numbers have changed. What is learned stays, unless it belongs to another network or to no class."""
        before, self._classifier = self._classifier.manifest, self._snapshot.classifier
        if before.embedding_key != self._classifier.manifest.embedding_key or not self._classifier.names:
            self._forget()
        self._memory, self._watch, self._strays, self._trial = Memory(), Watch(), [], None
        self._schedule.no_later_than(self._number)

    def _advance_trial(self) -> None:
        if self._trial and next(self._trial, True):
            self._trial = None

    def _try(self) -> Iterator[None]:
        trial = Trial(self._memory, self._snapshot, Priority.ADAPTATION if self._context.live else Priority.CAMERA)

        def adopt(verdict: Verdict) -> None:
            self._episode = Episode(trial.look, (trial.general_look, trial.look_of(verdict)), verdict.correction)

        best = yield from trial.search(self._episode.correction if self._episode else None, adopt)
        if self._steps.norms is not None and not (yield from trial.norms_hold(self._steps.norms, best)):
            self._steps.drop(for_good=True)
            message = "the adapted LayerNorm values failed their check; back to the stored ones"
            self._context.emit(Event("adaptation_rolled_back", message))
        # With no correction to gain from, a drift is still one that LayerNorm may answer.
        can_step = self._steps.possible(self._classifier)
        if best.correction or (can_step and trial.unusual and best.familiarity.mean() >= PLAUSIBLE):
            adopt(best)
        else:
            self._episode = None
            self._steps.drop()
        self._tried = trial.look, float(best.familiarity.mean())
        self._schedule.tried_at(self._number, succeeded=best.correction is not None)
