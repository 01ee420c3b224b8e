"""`eval` on photos with boxes: average precision as the COCO tools compute it, at an IoU of 0.5."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from edge_cil.console import progress
from edge_cil_runtime.detect.boxes import intersections, iou, sizes
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.images import describe
from edge_cil_runtime.limits import DEFAULT_THRESHOLD
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.names import name_key, name_some
from edge_cil_runtime.teach.boxed import BoxedPhoto, check_form

log = logging.getLogger("edge_cil")

LOW_THRESHOLD = 0.15  # average precision ranks the detections, so it also takes those that `predict` leaves out
MATCH = 0.5  # the least IoU of a right detection
GUESSES = 3
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Truth:
    """The objects in one photo."""

    boxes: np.ndarray  # [boxes, 4] in pixels
    labels: np.ndarray  # [boxes]: name keys
    crowd: np.ndarray  # [boxes] bool

    @classmethod
    def of(cls, photo: BoxedPhoto) -> tuple[Image.Image, "Truth"]:
        image, labels, boxes = photo.decode()
        crowd = np.arange(len(boxes)) >= len(photo.boxes)
        return image, cls(boxes * (image.size * 2), np.array(list(map(name_key, labels)), str), crowd)


def evaluate_boxes(model: Model, photos: Sequence[BoxedPhoto]) -> dict[str, Any]:
    check_form(photos)
    if not model.refresh().finds_objects:
        command = model.store.command("train", "DATA")
        raise EdgeCilError(f"{model.store.folder} does not find objects; to teach it boxes, run: {command}")
    truths, found, unreadable = [], [], []
    with progress("evaluating", len(photos)) as advance:
        for photo in photos:
            advance(1)
            try:
                image, truth = Truth.of(photo)
            except EdgeCilError as error:
                log.warning("%s", error)
                unreadable.append(describe(photo.image))
                continue
            truths.append(truth)
            found.append(model.refresh().find(image, threshold=LOW_THRESHOLD))
    spellings = {name_key(label): label for photo in photos for label, _ in photo.boxes}
    known = {name_key(name): name for name in model.classifier.names}
    if lacking := [name for key, name in spellings.items() if key not in known]:
        log.warning("the model lacks %s, whose average precision is therefore 0", name_some(lacking))
    report = score_boxes(found, truths)
    report["classes"] = {(spellings | known)[key]: one for key, one in report["classes"].items()}
    return report | {"unreadable": unreadable}


def score_boxes(found: Sequence[Sequence[FoundObject]], truths: Sequence[Truth]) -> dict[str, Any]:
    """Score each photo's objects. Unknown ones count for no class."""
    counts = Counter(str(key) for truth in truths for key in truth.labels[~truth.crowd])
    if not counts:
        raise EdgeCilError("none of the photos that can be read has a box")
    named = [[one for one in objects if one.label is not None] for objects in found]
    shown = [[one for one in objects if one.certainty >= DEFAULT_THRESHOLD] for objects in named]
    ranked, matched = _match(named, truths), _match(shown, truths)
    precisions = {key: average_precision(ranked[key], count) for key, count in sorted(counts.items())}
    guessed = _match([[guess for one in objects for guess in _guesses(one)] for objects in found], truths)
    return {
        "images": len(truths),
        "boxes": counts.total(),
        "map50": round(100 * fmean(precisions.values()), 2),
        "map50_top3": round(100 * fmean(average_precision(guessed[key], count) for key, count in counts.items()), 2),
        "objects": _rates([hit for own in matched.values() for hit in own], counts.total()),
        "classes": {
            key: {"boxes": counts[key], "ap50": round(100 * precision, 2), **_rates(matched[key], counts[key])}
            for key, precision in precisions.items()
        },
    }


def average_precision(hits: Sequence[bool], boxes: int) -> float:
    """Return the mean of the best precision at 101 recalls. `hits` says which detections are right, surest first."""
    right = np.cumsum(hits)
    precisions = np.append(right / np.arange(1, len(hits) + 1), 0)
    return float(np.maximum.accumulate(precisions[::-1])[::-1][np.searchsorted(right / boxes, RECALLS)].mean())


def _guesses(found: FoundObject) -> list[FoundObject]:
    """Repeat a box with each of its likeliest labels, as trained detectors do when they are benchmarked."""
    if not (answer := found.answer):
        return [found] * bool(found.label)
    best = np.argsort(-answer.probabilities, kind="stable")[:GUESSES]
    return [FoundObject(found.box, answer.names[row], found.certainty * answer.probabilities[row]) for row in best]


def _match(found: Sequence[Sequence[FoundObject]], truths: Sequence[Truth]) -> dict[str, list[bool]]:
    """Return for each class whether its detections are right, surest first. Those in a crowd are left out."""
    hits, taken = defaultdict(list), [np.zeros(len(truth.boxes), bool) for truth in truths]
    everything = ((photo, one) for photo, objects in enumerate(found) for one in objects)
    for photo, one in sorted(everything, key=lambda pair: -pair[1].confidence):
        truth, key, box = truths[photo], name_key(one.label or ""), np.array([one.box], float)
        own = truth.labels == key
        overlaps = iou(box, truth.boxes)[0] * (own & ~truth.crowd & ~taken[photo])
        if overlaps.max(initial=0) >= MATCH:
            taken[photo][overlaps.argmax()] = True
            hits[key].append(True)
        elif not (intersections(box, truth.boxes[own & truth.crowd]) >= MATCH * sizes(box).prod()).any():
            hits[key].append(False)
    return hits


def _rates(hits: Sequence[bool], boxes: int) -> dict[str, float | None]:
    right = sum(hits)
    return {
        "precision": round(100 * right / len(hits), 2) if hits else None,
        "recall": round(100 * right / boxes, 2),
        "f1": round(200 * right / (boxes + len(hits)), 2),
    }
