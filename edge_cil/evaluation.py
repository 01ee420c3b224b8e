"""`eval`: scores a model on labelled images, which go through the same pipeline as a camera's frames."""

import logging
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from edge_cil.box_evaluation import evaluate_boxes
from edge_cil.console import progress
from edge_cil.corruptions import corrupted_picture, parse_corruption
from edge_cil.data.boxes import read_boxes
from edge_cil.data.dataset import read_dataset
from edge_cil.data.mvtec import Part, read_parts
from edge_cil.inspection_evaluation import auroc, evaluate_parts
from edge_cil.settings import EvalSettings
from edge_cil_runtime.classify.preprocess import decode
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.model.names import name_key
from edge_cil_runtime.pipeline.streaming import StreamingModel
from edge_cil_runtime.results import Record
from edge_cil_runtime.settings import PlasticSettings
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.iterables import picture_source
from edge_cil_runtime.teach.boxed import BoxedPhoto
from edge_cil_runtime.threads import cores, ordered_map

log = logging.getLogger("edge_cil")

CALIBRATION_BINS = 15


def evaluate(
    model: StreamingModel,
    data: str | os.PathLike[str] | Sequence[BoxedPhoto],
    plastic: PlasticSettings | None = None,
    **options: Any,
) -> dict[str, Any]:
    settings = EvalSettings(**options)
    if not isinstance(data, str | os.PathLike):
        report = _evaluate_boxes(model, data, settings)
    elif model.refresh().inspectors and (parts := read_parts(data)):
        report = _evaluate_parts(model, parts, settings)
    elif boxed := read_boxes(data, "test"):
        report = _evaluate_boxes(model, boxed, settings)
    else:
        report = _evaluate_classes(model, data, settings, plastic)
    encoder = model.snapshot.encoder
    return report | {"backend": encoder.name, "precision": encoder.precision}


def _evaluate_classes(
    model: StreamingModel, data: str | os.PathLike[str], settings: EvalSettings, plastic: PlasticSettings | None
) -> dict[str, Any]:
    images = [(path, name) for name, paths in read_dataset(data, "test").items() for path in paths]
    unreadable = _find_unreadable([path for path, _ in images], model.classifier.manifest.network.preprocessing)
    if not (images := [(path, name) for path, name in images if path not in unreadable]):
        raise EdgeCilError(f"none of the images in {data} can be read")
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
    report = score(shown[1:], [name for _, name in images], model.classifier.names, len(unreadable))
    report["unreadable"] = sorted(map(str, unreadable))
    _warn_of_unscored(report)
    if not model.snapshot.inspectors and (Path(data) / "test").is_dir() and read_parts(data):
        log.warning(
            "this says nothing of defects: the model inspects no class. To inspect one, teach it with --inspect"
        )
    if settings.realtime:
        answered = score(list(answers.values()), [images[index or 0][1] for index in answers], model.classifier.names)
        accuracy = None if report["accuracy"] is None else answered["scored"]["accuracy"]
        report |= {"dropped": len(images) - len(answers), "accuracy_answered": accuracy}
    return report | cost(list(answers.values()))


def _evaluate_parts(model: StreamingModel, parts: Sequence[Part], settings: EvalSettings) -> dict[str, Any]:
    _refuse_stream_options(settings, "good and defective parts")
    report, results = evaluate_parts(model, parts)
    return report | cost(results)


def _refuse_stream_options(settings: EvalSettings, data: str) -> None:
    if settings.corruption or settings.realtime or settings.adapt != "off":
        raise EdgeCilError(f"--corruption, --realtime and --adapt do not apply to {data}")


def _evaluate_boxes(model: StreamingModel, photos: Sequence[BoxedPhoto], settings: EvalSettings) -> dict[str, Any]:
    _refuse_stream_options(settings, "photos with boxes")
    return evaluate_boxes(model, photos)


