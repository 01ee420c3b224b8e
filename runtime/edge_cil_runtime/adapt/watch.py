"""Noticing drift: in one frame, or where it is too mild for that, in what frames of several classes have in common."""

from collections import deque

import numpy as np

from edge_cil_runtime.adapt.correction import is_marked
from edge_cil_runtime.classify.looks import Looks

UNFAMILIAR = 0.65
RECENT = 16  # frames


class Watch:
    def __init__(self) -> None:
        self._recent: deque[tuple[np.ndarray, int]] = deque(maxlen=RECENT)

    def has_drifted(self, look: np.ndarray, label: int, familiarity: float, looks: Looks) -> bool:
        self._recent.append((look, label))
        return familiarity < UNFAMILIAR or looks.is_unusual(look, label) or share_a_shift(list(self._recent), looks)


def share_a_shift(seen: list[tuple[np.ndarray, int]], looks: Looks) -> bool:
    """Whether these looks, each with its class, differ from their classes' in one marked way, and not by chance.

    Each class counts once, since its frames may all show the same thing.
    """
    labels = {label for _, label in seen}
    own = [np.mean([look for look, label in seen if label == one], axis=0) for one in labels]
    look, usual = np.mean(own, axis=0), looks.means[list(labels)].mean(0)
    return is_marked(look, usual) and len(labels) ** 0.5 * looks.distance(look, usual) > float(looks.limit)
