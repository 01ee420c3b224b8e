"""The patches of the good photos, and how far another picture's patches are from them.

Forward, each patch is explained by a weighted mean of its best match in each good view. What is left over is whitened
by what good photos leave over, so that a usual variation counts for less than a new one. That finds what is added.
In reverse, each patch of a good view looks for its match in the picture. That finds what is missing.
"""

import math
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.model.store import Arrays

NEAREST_VIEWS = 16  # a picture is compared with this many good views, which bounds its time
SEARCH_WIDTH = 128  # matches are searched for in this many principal components
SAMPLED_PATCHES = 4096  # for the principal components
TEMPERATURE = 0.03  # of the softmax over a patch's matches, in cosine
TWIN = 0.25  # two views are near-duplicates if they are this much closer than most pairs
NOISE = 0.004  # a cosine distance that the rounding of an int8 engine can cause
FOLDS = 4

Shown = tuple[np.ndarray, np.ndarray]  # the patches in which something added counts, and something missing


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None], np.float32(1e-12))


def to_levels(patches: np.ndarray, blocks: int) -> np.ndarray:
    """Average the [..., blocks * width] features of several blocks, and store each direction in signed bytes."""
    mean = unit(patches.reshape(*patches.shape[:-1], blocks, -1)).sum(-2)
    return np.rint(mean * (127 / np.maximum(np.abs(mean).max(-1, keepdims=True), 1e-12))).astype(np.int8)


@dataclass(frozen=True)
class Distances:
    """A view's distances from good, each as [patches]."""

    added: np.ndarray
    missing: np.ndarray  # at the places that the patches have in the good view

    @property
    def scores(self) -> tuple[float, float]:
        return _peak(self.added), _peak(self.missing)


@dataclass(frozen=True)
class _Match:
    residuals: np.ndarray  # [patches, width]
    nearest: np.ndarray  # [patches]: the distance to the best match
    views: np.ndarray  # the good views that it was compared with
    reverse: np.ndarray  # [views, patches]: the distance of each of their patches to its best match


