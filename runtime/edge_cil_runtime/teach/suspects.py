"""Find the photos that were probably taught under the wrong name."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.classify.fitting import Fit, whitened
from edge_cil_runtime.classify.unknowns import LEAD_WEIGHT, distinctness, make_matcher

MIN_PHOTOS = 3  # of two photos that disagree, either could be the wrong one
REFERENCE_PHOTOS = 600
BELOW_MODEL = 1.75  # a suspect's agreement is this many standard deviations below the model's median
BELOW_CLASS = 1.0  # and this many below its own class's, so that a hard class is not suspect as a whole
LOOKS_LIKE = 0.05  # a photo looks like a class if it is as near to it as this quantile of photos are to their own
MIN_SPREAD = 0.1  # where all photos agree closely, a slightly odd one is still no mistake
MAD_TO_SIGMA = 1.48  # turns a median absolute deviation into a standard deviation


@dataclass(frozen=True)
class Suspect:
    """A photo that does not agree with the others of its class."""

    label: str
    index: int  # its position among its class's photos
    looks_like: str | None  # None if it looks like no class
    score: float  # standard deviations below the model's median agreement


def find_suspects(fit: Fit, names: Sequence[str], background: np.ndarray, label: int | None = None) -> list[Suspect]:
    """Return the suspect photos of one class or of all, worst first. `background` holds blank pictures' embeddings."""
    fit = whitened(fit)
    rows = np.flatnonzero((fit.counts[fit.labels] >= MIN_PHOTOS) & (label is None or fit.labels == label))
    if not len(rows):
        return []
    sample = fit.sample(REFERENCE_PHOTOS)
    distinct = sample[distinctness(fit, background)[sample] > 0.5]
    own, rival, nearest = _compare_with_others(
        fit, background, np.concatenate([rows, distinct if len(distinct) else sample])
    )
    agreement, reference = np.split(own - LEAD_WEIGHT * rival, [len(rows)])
    median = np.median(reference)
    spread = max(MIN_SPREAD, MAD_TO_SIGMA * np.median(abs(reference - median)))
    scores, labels = (median - agreement) / spread, fit.labels[rows]
    suspects = []
    for row in np.flatnonzero(scores > BELOW_MODEL):
        siblings = np.flatnonzero(labels == labels[row])
        if scores[row] - np.median(scores[siblings]) > BELOW_CLASS:
            fits_there = rival[row] > max(own[row], np.quantile(own[len(rows) :], LOOKS_LIKE))
            looks_like = names[nearest[row]] if fits_there else None
            suspects.append(
                Suspect(names[labels[row]], int(row - siblings[0]), looks_like, round(float(scores[row]), 2))
            )
    return sorted(suspects, key=lambda suspect: -suspect.score)


def _compare_with_others(fit: Fit, background: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each photo's cosine to the rest of its class and to the nearest other class, and that other class."""
    directions, counts, means = fit.directions, fit.counts, fit.means
    own, rival, nearest = np.empty(len(rows)), np.empty(len(rows)), np.empty(len(rows), int)
    # A whitening that was fitted on a wrong photo hides it, so use that of the fold which held the photo out.
    for fold, head in enumerate(fit.fold_heads):
        matcher, held = make_matcher(means, background, head.whitening), fit.folds[rows] == fold
        photos, labels = directions[rows[held]], fit.labels[rows[held]]
        rest = means[labels] + (means[labels] - photos) / (counts[labels, None] - 1).astype(np.float32)
        white, baseline = matcher.whiten(photos), matcher.baseline[labels]
        cosines = white @ matcher.prototypes.T
        cosines[np.arange(len(labels)), labels] = baseline  # what a model of one class has in place of a rival
        span = np.maximum(1 - baseline, 1e-6)
        own[held] = ((white * matcher.whiten(rest)).sum(1) - baseline) / span
        rival[held], nearest[held] = (cosines.max(1) - baseline) / span, cosines.argmax(1)
    return own, rival, nearest
