"""Decide whether a picture shows a known class, with a threshold that is fitted to the model's own photos.

A picture's *match* is its whitened cosine to the nearest class, plus half of its lead over the runner-up. The scale is
set so that a blank picture's cosine is 0 and the class mean's is 1, which gives it one meaning on every backbone.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from edge_cil_runtime.classify.fitting import Fit, class_means, whitened
from edge_cil_runtime.classify.heads import Head, project, unit
from edge_cil_runtime.settings import DEFAULT_REJECT_RATE

THRESHOLD = 0.5  # a familiarity below this is unknown
CENTRING = 0.5  # with few classes, subtracting their whole mean would remove what sets them apart from other things
LEAD_WEIGHT = 0.5
BLANK_MARGIN = 0.1  # a picture may look this much more like a blank than any photo of its class does

CALIBRATION_PHOTOS = 4000
DUPLICATE_VARIATION = 0.03  # a photo that varies less than this from its class is a near-duplicate
PRIOR_PHOTOS = 3  # each prior counts as this many photos
PRIOR_MATCH = 0.9
PRIOR_SPREAD = 0.25
OWN_WEIGHT = 0.7  # how far a class's typical match follows its own photos and not the whole model's
MIN_TYPICAL = 0.05
TAIL_PHOTOS = 10  # with this many photos in the rejected tail, their quantile counts as much as the normal estimate

# Photos of a rigid part on a plain belt agree so well that a new pose, or video compression, falls outside all of them.
# So no limit is tighter than that of a class whose matches have this mean and standard deviation.
# The more the photos vary beyond RIGID_VARIATION, the more they can be trusted, and the bound rises out of the way.
TIGHTEST_MATCH, TIGHTEST_SPREAD = 1.3, 0.34
RIGID_VARIATION, TRUST = 0.07, 5.0


@dataclass(frozen=True)
class Matcher:
    """Compares embeddings with the class means and with blank pictures, in a whitened space."""

    centre: np.ndarray  # [width]
    whitening: np.ndarray  # [width, width]
    prototypes: np.ndarray  # [classes, width]
    blanks: np.ndarray  # [pictures, width]
    baseline: np.ndarray  # [classes]: the mean cosine of the blanks to each class

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Map unit embeddings, or means of them, to unit vectors of the whitened space."""
        return unit(project(points - self.centre, self.whitening))

    def compare(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For [..., width] embeddings, return the nearest class, the match, and the lead over the nearest blank."""
        white = self.whiten(unit(embeddings))
        cosines, blank = project(white, self.prototypes), project(white, self.blanks).max(-1)
        nearest, best = cosines.argmax(-1), cosines.max(-1)
        np.put_along_axis(cosines, np.asarray(nearest)[..., None], -1, -1)
        runner_up, baseline = np.maximum(cosines.max(-1), np.minimum(blank, best)), self.baseline[nearest]
        span = np.maximum(1 - baseline, 1e-6)
        return nearest, (best + LEAD_WEIGHT * (best - runner_up) - baseline) / span, (best - blank) / span


@dataclass(frozen=True)
class Unknowns(Matcher):
    """A matcher with the limits of each class."""

    typical: np.ndarray  # [classes]: the match of a typical photo
    limit: np.ndarray  # [classes]: a lower match than this is unknown
    least_lead: np.ndarray  # [classes]: so is a smaller lead over the blanks; below 0 if the class itself looks blank

    def familiarity(self, embedding: np.ndarray) -> float:
        """Return 1 for a typical photo of a class, THRESHOLD at the class's limit, and down to 0 beyond it."""
        nearest, match, lead = self.compare(embedding[: len(self.centre)])
        above_limit = (match - self.limit[nearest]) / (self.typical[nearest] - self.limit[nearest])
        above_blanks = (lead - self.least_lead[nearest]) / BLANK_MARGIN
        return float(np.clip(THRESHOLD + (1 - THRESHOLD) * min(above_limit, above_blanks), 0, 1))


def fit_unknowns(fit: Fit, background: np.ndarray, reject_rate: float = DEFAULT_REJECT_RATE) -> Unknowns:
    """Fit limits that reject about this fraction of new photos.

    `background` holds embeddings of blank pictures. If they are cut short, only that part of an embedding counts.
    """
    fit = _narrowed(whitened(fit), background.shape[1])
    directions, classes, rows = fit.directions, len(fit.counts), fit.sample(CALIBRATION_PHOTOS)
    labels, (matches, leads) = fit.labels[rows], np.empty((2, len(rows)))
    for fold, head in enumerate(fit.fold_heads):
        kept, held = fit.folds != fold, fit.folds[rows] == fold
        matcher = make_matcher(class_means(directions[kept], fit.labels[kept], classes), background, head.whitening)
        _, matches[held], leads[held] = matcher.compare(directions[rows[held]])

    # A near-duplicate says nothing of how much its class varies, so it gets little weight.
    weights = distinctness(fit, background)[rows]
    # The mean of few distinct photos is noisy, which lowers every match with it by about this factor.
    attenuation = (1 + 1 / distinct_photos(fit, background)) ** -0.5

    typical, ratios = _typical_matches(matches, labels, weights, attenuation)
    tightest = _tightest_limits(fit, background, reject_rate) * attenuation
    limit = np.minimum(typical * _lower_quantile(ratios, weights, reject_rate), tightest)
    least_lead = np.zeros(classes)
    np.minimum.at(least_lead, labels, leads - BLANK_MARGIN)
    return Unknowns(
        **vars(make_matcher(fit.means, background, fit.head.whitening)),
        typical=typical.astype(np.float32),
        limit=limit.astype(np.float32),
        least_lead=least_lead.astype(np.float32),
    )


def _narrowed(fit: Fit, width: int) -> Fit:
    """Keep what the limits need of the first coordinates. A whitening is triangular, so its corner whitens them."""
    head, *fold_heads = (Head(None, whitening=one.whitening[:width, :width]) for one in (fit.head, *fit.fold_heads))
    return replace(fit, head=head, fold_heads=fold_heads, embeddings=fit.embeddings[:, :width])


def distinctness(fit: Fit, background: np.ndarray) -> np.ndarray:
    """Return a [photos] weight that falls from 1 to 0 as a photo becomes a near-duplicate of its class's mean."""
    return np.clip(_variation(fit, background) / DUPLICATE_VARIATION, 0, 1) ** 2


def distinct_photos(fit: Fit, background: np.ndarray) -> np.ndarray:
    """Return the [classes] numbers of photos, with near-duplicates counted as one."""
    return 1 + (fit.counts - 1) * np.bincount(fit.labels, distinctness(fit, background)) / fit.counts


def make_matcher(means: np.ndarray, background: np.ndarray, whitening: np.ndarray) -> Matcher:
    """Build a matcher from the class means of unit embeddings, and the embeddings of blank pictures."""
    centre = np.float32(CENTRING) * means.mean(0)
    prototypes, blanks = (unit((points - centre) @ whitening.T) for points in (means, unit(background)))
    return Matcher(centre, whitening, prototypes, blanks, prototypes @ blanks.mean(0))


def _variation(fit: Fit, background: np.ndarray) -> np.ndarray:
    """Return each photo's cosine distance to its class's mean, as a fraction of the blank pictures' distance."""
    means = unit(fit.means)
    distance = 1 - np.einsum("pd,pd->p", fit.directions, means[fit.labels])
    return distance / np.maximum(1 - means @ unit(background).mean(0), 1e-9).astype(float)[fit.labels]


def _tightest_limits(fit: Fit, background: np.ndarray, reject_rate: float) -> np.ndarray:
    """Return the [classes] bounds that keep very consistent photos from making a limit too tight."""
    sums, freedom = np.bincount(fit.labels, _variation(fit, background)), fit.counts - 1
    variation = np.minimum(sums / freedom.clip(min=1), sums.sum() / max(1, freedom.sum()))
    rigid = NormalDist(TIGHTEST_MATCH, TIGHTEST_SPREAD).inv_cdf(reject_rate)
    return rigid + TRUST * np.maximum(0, variation - RIGID_VARIATION)


def _typical_matches(
    matches: np.ndarray, labels: np.ndarray, weights: np.ndarray, attenuation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's typical match, and each photo's match as a fraction of what the other photos predict."""
    overall = (weights @ (matches / attenuation[labels]) + PRIOR_PHOTOS * PRIOR_MATCH) / (weights.sum() + PRIOR_PHOTOS)
    expected = overall * attenuation
    excess = OWN_WEIGHT * weights * (matches - expected[labels])
    total, photos = (np.bincount(labels, values, len(expected)) for values in (excess, weights))
    typical = expected + total / (photos + PRIOR_PHOTOS)
    from_others = expected[labels] + (total[labels] - excess) / (photos[labels] - weights + PRIOR_PHOTOS)
    return typical.clip(min=MIN_TYPICAL), matches / from_others.clip(min=MIN_TYPICAL)


def _lower_quantile(ratios: np.ndarray, weights: np.ndarray, rate: float) -> float:
    """Estimate a low quantile of ratios around 1. Few photos have no tail, so a normal curve stands in for theirs."""
    squares = 2 * weights @ np.minimum(ratios - 1, 0) ** 2  # the lower half only, since the ratios are skewed
    spread = np.sqrt((squares + PRIOR_PHOTOS * PRIOR_SPREAD**2) / (weights.sum() + PRIOR_PHOTOS))
    quantile = NormalDist(1, spread).inv_cdf(rate)
    if tail := rate * weights.sum():
        order = np.argsort(ratios, kind="stable")
        measured = np.interp(tail, np.cumsum(weights[order]), ratios[order])
        quantile += (measured - quantile) * tail / (tail + TAIL_PHOTOS)
    return min(quantile, 0.99)  # a typical photo stays above the limit
