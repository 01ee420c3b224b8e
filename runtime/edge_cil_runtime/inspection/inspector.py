"""One product's inspector: fitted from reference photos, it turns a picture's patch features into a verdict.

A reference is the arrays of one photo: its pose, and `levels` as [views, patches, width]. The first view shows the
whole part, and any others are its tiles. Whole views and tiles each have a memory and a scale of their own.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from edge_cil_runtime.inspection.alignment import Aligner
from edge_cil_runtime.inspection.memory import Distances, Memory, Shown
from edge_cil_runtime.inspection.part import SIGNATURE_SHAPE
from edge_cil_runtime.inspection.threshold import Scale, Threshold
from edge_cil_runtime.inspection.verdict import DIGITS, Heat, Verdict
from edge_cil_runtime.inspection.window import MOST_TILES, Window
from edge_cil_runtime.model.store import Arrays

TRUSTED_PHOTOS = 8  # the nominal rate of false rejects counts as much as this many held-out photos
REFERENCE = {"levels": np.int8, "signatures": np.float32, "box": np.float32, "grid": np.int32, "close_up": np.bool_}
KINDS = {"whole": slice(0, 1), "tiles": slice(1, None)}  # of view, and their rows in `levels`


def is_reference(arrays: Arrays) -> bool:
    """A photo that was also taught with boxes has the detector's features instead."""
    return "grid" in arrays


def checked_reference(arrays: Arrays) -> Arrays:
    """Raise ValueError unless a reference that came from elsewhere is well formed."""
    levels, signatures, box, grid, close_up = (arrays[name] for name in REFERENCE)
    (views, patches, _), tiles = levels.shape, math.prod(grid.tolist())
    fits = (
        all(arrays[name].dtype == dtype for name, dtype in REFERENCE.items())
        and (signatures.shape, box.shape, grid.shape, close_up.shape) == ((2, *SIGNATURE_SHAPE), (4,), (2,), (1,))
        and 0 < grid.min() <= tiles <= MOST_TILES
        and views == (1 + tiles if tiles > 1 else 1)
        and 0 < math.isqrt(patches) ** 2 == patches
    )
    if not (fits and (np.abs(signatures) <= 1).all() and (np.abs(box) < 1e6).all() and (box[:2] < box[2:]).all()):
        raise ValueError("the features of an inspected photo have the wrong shapes, types or values")
    return arrays


def fit_inspector(good: Sequence[Arrays], defective: Sequence[Arrays] = ()) -> Arrays:
    """Return what `Inspector` needs beside the good references."""
    fitted = {"defects": np.empty(0)}
    for kind, (levels, photos) in _banks(good).items():
        arrays, scores = Memory.fit(levels, photos)
        fitted[f"{kind}.held_out"] = np.stack([scores[photos == photo].max(0) for photo in np.unique(photos)])
        fitted |= {f"{kind}.{name}": array for name, array in arrays.items()}
    if defective:
        inspector = Inspector("", good, fitted, 0.5)
        fitted["defects"] = np.array([inspector.deviation(one["levels"]) for one in defective])
    return fitted


class Inspector:
    """It never changes, and never calls the network."""

    def __init__(self, product: str, good: Sequence[Arrays], fitted: Arrays, reject_rate: float) -> None:
        self.product, self._good, self._fitted = product, good, fitted
        self._scales = {kind: Scale.of(fitted[f"{kind}.held_out"]) for kind in KINDS if f"{kind}.held_out" in fitted}
        # The worse of two kinds of view decides, so each gets half of the false rejects.
        self._threshold = Threshold.of(len(good), reject_rate / len(self._scales), fitted["defects"])

    @cached_property
    def aligner(self) -> Aligner:
        return Aligner(self._good)

    @cached_property
    def _memories(self) -> dict[str, Memory]:
        return {
            kind: Memory(levels, {name: self._fitted[f"{kind}.{name}"] for name in ("basis", "usual", "whitening")})
            for kind, (levels, _) in _banks(self._good).items()
        }

    @property
    def held_out_scores(self) -> np.ndarray:
        """The anomaly score of each good reference's whole view against the others."""
        return self._score(self._scales["whole"].deviation(self._fitted["whole.held_out"]))

    @property
    def reject_rate(self) -> float:
        """The fraction of good parts to expect to be rejected. It is higher if held-out photos are rejected."""
        nominal, rejected = self._threshold.reject_rate * len(self._scales), self.held_out_scores > 1
        return max(nominal, (nominal * TRUSTED_PHOTOS + int(rejected.sum())) / (TRUSTED_PHOTOS + len(rejected)))

    @property
    def defect_scores(self) -> np.ndarray:
        return self._score(self._fitted["defects"])

    def score(self, levels: np.ndarray) -> float:
        return float(self._score(np.array(self.deviation(levels))))

    def deviation(self, levels: np.ndarray) -> float:
        """Return how many spreads a picture's worst view lies above the good photos."""
        compared = self._compare(levels, [None] * len(levels))
        return max(float(scale.deviation(np.array(one.scores))) for scale, one in compared)

    def inspect(self, levels: np.ndarray, windows: Sequence[Window], size: tuple[int, int]) -> Verdict:
        """Judge a picture of this size, from the `levels` of the windows that `aligner` chose."""
        side = math.isqrt(levels.shape[1])
        compared = self._compare(levels, [window.shown(side) for window in windows])
        heats = [
            Heat(window, self._heat(*one).reshape(side, side)) for window, one in zip(windows, compared, strict=True)
        ]
        score = max(float(one.scores.max()) for one in heats)
        return Verdict(self.product, round(score, DIGITS), (0, 0, *size), size, heats)

    def _compare(self, levels: np.ndarray, shown: Sequence[Shown | None]) -> list[tuple[Scale, Distances]]:
        return [
            (self._scales[kind], memory.compare(view, own))
            for kind, memory in self._memories.items()
            for view, own in zip(levels[KINDS[kind]], shown[KINDS[kind]], strict=True)
        ]

    def _score(self, deviation: np.ndarray) -> np.ndarray:
        """A score of 1.2 is about a distance from good that is 20% above the threshold."""
        return np.exp((deviation - self._threshold.deviation) * self._scales["whole"].spreads[0])

    def _heat(self, scale: Scale, distances: Distances) -> np.ndarray:
        """Return each patch's score. The highest is the view's score, and lies where the stronger evidence does."""
        added, missing = scale.parts(np.array(distances.scores))
        heat = distances.added / distances.added.max() * self._score(added)
        if missing > 0:
            heat = np.maximum(heat, (distances.missing / distances.missing.max()) ** 2 * self._score(missing))
        return heat / heat.max() * self._score(added + missing)


def _banks(good: Sequence[Arrays]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each kind's views, and the reference that each view is from. Tiles of another grid are left out."""
    grid, banks = Aligner(good).grid, {}
    for kind, rows in KINDS.items():
        views = [one["levels"][rows if kind == "whole" or tuple(one["grid"]) == grid else slice(0)] for one in good]
        if len(levels := np.concatenate(views)):
            banks[kind] = levels, np.repeat(np.arange(len(good)), list(map(len, views)))
    return banks
