"""What inspection says of one picture: a score, a heat map, and the boxes of the defects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from edge_cil_runtime.inspection.window import Window

DIGITS = 4
BARELY = 1.01  # the score of a reject that no patch explains
FINE_SIDE = 512  # a larger heat map is drawn at this size, and enlarged
EDGE, BOX_LEVEL = 0.9, 0.7  # a box holds the patches above this score, and above this fraction of the picture's
MOST_DEFECTS = 16

# Why there is no verdict: the class is not an inspected one, the budget ran out, the model lacks the product's
# good photos, the part was never wholly in view, or nothing is in view.
Uninspected = Literal["class", "budget", "no_references", "cut_off", "nothing"]


@dataclass(frozen=True)
class Defect:
    """One entry of a result's `defects`.

    Example:
        >>> model.predict("cookie.jpg").defects
        [Defect(box=(205, 274, 370, 438), score=1.32)]
    """

    box: tuple[int, int, int, int]  # left, top, right and bottom, in pixels
    score: float

    def to_dict(self) -> dict[str, Any]:
        return {"box": list(self.box), "score": self.score}


@dataclass(frozen=True)
class Heat:
    """The anomaly score of each patch in a window."""

    window: Window
    scores: np.ndarray  # [rows, columns]


@dataclass(frozen=True, eq=False)
class Verdict:
    product: str  # the class that the picture was inspected as
    score: float  # above 1 is a defect
    box: tuple[int, int, int, int]  # the inspected picture, in the pixels of the source
    source_size: tuple[int, int]
    heats: Sequence[Heat] = field(repr=False)

    @property
    def is_defect(self) -> bool:
        return self.score > 1

    def moved(self, right: int, down: int, source_size: tuple[int, int] | None = None) -> "Verdict":
        """Return it for a larger source, in which the picture lies this far from the top left."""
        (left, top, far, bottom), shift = self.box, complex(right, down)
        heats = [Heat(replace(one.window, corner=one.window.corner + shift), one.scores) for one in self.heats]
        box = left + right, top + down, far + right, bottom + down
        return replace(self, box=box, heats=heats, source_size=source_size or self.source_size)

    def rejected(self) -> "Verdict":
        """Return it as a defect, for a thing that matches the good photos but is not recognised."""
        return replace(self, score=max(self.score, BARELY))

    def defects(self) -> list[Defect]:
        """List the defects, the worst first. A reject always has one, if only the whole picture."""
        if not self.is_defect:
            return []
        found, limits = [], np.clip(self.box, 0, self.source_size * 2).tolist()
        for heat in self.heats:
            for blob in _blobs(heat.scores > max(EDGE, BOX_LEVEL * self.score)):
                (rows, columns), side = np.nonzero(blob), len(blob)
                cells = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / side
                left, top, right, bottom = _bounds(heat.window, cells).clip(limits[:2] * 2, limits[2:] * 2)
                box = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
                if (score := round(float(heat.scores[blob].max()), DIGITS)) > 1 and left < right and top < bottom:
                    found.append(Defect(box, score))
        return _merged(found)[:MOST_DEFECTS] or [Defect(tuple(limits), self.score)]


@dataclass(frozen=True)
class VerdictFields:
    """What a record says of inspection. `defects` is None if the model inspects no class."""

    defect: bool | None = None
    anomaly_score: float | None = None
    defects: list[Defect] | None = None
    uninspected: Uninspected | None = None

    def describe(self) -> str:
        """Give the verdict in words. It is empty where none was due."""
        if self.defect is not None:
            return f"{'DEFECT' if self.defect else 'good'} {self.anomaly_score:.2f}"
        return "" if self.uninspected in (None, "class", "nothing") else f"not inspected ({self.uninspected})"

    def to_dict(self) -> dict[str, Any]:
        if self.defects is None:
            return {}
        reason = {"uninspected": self.uninspected} if self.uninspected else {}
        defects = [one.to_dict() for one in self.defects]
        return {"defect": self.defect, "anomaly_score": self.anomaly_score, "defects": defects, **reason}


def verdict_fields(outcomes: Sequence[Verdict | Uninspected | None], late: bool = False) -> VerdictFields:
    """Sum up what is in one picture. One defect rejects it; it passes only if it is in time, with nothing left out."""
    verdicts = [one for one in outcomes if isinstance(one, Verdict)]
    reasons = sorted((one for one in outcomes if isinstance(one, str)), key=lambda one: one == "class")
    if not verdicts:
        return VerdictFields(defects=[], uninspected=reasons[0]) if reasons else VerdictFields()
    score = max(one.score for one in verdicts)
    if score <= 1 and (gap := "budget" if late else next((one for one in reasons if one != "class"), None)):
        return VerdictFields(defects=[], uninspected=gap)
    defects = sorted((defect for one in verdicts for defect in one.defects()), key=lambda one: -one.score)
    return VerdictFields(score > 1, score, defects)


def heat_map(verdicts: Sequence[Verdict], size: tuple[int, int] | None = None) -> np.ndarray:
    """Return [height, width] anomaly scores, by default at the source's size. What was not inspected is 0."""
    source_size = verdicts[0].source_size
    size = size or source_size
    shrink = min(1, FINE_SIDE / max(size))
    width, height = (max(1, round(shrink * side)) for side in size)
    step_x, step_y = source_size[0] / width, source_size[1] / height
    scores = np.zeros((height, width), np.float32)
    for verdict in verdicts:
        left, top, right, bottom = np.rint(np.array(verdict.box) / [step_x, step_y, step_x, step_y]).astype(int).clip(0)
        part = scores[top:bottom, left:right]
        for heat in verdict.heats if part.size else ():
            corners = complex(left * step_x, top * step_y) + np.array([0, step_x, 1j * step_y])
            x, y = (len(heat.scores) * one for one in heat.window.fractions(corners))
            matrix = x[1] - x[0], x[2] - x[0], x[0], y[1] - y[0], y[2] - y[0], y[0]
            image = Image.fromarray(heat.scores.astype(np.float32))
            image = image.transform(part.shape[::-1], Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
            np.maximum(part, np.asarray(image), out=part)
    return scores if shrink == 1 else np.array(Image.fromarray(scores).resize(size, Image.Resampling.BILINEAR))


def _bounds(window: Window, box: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the upright box around one that is given in fractions of a window."""
    corners = window.point(*np.meshgrid(box[::2], box[1::2])).round(3)
    return np.array([corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()])


def _blobs(mask: np.ndarray) -> list[np.ndarray]:
    """Split a small mask into its 8-connected components."""
    labels = np.where(mask, np.arange(1, mask.size + 1).reshape(mask.shape), 0)
    while True:
        spread = np.lib.stride_tricks.sliding_window_view(np.pad(labels, 1), (3, 3)).max((2, 3)) * mask
        if np.array_equal(spread, labels):
            return [labels == label for label in np.unique(labels[mask])]
        labels = spread


def _merged(defects: Sequence[Defect]) -> list[Defect]:
    """Join overlapping boxes, because the whole view and a tile both see a defect."""
    merged: list[Defect] = []
    for one in sorted(defects, key=lambda one: -one.score):
        for index, other in enumerate(merged):
            low, high = np.minimum(one.box, other.box).tolist(), np.maximum(one.box, other.box).tolist()
            if high[0] < low[2] and high[1] < low[3]:
                merged[index] = Defect((low[0], low[1], high[2], high[3]), other.score)
                break
        else:
            merged.append(one)
    return merged
