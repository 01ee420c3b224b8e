"""`eval`: labelled images through the same loop that a camera's frames take."""

import logging
import os
import random
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from edge_cil.console import progress
from edge_cil.corruptions import corrupted_picture, parse_corruption
from edge_cil.data.dataset import read_dataset
from edge_cil.settings import EvalSettings
from edge_cil_runtime.model.names import name_key
from edge_cil_runtime.pipeline.streaming import StreamingModel
from edge_cil_runtime.results import Record
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.opening import picture_source

log = logging.getLogger("edge_cil")

CALIBRATION_BINS = 15


def evaluate(
    model: StreamingModel, data: str | os.PathLike[str], plastic: PlasticSettings | None = None, **options: Any
) -> dict[str, Any]:
    settings = EvalSettings(**options)
    images = [(path, name) for name, paths in read_dataset(data, "test").items() for path in paths]
    if settings.order == "shuffled":
        random.Random(settings.seed).shuffle(images)
    source = _source(str(data), [path for path, _ in images], model, settings)
    stream = model.stream(source, plastic=plastic, one_at_a_time=True, adapt=settings.adapt, realtime=settings.realtime)
    answers: dict[int | None, Record] = {}
    with progress("evaluating", len(images)) as advance:
        for prediction in stream:
            answers[prediction.frame] = prediction
            advance(1)
    # A dropped frame gets the last answer before it, which is what the camera's user would have seen.
    shown = [next(iter(answers.values()))]
    for index in range(len(images)):
        shown.append(answers.get(index, shown[-1]))
    report = score(shown[1:], [name for _, name in images], model.classifier.names)
    if report["unseen"]:
        log.warning(
            "%d images are of classes that the model lacks; accuracy leaves them out", report["unseen"]["images"]
        )
    if settings.realtime:
        answered = score(list(answers.values()), [images[index or 0][1] for index in answers], model.classifier.names)
        report |= {"dropped": len(images) - len(answers), "accuracy_answered": answered["accuracy"]}
    backend = model.snapshot.encoder
    return report | cost(list(answers.values())) | {"backend": backend.name, "precision": backend.precision}


def score(predictions: Sequence[Record], truth: Sequence[str], known_names: Sequence[str]) -> dict[str, Any]:
    keys = {name_key(name) for name in known_names}
    known = np.array([name_key(name) in keys for name in truth])
    right = np.array(
        [bool(p.top) and name_key(p.top[0].label) == name_key(t) for p, t in zip(predictions, truth, strict=True)]
    )
    rejected = np.array([prediction.label is None for prediction in predictions])
    confidence = np.array([prediction.confidence for prediction in predictions])
    familiarity = np.array([prediction.familiarity for prediction in predictions])
    unseen = {
        "images": int((~known).sum()),
        "rejected": percent(rejected[~known]),
        "known_rejected": percent(rejected[known]),
        "auroc": _auroc(familiarity[known], familiarity[~known]),
    }
    return {
        "images": len(truth),
        "accuracy": percent(right[known]),
        "accuracy_second_half": percent(right[known][known.sum() // 2 :]),
        "rejected": percent(rejected),
        "calibration_error": _calibration_error(confidence[known], right[known]),
        "unseen": None if known.all() else unseen,
    }


def cost(predictions: Sequence[Record]) -> dict[str, Any]:
    return {
        "passes": round(float(np.mean([prediction.passes for prediction in predictions])), 3),
        "latency_ms": percentiles([prediction.latency_ms for prediction in predictions]),
        "missed": percent(np.array([one.missed for one in predictions if one.missed is not None])),
    }


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{level}": round(float(np.percentile(values, level)), 3) for level in (50, 95, 99)}


def _source(name: str, paths: list[Path], model: StreamingModel, settings: EvalSettings) -> Source:
    if not settings.corruption:
        return picture_source(name, paths, settings.fps)
    corrupt, preprocessing = parse_corruption(settings.corruption), model.classifier.manifest.network.preprocessing

    corrupted = partial(corrupted_picture, preprocessing=preprocessing, corrupt=corrupt, seed=settings.seed)
    # Some corruptions take longer than a frame lasts, so a stream on the clock has them ready.
    ready = list(map(corrupted, paths)) if settings.realtime else None

    def read(_: Event) -> Iterator[Frame]:
        for index, path in enumerate(paths):
            yield Frame(str(path), index, index / settings.fps, ready[index] if ready else corrupted(path))

    return Source(name, "folder", settings.fps, read, len(paths))


def percent(flags: np.ndarray) -> float | None:
    return round(100 * float(flags.mean()), 2) if len(flags) else None


def _calibration_error(confidence: np.ndarray, right: np.ndarray) -> float | None:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return round(100 * float(np.abs(np.bincount(bins, confidence - right)).sum()) / len(bins), 2) if len(bins) else None


def _auroc(known: np.ndarray, unseen: np.ndarray) -> float | None:
    if not len(known) or not len(unseen):
        return None
    below = sum(np.searchsorted(np.sort(unseen), known, side) for side in ("left", "right"))
    return round(float(np.mean(below)) / (2 * len(unseen)), 4)
