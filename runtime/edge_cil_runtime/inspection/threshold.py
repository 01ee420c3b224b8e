"""From the held-out scores of the good photos to a threshold, for a wanted rate of false rejects.

Log scores of good parts are taken to be normal. Their spread is shrunk towards one that is typical of products, and
the threshold is a quantile of the Student's t distribution that follows, so that few photos give a wider margin.
"""

import math
from dataclasses import dataclass

import numpy as np

TYPICAL_SPREADS = (0.08, 0.05)  # of the log scores for what is added and for what is missing
PRIOR_PHOTOS = 8  # those spreads count as much as this many photos
OUTLIER = 2  # scores are winsorised at this many spreads from their median
DEGREES = 2.5, 15  # the least and the most; real scores have heavier tails than a normal distribution
LEAST_FOR_MISSING = 3  # photos; with fewer, nothing says which patches every good part has
LONE_ALLOWANCE = 0.6  # other good parts are further from a lone photo than its own patches are, by this log factor
MISSING_FROM = 1.0  # what is missing counts from this many spreads
MISSING_ADDS = 0.35  # it shifts the upper tail of good parts by about this many
LEEWAY = 3  # known defects change the rate of false rejects by at most this factor
ENOUGH_DEFECTS = 4  # to raise the threshold
MARGIN = 0.3  # spreads between a lowered threshold and the defect that it is to catch


@dataclass(frozen=True)
class Scale:
    """Measures the log scores of one kind of view in spreads above the good photos' mean."""

    means: np.ndarray  # [2]
    spreads: np.ndarray  # [2]

    @classmethod
    def of(cls, held_out: np.ndarray) -> "Scale":
        """`held_out` is [photos, 2]."""
        means, spreads = np.transpose(
            [_estimate(*one) for one in zip(np.log(held_out).T, TYPICAL_SPREADS, strict=True)]
        )
        if len(held_out) < LEAST_FOR_MISSING:
            means += (LONE_ALLOWANCE if len(held_out) == 1 else 0, math.inf)
        return cls(means, spreads)

    def parts(self, scores: np.ndarray) -> np.ndarray:
        """Return what each of the [..., 2] scores adds to the deviation."""
        return ((np.log(scores) - self.means) / self.spreads - (0, MISSING_FROM)).clip((-np.inf, 0))

    def deviation(self, scores: np.ndarray) -> np.ndarray:
        return self.parts(scores).sum(-1)


@dataclass(frozen=True)
class Threshold:
    deviation: float
    reject_rate: float  # the fraction of good parts that it is expected to reject

    @classmethod
    def of(cls, photos: int, reject_rate: float, defects: np.ndarray) -> "Threshold":
        """`defects` holds the deviations of the known defects."""
        deviations, tail = _tail(photos)
        lowest, wanted, highest = np.interp(-reject_rate * np.array([LEEWAY, 1, 1 / LEEWAY]), -tail, deviations)
        chosen = wanted
        if len(within_reach := defects[defects - MARGIN >= max(0, lowest)]):
            chosen = min(wanted, within_reach.min() - MARGIN)
        if len(defects) >= ENOUGH_DEFECTS and defects.min() - MARGIN > wanted:
            chosen = min(highest, (wanted + defects.min() - MARGIN) / 2)
        return cls(float(chosen), float(np.interp(chosen, deviations, tail)))


def _estimate(values: np.ndarray, typical: float) -> tuple[float, float]:
    """Return the mean and the spread, hardly disturbed by a defective photo among the good ones."""

    def shrunk(variance: float) -> float:
        return math.sqrt(np.average([typical**2, variance], weights=[PRIOR_PHOTOS, len(values) - 1]))

    median = np.median(values)
    reach = OUTLIER * shrunk((1.48 * np.median(np.abs(values - median))) ** 2)
    clipped = values.clip(median - reach, median + reach)
    return float(clipped.mean()), shrunk(clipped.var(ddof=1) if len(values) > 1 else 0)


def _tail(photos: int) -> tuple[np.ndarray, np.ndarray]:
    """Return some deviations, and the fraction of new good parts that exceeds each."""
    degrees, deviations = np.clip(photos - 1, *DEGREES), np.linspace(-40, 40, 8001)
    density = (1 + deviations**2 / (1 + 1 / photos) / degrees) ** (-(degrees + 1) / 2)
    return deviations + MISSING_ADDS, 1 - np.cumsum(density) / density.sum()
