"""Search for a correction, and validate it on remembered frames with the unadapted network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_cil_runtime.adapt.correction import Correction, Freedom, matching_gains
from edge_cil_runtime.adapt.drift import Drift, has_changed, properties
from edge_cil_runtime.adapt.evidence import background_gains, shows_several_classes
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.snapshot import Snapshot

EVIDENCE_FRAMES = (8, 16, 32)  # the test for several classes takes more frames until it is sure
VALIDATION_FRAMES = 12
SCREENING_FRAMES = 4  # a candidate that gains nothing on these is not tried on the others
COLLAPSE_PENALTY = 0.5
PLAUSIBLE = 0.2  # frames that are less familiar than this even when corrected show unknown things
SAME_PICTURE = 3.0  # grey levels; a candidate whose output is this close to another's is not worth trying


@dataclass(frozen=True)
class KeptFrame:
    """A remembered frame, uncorrected."""

    pixels: np.ndarray
    statistics: np.ndarray
    number: int
    label: int  # the class that it was taken for
    embedding: np.ndarray | None  # the unadapted network's, if the frame was answered that way


@dataclass(frozen=True)
class Remedy:
    """A drift for which there is evidence, and the correction for its frames."""

    drift: Drift
    correction: Correction | None  # None if no filter helps, in which case LayerNorm steps still may


class Candidate:
    """A correction and LayerNorm values, with the embeddings that they give. Each is computed when first needed."""

    def __init__(
        self,
        snapshot: Snapshot,
        frames: Sequence[KeptFrame],
        correction: Correction | None,
        norms: np.ndarray | None = None,
    ) -> None:
        self.correction, self._norms, self._snapshot = correction, norms, snapshot
        # Order by the golden ratio, so that any first few frames are spread over the whole time.
        self.frames = [frames[index] for index in np.argsort(np.arange(len(frames)) * 0.618 % 1)]
        unadapted = correction is None and norms is None
        self._embeddings = [frame.embedding if unadapted else None for frame in self.frames]

    def picture(self, row: int) -> np.ndarray:
        pixels = self.frames[row].pixels
        return self.correction(pixels) if self.correction else pixels

    def embeddings(self, count: int = VALIDATION_FRAMES) -> np.ndarray:
        if missing := [row for row, one in enumerate(self._embeddings[:count]) if one is None]:
            pictures = [self.picture(row) for row in missing]
            embeddings = self._snapshot.embed(pictures, norms=self._norms, priority=Priority.ADAPTATION)
            for row, embedding in zip(missing, embeddings, strict=True):
                self._embeddings[row] = embedding
        return np.array(self._embeddings[:count])

    def logits(self, count: int = VALIDATION_FRAMES) -> np.ndarray:
        return np.stack([self._snapshot.classifier.head.logits(one) for one in self.embeddings(count)])

    def labels(self) -> np.ndarray:
        return self.logits().argmax(1)

    def familiarity(self, count: int = VALIDATION_FRAMES) -> float:
        return float(np.mean([self._snapshot.classifier.unknowns.familiarity(one) for one in self.embeddings(count)]))

    def scores(self, count: int) -> np.ndarray:
        """Return each frame's best logit, less part of that class's mean, because a shift pulls frames to one class."""
        logits = self.logits(count)
        return (logits - COLLAPSE_PENALTY * logits.mean(0)).max(1)

    def beats(self, other: "Candidate", count: int = VALIDATION_FRAMES, standard_errors: float = 1.0) -> bool:
        gains = self.scores(count) - other.scores(count)
        return bool(gains.mean() > standard_errors * gains.std() / np.sqrt(len(gains)))

    def shows_several_classes(self) -> bool:
        results = (shows_several_classes(self.logits(count)) for count in EVIDENCE_FRAMES)
        return next((result for result in results if result is not None), False)


class Search:
    """One search over drifted frames. `clean` holds frames from before the drift, if the stream had any."""

    def __init__(self, snapshot: Snapshot, frames: Sequence[KeptFrame], clean: Sequence[KeptFrame]) -> None:
        self._snapshot, self._frames, self._clean = snapshot, frames, clean
        self._classes = snapshot.classifier.looks.means
        self._all_classes = self._classes.mean(0)
        self._uncorrected = self._candidate(None)

    def run(self, current: Remedy | None) -> Remedy | None:
        """Only evidence starts or changes a correction. Without it, the current one stays unless it does harm."""
        if found := self._from_background() or self._from_several_classes(current):
            return self._remedy(found)
        harmful = current and current.correction and self._uncorrected.beats(self._candidate(current.correction))
        return None if harmful else current

    def run_if_promising(self, current: Remedy | None) -> Remedy | None:
        """Search only if a correction helps on a few samples. Crops differ from the training photos in any light."""
        promising = current or (
            self._first.familiarity(SCREENING_FRAMES) >= PLAUSIBLE
            and self._first.beats(self._uncorrected, SCREENING_FRAMES, standard_errors=0)
        )
        return self.run(current) if promising else None

    @cached_property
    def _first(self) -> Candidate:
        return self._matching(self._all_classes, self._frames, "contrast", colour=True, even=True)

    def _from_background(self) -> Candidate | None:
        """Measure the light on the background alone, so that an object which is itself too dark or pale stays so."""
        pictures = [frame.pixels for frame in self._frames]
        gains = background_gains([frame.pixels for frame in self._clean], pictures) if self._clean else None
        if gains is None:
            return None
        found = self._candidate(Correction(pictures, gains, _mean_statistics(self._clean), "denoise"))
        usual = np.bincount([frame.label for frame in self._clean]).argmax()
        keeps_usual_class = (found.labels() == usual).sum() >= (self._uncorrected.labels() == usual).sum()
        helps = found.beats(self._uncorrected) and found.familiarity() >= PLAUSIBLE
        return found if helps and (keeps_usual_class or found.shows_several_classes()) else None

    def _from_several_classes(self, current: Remedy | None) -> Candidate | None:
        """First match the mean of all training photos, then that of the classes which the frames turn out to show."""
        first = self._first
        if not first.shows_several_classes():
            return None
        best = self._candidate(current.correction) if current and current.correction else self._uncorrected
        for challenger in (first, self._uncorrected):
            best = challenger if challenger.beats(best) else best
        if current or best is not first:  # otherwise the stream is waiting, and the next search refines it
            best = self._refined(best, first)
        return best if best.familiarity() >= PLAUSIBLE else None

    def _refined(self, best: Candidate, first: Candidate) -> Candidate:
        shown, frames = self._classes[best.labels()].mean(0), best.frames[:VALIDATION_FRAMES]
        tried = [first.picture(0), best.picture(0)]
        for candidate in (
            self._matching(self._all_classes, self._frames, "sharpen", colour=False, even=False),
            self._matching(shown, frames, "contrast", colour=False, even=False),
            self._matching(shown, frames, "sharpen", colour=True, even=True),
        ):
            picture = candidate.picture(0).astype(np.float32)
            if min(np.abs(picture - other).mean() for other in tried) < SAME_PICTURE:
                continue
            tried.append(picture)
            if candidate.beats(best, SCREENING_FRAMES, standard_errors=0) and candidate.beats(best):
                best = candidate
        return best

    def _matching(
        self, target: np.ndarray, frames: Sequence[KeptFrame], freedom: Freedom, colour: bool, even: bool
    ) -> Candidate:
        pictures = [frame.pixels for frame in frames]
        return self._candidate(Correction(pictures, matching_gains(pictures, target, colour, even), target, freedom))

    def _candidate(self, correction: Correction | None) -> Candidate:
        return Candidate(self._snapshot, self._frames, correction)

    def _remedy(self, found: Candidate) -> Remedy:
        statistics = _mean_statistics(self._frames)
        baselines = [self._all_classes, self._classes[found.labels()].mean(0)]
        # The stream's own clean frames are the only baseline with its compression.
        if self._clean:
            clean = _mean_statistics(self._clean)
            if has_changed(properties(statistics) - properties(clean)):
                baselines.append(clean)
        return Remedy(Drift(statistics, tuple(baselines)), found.correction)


def _mean_statistics(frames: Sequence[KeptFrame]) -> np.ndarray:
    return np.mean([frame.statistics for frame in frames], axis=0)
