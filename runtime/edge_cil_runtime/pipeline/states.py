"""A zone's state: a label that outlasts a passing hand, and a change of light."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.looks import Looks
from edge_cil_runtime.snapshot import Sample

UNKNOWN_DWELL = 10.0  # seconds for which something unknown may cover a zone before its state is unknown too
LEAST_GAIN, MOST_GAIN = 1.3, 8.0  # a smaller change of light does no harm, and after a larger one little is left


class Dwell:
    """Holds a label until another has been seen for the dwell, in total, since the held one was last seen."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.reset()

    def reset(self) -> None:
        self._shown: Answer | None = None
        self._seen_for: defaultdict[str | None, float] = defaultdict(float)
        self._previous: tuple[str | None, float] | None = None  # the last frame's label and time
        self._has_state = False

    def smooth(self, answer: Answer, time: float) -> Answer:
        """Return the answer to show for a frame at this many seconds into the stream."""
        if self._previous:
            self._seen_for[self._previous[0]] += time - self._previous[1]
        self._previous = answer.label, time
        needed = max(self._seconds, UNKNOWN_DWELL) if answer.label is None else self._seconds
        shown = self._shown
        if shown and self._has_state and shown.label != answer.label and self._seen_for[answer.label] < needed - 1e-6:
            return shown
        self._seen_for.clear()
        self._shown = answer
        self._has_state |= answer.label is not None  # the first known label has nothing to wait for
        return answer


def relit(sample: Sample, answer: Answer, looks: Looks) -> Sample | None:
    """Return the sample at the brightness of its nearest class's photos, or None if it is about as bright as those.

    It is also None if a much darker or brighter class fits the light better, since the light may then be the state.
    """
    gains = np.exp(looks.means[:, :3]).mean(1) / (sample.pixels[::4, ::4].mean() + 1)
    gain, least = gains[answer.probabilities.argmax()], gains[np.abs(np.log(gains)).argmin()]
    if _is_slight(gain) or not _is_slight(gain / least):
        return None
    gain = min(gain, MOST_GAIN)
    levels = (np.arange(256) * gain).round().clip(0, 255).astype(np.uint8)
    return replace(sample, pixels=levels[sample.pixels], embedding=None, passes=answer.passes, corrected=True)


def _is_slight(gain: float) -> bool:
    return 1 / LEAST_GAIN < gain < LEAST_GAIN
