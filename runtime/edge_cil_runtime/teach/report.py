"""The report on a taught class. Its figures come from cross-validation on the stored photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edge_cil_runtime.classify.fitting import Fit
from edge_cil_runtime.classify.unknowns import distinct_photos
from edge_cil_runtime.teach.suspects import find_suspects

NEIGHBOURS = 3
SIMILAR = 0.7  # two classes get mixed up when the cosine between their prototypes is at least this
MAX_SCORED_PHOTOS = 600
Z_SCORE = 1.645  # a 90% interval
MAX_EFFECTIVE_PHOTOS = 60  # photos from one day are correlated, so the interval never narrows beyond this many
FEW_PHOTOS = 5
ENOUGH_ACCURACY = 65  # the photos are enough only if the range starts at or above this
ENOUGH_GOOD = 16  # photos of an inspected class
ENOUGH = "These photos are probably enough."


@dataclass(frozen=True)
class Confusion:
    """Another class that is near the taught one."""

    name: str
    similarity: float  # the cosine between the two prototypes, up to 1
    mistakes: int  # held-out photos of either class that were taken for the other
    likely: bool


@dataclass(frozen=True)
class SuspectPhoto:
    """A photo that may not belong in the taught class."""

    id: str
    source: str  # the file's name or the camera; empty where the model does not know it
    looks_like: str | None  # None if it looks like no class


@dataclass(frozen=True)
class InspectionReport:
    """What to expect of an inspected class. The rates are in %."""

    good: int  # photos
    references: int  # the good photos that new ones are compared with
    good_rejected: float | None  # of new good parts; None if the class cannot be inspected yet
    defective: int  # photos of known defects
    defects_caught: float | None  # of those
    suspects: list[SuspectPhoto]  # good photos that look defective, the worst first

    @property
    def advice(self) -> str:
        if not self.references:
            return "Nothing is inspected until this class has good photos."
        check = "Check the suspect photos: a defect that is taught as good will pass. " if self.suspects else ""
        if self.references < ENOUGH_GOOD:
            return f"{check}So few photos need a wide margin, which lets small defects pass: aim for {ENOUGH_GOOD}."
        return check + "Teach any good part that it rejects, and try it on defective ones."


@dataclass(frozen=True)
class TeachReport:
    """What `teach` added, and how well the class is likely to be recognised.

    Example:
        report = model.teach("kiwi", "kiwis/")
        print(report.accuracy_range, [photo.source for photo in report.suspects], report.advice)
    """

    name: str
    added: int
    skipped: int  # photos that the class already had
    images: int
    revision: int | None  # None for a dry run
    also_in: list[str]  # other classes that hold some of the same photos
    accuracy: float | None = None  # % of its held-out photos that were recognised; None with one photo or one class
    confusions: list[Confusion] = field(default_factory=list)  # the nearest classes first
    old_classes_lose: float = 0.0  # points of held-out accuracy
    more_photos_would_help: bool = False
    advice: str = ""
    accuracy_range: tuple[int, int] | None = None  # the lowest and highest % to expect on new photos
    suspects: list[SuspectPhoto] = field(default_factory=list)  # the worst first
    inspection: InspectionReport | None = None  # if the class is inspected


def counted(number: int, one: str, many: str) -> str:
    """Return the number with the singular or the plural."""
    return f"{number} {one if number == 1 else many}"


def judge(
    fit: Fit, names: Sequence[str], taught: int, photos: Sequence[tuple[str, str]], background: np.ndarray
) -> dict[str, object]:
    """Return the `TeachReport` fields that come from the fit. `photos` holds the id and source of each taught photo."""
    similarity = fit.head.similarities(taught)
    nearest = [int(index) for index in np.argsort(-similarity, kind="stable") if index != taught]
    held, own = fit.folds >= 0, fit.labels == taught
    # Only the nearest classes can lose photos to this one, so a large model takes no longer.
    closeness = np.where(own, np.inf, similarity[fit.labels])
    rows = np.flatnonzero(held)[np.argsort(-closeness[held], kind="stable")]
    rows = np.concatenate([rows[own[rows]][:MAX_SCORED_PHOTOS], rows[~own[rows]][:MAX_SCORED_PHOTOS]])
    cosines, truth = fit.held_out(rows), fit.labels[rows]
    answered = cosines.argmax(1)
    cosines[:, taught] = -np.inf
    lost = (answered == taught) & (truth != taught) & (cosines.argmax(1) == truth)
    confusions = []
    for other in nearest[:NEIGHBOURS]:
        mistakes = int((((truth == taught) & (answered == other)) | ((truth == other) & (answered == taught))).sum())
        likely = bool(mistakes or similarity[other] >= SIMILAR)
        confusions.append(Confusion(names[other], round(float(similarity[other]), 3), mistakes, likely))

    recognised = answered[truth == taught] == taught
    measured = bool(nearest) and len(recognised) > 0
    accuracy = float(recognised.mean()) if measured else 1.0
    distinct = distinct_photos(fit, background)[taught]
    # Holding out similar photos together underestimates the accuracy, and scoring fitted photos overestimates it.
    fitted = float((fit.head.cosines(fit.embeddings[own][:MAX_SCORED_PHOTOS]).argmax(1) == taught).mean())
    low, high = (
        _wilson_interval(accuracy, distinct)[0],
        _wilson_interval(max(accuracy, (accuracy + fitted) / 2), distinct)[1],
    )
    suspects = [
        SuspectPhoto(*photos[one.index], one.looks_like) for one in find_suspects(fit, names, background, taught)
    ]
    needed = _photos_needed(len(photos), distinct, low, [one.name for one in confusions if one.likely])
    check = "Check the suspect photos, and remove any that is wrong." if suspects else ""
    return {
        "accuracy": round(100 * accuracy, 1) if measured else None,
        "accuracy_range": (low, high) if measured else None,
        "confusions": confusions,
        "suspects": suspects,
        "old_classes_lose": round(100 * int(lost.sum()) / max(1, int((held & ~own).sum())), 2),
        "more_photos_would_help": bool(needed),
        "advice": f"{check} {needed}".strip() or ENOUGH,
    }


def _wilson_interval(accuracy: float, photos: float) -> tuple[int, int]:
    """Return the Wilson score interval, widened to multiples of 5%, for an accuracy measured on this many photos."""
    weight = Z_SCORE**2 * (1 / photos + 1 / MAX_EFFECTIVE_PHOTOS)
    middle, half = accuracy + weight / 2, np.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    low, high = (round(20 * bound / (1 + weight), 6) for bound in (middle - half, middle + half))
    return 5 * math.floor(low), 5 * math.ceil(high)


def _photos_needed(photos: int, distinct: float, lowest_accuracy: int, rivals: list[str]) -> str:
    """Say what kind of photos would help, or nothing if there are enough."""
    if photos < FEW_PHOTOS:
        return f"More photos would help: aim for {FEW_PHOTOS} or more, from different sides."
    if rivals:
        return f"More photos would help: show what sets it apart from {rivals[0]}."
    if lowest_accuracy >= ENOUGH_ACCURACY:
        return ""
    if distinct < photos / 2:
        return "More photos would help: these are nearly alike, so vary the angle, distance and light."
    return "More photos would help: these are too few to be sure. Add some from another day or place."
