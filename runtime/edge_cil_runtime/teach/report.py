"""What teaching a class did, judged on stored photos that the judging head was not fitted to."""

from dataclasses import dataclass, field

import numpy as np

from edge_cil_runtime.classify.fitting import Fit
from edge_cil_runtime.classify.heads import unit

NEIGHBOURS = 3
SIMILAR = 0.7  # the cosine between prototypes from which two classes get mixed up
ENOUGH_PHOTOS = 5
JUDGED_PHOTOS = 600


@dataclass(frozen=True)
class Confusion:
    name: str
    similarity: float  # of the two prototypes, up to 1
    mistakes: int  # held-out photos of either class that were taken for the other
    likely: bool


@dataclass(frozen=True)
class TeachReport:
    name: str
    added: int
    skipped: int  # photos that the class already had
    images: int
    revision: int | None  # None for a dry run
    also_in: list[str]  # other classes that hold some of the same photos
    accuracy: float | None = None  # % of this class's held-out photos that were recognised, if it has any and a rival
    confusions: list[Confusion] = field(default_factory=list)  # the nearest classes first
    old_classes_lose: float = 0.0  # points of held-out accuracy
    more_photos_would_help: bool = False
    advice: str = ""


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def judge(fit: Fit, names: list[str], taught: int) -> dict[str, object]:
    """The fields of a `TeachReport` that come from the fit."""
    similarity = fit.head.similarities(taught)
    nearest = [int(index) for index in np.argsort(-similarity) if index != taught]
    held, own = fit.folds >= 0, fit.labels == taught
    # Only the nearest classes can lose photos to this one, so a large model costs no more to judge.
    closeness = np.where(own, np.inf, similarity[fit.labels])
    rows = np.flatnonzero(held)[np.argsort(-closeness[held], kind="stable")]
    rows = np.concatenate([rows[own[rows]][:JUDGED_PHOTOS], rows[~own[rows]][:JUDGED_PHOTOS]])
    cosines, truth = fit.held_out(rows), fit.labels[rows]
    answered = cosines.argmax(1)
    cosines[:, taught] = -np.inf
    taken = (answered == taught) & (truth != taught) & (cosines.argmax(1) == truth)
    confusions = []
    for other in nearest[:NEIGHBOURS]:
        mistakes = int((((truth == taught) & (answered == other)) | ((truth == other) & (answered == taught))).sum())
        likely = bool(mistakes or similarity[other] >= SIMILAR)
        confusions.append(Confusion(names[other], round(float(similarity[other]), 3), mistakes, likely))
    recognised = answered[truth == taught] == taught
    accuracy = round(100 * float(recognised.mean()), 1) if nearest and len(recognised) else None
    advice = _advice(unit(fit.embeddings[own]), accuracy, [one.name for one in confusions if one.likely])
    return {
        "accuracy": accuracy,
        "confusions": confusions,
        "old_classes_lose": round(100 * int(taken.sum()) / max(1, int((held & ~own).sum())), 2),
        "more_photos_would_help": bool(advice),
        "advice": advice or "These photos are enough.",
    }


def _advice(directions: np.ndarray, accuracy: float | None, rivals: list[str]) -> str:
    if len(directions) < ENOUGH_PHOTOS:
        return f"More photos would help: aim for {ENOUGH_PHOTOS} or more, from different sides."
    if rivals:
        return f"More photos would help: show what sets it apart from {rivals[0]}."
    if accuracy is not None and accuracy < 90:
        return "More photos would help: some of these were not recognised from the others."
    if np.linalg.norm(directions.mean(0)) > 0.985:
        return "More photos would help: these are nearly alike, so vary the angle, distance and light."
    return ""