def score(
    predictions: Sequence[Record], truth: Sequence[str], known_names: Sequence[str], unreadable: int = 0
) -> dict[str, Any]:
    """Only images of the model's classes are scored. If they are the minority, the headline figures are None."""
    spellings = {name_key(name): name for name in known_names}
    known = np.array([name_key(name) in spellings for name in truth])
    truth = [spellings.get(name_key(name), name) for name in truth]
    listed = [[candidate.label for candidate in prediction.top] for prediction in predictions]
    right = np.array([name in labels[:1] for name, labels in zip(truth, listed, strict=True)])
    in_top = np.array([name in labels for name, labels in zip(truth, listed, strict=True)])
    rejected = np.array([prediction.label is None for prediction in predictions])
    confidence = np.array([prediction.confidence for prediction in predictions])
    familiarity = np.array([prediction.familiarity for prediction in predictions])
    headline = {
        "accuracy": percent(right[known]),
        "top_k": percent(in_top[known]),
        "accuracy_second_half": percent(right[known][known.sum() // 2 :]),
    }
    unseen = {
        "images": int((~known).sum()),
        "rejected": percent(rejected[~known]),
        "known_rejected": percent(rejected[known]),
        "auroc": _auroc(familiarity[known], familiarity[~known]),
    }
    return {
        "images": len(truth),
        **(headline if 2 * known.sum() >= len(truth) + unreadable else dict.fromkeys(headline)),
        "k": max(map(len, listed)),
        "scored": {"images": int(known.sum()), **headline},
        "rejected": percent(rejected),
        "calibration_error": _calibration_error(confidence[known], right[known]),
        "unseen": None if known.all() else unseen,
        "classes": _score_classes(predictions, truth, set(known_names)),
    }


def _score_classes(predictions: Sequence[Record], truth: Sequence[str], known_names: set[str]) -> dict[str, Any]:
    by_class = defaultdict(list)
    for prediction, name in zip(predictions, truth, strict=True):
        by_class[name].append(prediction)
    classes = {}
    for name in sorted(by_class, key=name_key):
        own, known = by_class[name], name in known_names
        # For a class that the model lacks, "unknown" is the right answer, so only the other answers are confusions.
        best = sorted(one.top[0].label for one in own if one.top and (known or one.label is not None))
        classes[name] = {
            "images": len(own),
            "accuracy": round(100 * best.count(name) / len(own), 2) if known else None,
            "rejected": percent(np.array([one.label is None for one in own])),
            "confusions": dict(Counter(label for label in best if label != name).most_common()),
        }
    return classes


def _find_unreadable(paths: Sequence[Path], preprocessing: Preprocessing) -> set[Path]:
    """Checking first names them before a long run, and keeps them apart from the frames that --realtime drops."""

    def check(path: Path) -> str | None:
        try:
            decode(path, preprocessing)
        except EdgeCilError as error:
            return str(error)
        return None

    unreadable = set()
    with progress("checking the images", len(paths)) as advance:
        for path, error in zip(paths, ordered_map(check, paths, cores(), 4 * cores()), strict=True):
            if error:
                log.warning("%s", error)
                unreadable.add(path)
            advance(1)
    return unreadable


def _warn_of_unscored(report: dict[str, Any]) -> None:
    if report["unseen"]:
        lacking = [name for name, one in report["classes"].items() if one["accuracy"] is None]
        examples = ", ".join(lacking[:3]) + (", ..." if lacking[3:] else "")
        log.warning("%d images are of classes that the model lacks (%s)", report["unseen"]["images"], examples)
    if report["accuracy"] is None:
        scored, total = report["scored"]["images"], report["images"] + len(report["unreadable"])
        log.warning("there is no overall accuracy, because only %d of the %d images can be scored", scored, total)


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
    # Some corruptions take longer than a frame lasts, so a real-time stream computes them beforehand.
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
    area = auroc(unseen, known)
    return None if area is None else round(area, 4)
