"""Trying corrections on remembered frames. One is kept only if the unadapted network finds them more familiar.

Nothing here asks that classes be balanced or even different, so a line that shows one class for hours is safe.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.adapt.correction import Correction, is_marked
from edge_cil_runtime.adapt.memory import Memory
from edge_cil_runtime.adapt.watch import share_a_shift
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.unknowns import THRESHOLD

JUDGES = 10
FIRST_JUDGES = 4  # a filter that gains nothing on these is not tried on the others
SEVERAL = 3  # classes
GAIN_IF_UNUSUAL = 0.02  # in familiarity
GAIN_OTHERWISE = 0.15  # frames that look like their class's photos may be just what they seem
TIE = 0.05  # a loss of familiarity that ten frames cannot tell from chance
PLAUSIBLE = 0.3  # frames less familiar than this even when corrected are unknown things, not drift
HOPELESS = 0.1  # and if the first filter leaves them below this, no other is tried
COLLAPSE = 0.1  # the familiarity that adapted LayerNorm values may cost before they are dropped

Embed = Callable[[np.ndarray, np.ndarray | None], np.ndarray]  # from pixels and LayerNorm values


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

    def __init__(self, memory: Memory, classifier: Classifier, embed: Embed) -> None:
        self._classifier, self._embed = classifier, embed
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
        for judge in self._judges:
            if judge.plain is None:
                judge.plain = self._judge(judge.pixels, None)
                yield
        plain = Verdict(None, *map(np.array, zip(*(judge.plain or (0, 0) for judge in self._judges), strict=True)))
        margin, size = GAIN_IF_UNUSUAL if self._shifted else GAIN_OTHERWISE, len(self._judges[0].pixels)
        best, promise = plain, plain.familiarity.mean()
        if current:
            held = yield from self.verdict(current)
            if held.beats(plain, 0) or (held.familiarity.mean() >= PLAUSIBLE and not plain.beats(held, TIE)):
                best, promise = held, held.familiarity.mean()

        def consider(to_classes: bool, free: bool, colour: bool = False) -> Generator[None, None, None]:
            nonlocal best, promise
            own_look = np.mean([judge.look for judge in self._judges], axis=0)
            look, wanted = (own_look, self.look_of(best)) if to_classes else (self.look, self.general_look)
            correction = Correction(look, wanted, size, free, colour)
            physical = not free and is_marked(look, wanted)
            found = yield from self.verdict(correction, judges=slice(FIRST_JUDGES))
            promise = max(promise, found.familiarity.mean())
            # Several classes whose looks have all moved markedly are evidence enough, where familiarity cannot tell.
            evident = physical and self._shifted and best is plain
            gain = found.familiarity.mean() - best.familiarity[:FIRST_JUDGES].mean()
            if (gain <= 0 and not evident) or not (physical or found.familiarity.max() >= THRESHOLD):
                return
            found += yield from self.verdict(correction, judges=slice(FIRST_JUDGES, None))
            # A filter fitted to one thing could repaint it as a known class, which no filter does for several at once.
            credible = (physical or self._shows_several(found)) and found.familiarity.mean() >= PLAUSIBLE
            better = found.beats(plain, margin) and found.beats(best, 0)
            if credible and (better or (evident and self._shows_several(found) and not plain.beats(found, TIE))):
                adopt(best := found)

        # First as if the stream showed all classes; then towards the classes that it turned out to show.
        yield from consider(to_classes=False, free=False)
        if promise >= HOPELESS:
            yield from consider(to_classes=False, free=True)
            yield from consider(to_classes=True, free=self._shows_several(best))
            yield from consider(to_classes=True, free=True, colour=True)
        return best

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
        for judge in self._judges[judges]:
            judged.append(self._judge(correction(judge.pixels) if correction else judge.pixels, norms))
            yield
        return Verdict(correction, *map(np.array, zip(*judged, strict=True)))

    def _judge(self, pixels: np.ndarray, norms: np.ndarray | None) -> tuple[float, int]:
        embedding = self._embed(pixels, norms)
        return self._classifier.unknowns.familiarity(embedding), int(self._classifier.head.cosines(embedding).argmax())
