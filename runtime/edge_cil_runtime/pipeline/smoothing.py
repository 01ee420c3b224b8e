"""Debouncing of a stream's label. It hides near ties, and lets every clear change through at once."""

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.classify.unknowns import THRESHOLD

DEBOUNCE = 0.6  # seconds; a little longer than one reused answer lasts
SAME_SCENE = 0.9  # the cosine between two frames' embeddings
# A new class is a clear change when it is this many times as probable as the shown one.
NEW_SCENE_ODDS, SAME_SCENE_ODDS = 3, 100
CLEAR_FAMILIARITY = 0.25  # in the same scene, a change to or from unknown is clear this far from the threshold


class Smoother:
    """Holds only a label that has itself lasted for DEBOUNCE, so a brief error is never shown for longer."""

    def __init__(self) -> None:
        self._shown: Answer | None = None  # the last answer that agreed with the shown label
        self._first_seen = self._last_seen = 0.0

    def reset(self) -> None:
        self._shown = None

    def smooth(self, answer: Answer, time: float) -> Answer:
        """Return the answer to show for a frame at this many seconds into the stream."""
        shown = self._shown
        if shown is None:
            self._first_seen = time
        elif shown.label != answer.label:
            lasted, absent = self._last_seen - self._first_seen, time - self._last_seen
            if absent < DEBOUNCE <= lasted and not _is_clear_change(shown, answer):
                return shown
            self._first_seen = time
        self._shown, self._last_seen = answer, time
        return answer


def _is_clear_change(shown: Answer, answer: Answer) -> bool:
    same_scene = unit(shown.embedding) @ unit(answer.embedding) >= SAME_SCENE
    if shown.label is None or answer.label is None:
        return not same_scene or abs(answer.familiarity - THRESHOLD) > CLEAR_FAMILIARITY
    odds = SAME_SCENE_ODDS if same_scene else NEW_SCENE_ODDS
    return answer.probabilities.max() > odds * answer.probabilities[shown.probabilities.argmax()]