class Memory:
    """`levels` is [views, patches, width], from `to_levels`. `fitted` comes from `fit`."""

    def __init__(self, levels: np.ndarray, fitted: Arrays) -> None:
        self._levels, self._fitted = levels, fitted
        self._scales = 1 / np.sqrt(np.einsum("vpw,vpw->vp", levels, levels, dtype=np.float32)).clip(1)
        self._keys = np.stack([self._project(view) for view in levels])
        self._summaries = _summary(self._keys)

    @classmethod
    def fit(cls, levels: np.ndarray, photos: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Return the fitted arrays, and each view's two scores with its own photo held out, as [views, 2].

        `photos` numbers the photo that each view belongs to. A lone photo is compared with its own other patches.
        """
        patches = levels.reshape(-1, levels.shape[2])
        sample = unit(patches[:: math.ceil(len(patches) / SAMPLED_PATCHES)].astype(np.float32))
        fitted = {"basis": np.ascontiguousarray(np.linalg.eigh(sample.T @ sample)[1][:, -SEARCH_WIDTH:])}
        memory = cls(levels, fitted)
        others = _unlike(memory._summaries, photos)
        matches = [memory._match(view, allowed) for view, allowed in zip(levels, others, strict=True)]
        fitted["usual"] = np.stack([match.nearest for match in matches])
        # Each fold is whitened without its own residuals, which would make it look better than a new photo.
        folds = np.unique(photos, return_inverse=True)[1] % FOLDS
        scatters = np.stack([_scatter(matches, folds == fold) for fold in range(folds.max() + 1)])
        counts, total, scores = np.bincount(folds), scatters.sum(0), np.empty((len(levels), 2))
        for fold, (scatter, count) in enumerate(zip(scatters, counts, strict=True)):
            rest = (total - scatter) / (len(levels) - count) if len(counts) > 1 else total / count
            fitted["whitening"] = _whitening(rest)
            for view in np.flatnonzero(folds == fold):
                scores[view] = memory._distances(matches[view]).scores
        fitted["whitening"] = _whitening(total / len(levels))
        return fitted, scores

    def compare(self, levels: np.ndarray, shown: Shown | None = None) -> Distances:
        """Compare one view's [patches, width] levels."""
        return self._distances(self._match(levels, np.arange(len(self._levels))), shown)

    def _project(self, levels: np.ndarray) -> np.ndarray:
        return unit(levels.astype(np.float32) @ self._fitted["basis"])

    def _match(self, levels: np.ndarray, allowed: np.ndarray) -> _Match:
        patches, keys = unit(levels.astype(np.float32)), self._project(levels)
        views = allowed[np.argsort(-self._summaries[allowed] @ _summary(keys), kind="stable")[:NEAREST_VIEWS]]
        is_lone = not len(views)
        views = np.zeros(1, int) if is_lone else views
        cosines = keys @ self._keys[views].transpose(0, 2, 1)  # [views, own patches, their patches]
        if is_lone:
            np.fill_diagonal(cosines[0], -1)
        best = views, cosines.argmax(2).T
        matches, scales = self._levels[best].astype(np.float32), self._scales[best]  # [patches, views, ...]
        exact = (matches @ patches[..., None])[..., 0] * scales
        weights = np.exp((exact - exact.max(1, keepdims=True)) / np.float32(TEMPERATURE))
        residuals = patches - unit(((weights * scales)[:, None] @ matches)[:, 0])
        residuals -= residuals.mean(0)  # what all patches share is the light, or the engine's bias
        return _Match(residuals, 1 - cosines.max(2).max(0), views, 1 - cosines.max(1))

    def _distances(self, match: _Match, shown: Shown | None = None) -> Distances:
        whitened, usual = match.residuals @ self._fitted["whitening"], self._fitted["usual"]
        energy = np.einsum("pw,pw->p", whitened, whitened) * (shown[0] if shown else 1)
        # A patch that no other good photo matches either is not missed. The most complete good view decides.
        missing = (match.reverse - usual[match.views] + usual.mean()).clip(0) * (shown[1] if shown else 1) + NOISE
        closest = np.sort(missing, 1)[:, -3:].sum(1).argmin()
        return Distances(np.sqrt(energy + _blur(energy) / 2 + NOISE), np.sqrt(missing[closest]))


def _summary(keys: np.ndarray) -> np.ndarray:
    """Describe each view by its mean patch in each of a few horizontal bands."""
    return unit(np.concatenate([band.mean(-2) for band in np.array_split(keys, min(4, keys.shape[-2]), -2)], -1))


def _unlike(summaries: np.ndarray, photos: np.ndarray) -> list[np.ndarray]:
    """List the views that each view is tested against. A near-duplicate among them would make it look too good."""
    distances, other = 1 - summaries @ summaries.T, photos[:, None] != photos
    if not other.any():
        return [np.flatnonzero(row) for row in ~np.eye(len(photos), dtype=bool)]
    typical = np.quantile(distances[other], 0.25)
    distinct = other & (distances >= TWIN * typical)
    return [np.flatnonzero(far if far.any() else rest) for far, rest in zip(distinct, other, strict=True)]


def _scatter(matches: list[_Match], chosen: np.ndarray) -> np.ndarray:
    residuals = np.concatenate([matches[view].residuals for view in np.flatnonzero(chosen)])
    return residuals.T @ residuals / np.float32(len(matches[0].residuals))


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Shrink the covariance halfway to the identity. Whitened distances keep about the scale of cosine distances."""
    identity = np.eye(len(covariance))
    shrunk = covariance / max(np.trace(covariance) / len(covariance), 1e-12) + identity
    return np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(shrunk)).T, np.float32)


def _blur(values: np.ndarray) -> np.ndarray:
    grid = np.pad(values.reshape(math.isqrt(len(values)), -1), 1, mode="edge")
    rows = grid[:-2] + 2 * grid[1:-1] + grid[2:]
    return ((rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 16).ravel()


def _peak(distances: np.ndarray) -> float:
    """Blend the worst patch, which finds a pinhole, with the worst three, which are less noisy."""
    worst = np.sort(distances)[-3:]
    return float(worst[-1] + worst.mean()) / 2
