"""Recent drifted frames, balanced over the classes that they were taken for."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

CAPACITY = 64
MAX_AGE = 600  # frames
RECENT = 256  # frames whose classes tell how varied the stream is


@dataclass
class Sample:
    pixels: np.ndarray  # as it came
    look: np.ndarray
    label: int
    familiarity: float  # as it was answered
    number: int
    plain: tuple[float, int] | None  # its familiarity and class with no adaptation, once known


class Memory:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._labels: deque[int] = deque(maxlen=RECENT)

    def add(self, sample: Sample) -> None:
        self._labels.append(sample.label)
        self.samples = [*(kept for kept in self.samples if sample.number - kept.number < MAX_AGE), sample]
        if len(self.samples) > CAPACITY:
            counts = Counter(kept.label for kept in self.samples)
            del self.samples[max(range(len(self.samples)), key=lambda index: counts[self.samples[index].label])]

    def look(self) -> np.ndarray:
        return np.mean([sample.look for sample in self.samples], axis=0)

    def familiarity(self) -> float:
        return float(np.mean([sample.familiarity for sample in self.samples]))

    def spread(self, count: int) -> list[Sample]:
        """Evenly from the oldest to the newest."""
        positions = np.linspace(0, len(self.samples) - 1, min(count, len(self.samples)))
        return [self.samples[round(position)] for position in positions]

    def variety(self) -> float:
        """The number of equally common classes that would be as varied as the recent frames."""
        shares = np.array(list(Counter(self._labels).values())) / max(1, len(self._labels))
        return float(np.exp(-(shares * np.log(shares)).sum()))

    def one_of_each(self, count: int, least_familiarity: float, random: np.random.Generator) -> list[Sample]:
        shuffled = (self.samples[index] for index in random.permutation(len(self.samples)))
        return list({one.label: one for one in shuffled if one.familiarity >= least_familiarity}.values())[:count]
