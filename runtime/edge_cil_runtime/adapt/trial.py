"""Trying corrections on remembered frames. One is kept only if the unadapted network finds them more familiar.

Nothing here asks that classes be balanced or even different, so a line that shows one class for hours is safe.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.adapt.correction import Correction, is_marked
from edge_cil_runtime.adapt.memory import Memory, Sample
from edge_cil_runtime.adapt.watch import share_a_shift
from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.inference import Priority
from edge_cil_runtime.snapshot import Snapshot

JUDGES = 10
FIRST_JUDGES = 4  # a filter that gains nothing on these is not tried on the others
SEVERAL = 3  # classes
GAIN_IF_UNUSUAL = 0.02  # in familiarity
GAIN_OTHERWISE = 0.15  # frames that look like their class's photos may be just what they seem
TIE = 0.05  # a loss of familiarity that ten frames cannot tell from chance
PLAUSIBLE = 0.3  # frames less familiar than this even when corrected are unknown things, not drift
HOPELESS = 0.1  # and if the first filter leaves them below this, no other is tried
COLLAPSE = 0.1  # the familiarity that adapted LayerNorm values may cost before they are dropped


@dataclass(frozen=True)
class Verdict:
    correction: Correction | None
    familiarity: np.ndarray  # [judges]
    labels: np.ndarray

    def __add__(self, other: "Verdict") -> "Verdict":
        return Verdict(self.correction, np.r_[self.familiarity, other.familiarity], np.r_[self.labels, other.labels])

    def beats(self, other: "Verdict", margin: float) -> bool:
        gains = self.familiarity - other.familiarity
        return bool(gains.mean() > max(margin, gains.std() / len(gains) ** 0.5))


class Trial:
    """Its steps are generators that pause after each pass, so that a live loop can fit them between frames."""

    def __init__(self, memory: Memory, snapshot: Snapshot, priority: Priority) -> None:
        classifier = self._classifier = snapshot.classifier
        self._snapshot, self._priority = snapshot, priority
        spread = memory.spread(JUDGES)
        self._judges = [*spread[::3], *spread[1::3], *spread[2::3]]  # so that the first few are spread out too
        self.look = memory.look()
        self.general_look = classifier.looks.means.mean(0)
        self.unusual = np.mean([classifier.looks.is_unusual(one.look, one.label) for one in memory.samples]) > 0.5
        self._shifted = self.unusual or share_a_shift(
            [(one.look, one.label) for one in memory.samples], classifier.looks
        )

    def search(self, current: Correction | None, adopt: Callable[[Verdict], None]) -> Generator[None, None, Verdict]:
        """`adopt` gets each new best at once, so that recovery does not wait for the last candidate."""
        unjudged = [judge for judge in self._judges if judge.plain is None]
        for judge, judgement in zip(unjudged, self._judgements(unjudged), strict=True):
            judge.plain = judgement
            yield
        plain = Verdict(None, *map(np.array, zip(*(judge.plain or (0, 0) for judge in self._judges), strict=True)))
        best, promise = plain, plain.familiarity.mean()
        if current:
            held = yield from self.verdict(current)
            if held.beats(plain, 0) or (held.familiarity.mean() >= PLAUSIBLE and not plain.beats(held, TIE)):
                best, promise = held, held.familiarity.mean()

        def consider(to_classes: bool, free: bool, colour: bool = False) -> Generator[None, None, None]:
            nonlocal best, promise
            own_look = np.mean([judge.look for judge in self._judges], axis=0)
            look, wanted = (own_look, self.look_of(best)) if to_classes else (self.look, self.general_look)
            correction = Correction(look, wanted, len(self._judges[0].pixels), free, colour)
            physical = not free and is_marked(look, wanted)
            # Several classes whose looks have all moved markedly are evidence enough, where familiarity cannot tell.
            evident = physical and self._shifted and best is plain
            found = yield from self.verdict(correction, judges=slice(FIRST_JUDGES))
            promise = max(promise, found.familiarity.mean())
            gains = found.familiarity.mean() > best.familiarity[:FIRST_JUDGES].mean()
            if (gains or evident) and (physical or found.familiarity.max() >= THRESHOLD):
                found += yield from self.verdict(correction, judges=slice(FIRST_JUDGES, None))
                if self._accepts(found, plain, best, physical, evident):
                    adopt(best := found)

        # First as if the stream showed all classes; then towards the classes that it turned out to show.
        yield from consider(to_classes=False, free=False)
        if promise >= HOPELESS:
            yield from consider(to_classes=False, free=True)
            yield from consider(to_classes=True, free=self._shows_several(best))
            yield from consider(to_classes=True, free=True, colour=True)
        return best

    def _accepts(self, found: Verdict, plain: Verdict, best: Verdict, physical: bool, evident: bool) -> bool:
        several = self._shows_several(found)
        # A filter fitted to one thing could repaint it as a known class, which no filter does for several at once.
        if not (physical or several) or found.familiarity.mean() < PLAUSIBLE:
            return False
        if evident and several and not plain.beats(found, TIE):
            return True
        return found.beats(plain, GAIN_IF_UNUSUAL if self._shifted else GAIN_OTHERWISE) and found.beats(best, 0)

    def _shows_several(self, verdict: Verdict) -> bool:
        known = set(verdict.labels[verdict.familiarity >= THRESHOLD])
        return len(known) >= min(SEVERAL, max(2, len(self._classifier.names)))

    def look_of(self, verdict: Verdict) -> np.ndarray:
        """That of the training photos of the classes that a verdict found."""
        return self._classifier.looks.means[verdict.labels].mean(0)

    def norms_hold(self, norms: np.ndarray, stored: Verdict) -> Generator[None, None, bool]:
        """Adapted LayerNorm values must neither estrange the frames nor run their classes together."""
        adapted = yield from self.verdict(stored.correction, norms)
        return not stored.beats(adapted, COLLAPSE) and 2 * len(set(adapted.labels)) >= len(set(stored.labels))

    def verdict(
        self, correction: Correction | None, norms: np.ndarray | None = None, judges: slice = slice(None)
    ) -> Generator[None, None, Verdict]:
        judged = []
        for judgement in self._judgements(self._judges[judges], correction, norms):
            judged.append(judgement)
            yield
        return Verdict(correction, *map(np.array, zip(*judged, strict=True)))

    def _judgements(
        self, judges: list[Sample], correction: Correction | None = None, norms: np.ndarray | None = None
    ) -> Iterator[tuple[float, int]]:
        """Each one's familiarity and class."""
        classifier = self._classifier
        pictures = [correction(sample.pixels) if correction else sample.pixels for sample in judges]
        for embedding in self._snapshot.embed(pictures, norms=norms, priority=self._priority) if judges else ():
            yield classifier.unknowns.familiarity(embedding), int(classifier.head.cosines(embedding).argmax())
