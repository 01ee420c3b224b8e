"""A model's answers to test images: from cached embeddings in batches, or through the real stream."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any

import numpy as np
import torch

from edge_cil.benchmark.cache import CachedWorker, shown_picture
from edge_cil.benchmark.settings import Condition
from edge_cil.console import progress
from edge_cil.evaluation import cost
from edge_cil_runtime.backends import cpu_name
from edge_cil_runtime.classify.classifier import Answer, Classifier, Features
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.pipeline.streaming import StreamingModel
from edge_cil_runtime.settings import StreamSettings
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.threads import batched, cores

WARM_UP_IMAGES = 3
HEAD_BATCH = 2048


def answer_in_batches(
    classifier: Classifier, worker: CachedWorker, paths: Sequence[Path], condition: Condition
) -> list[Answer]:
    """Ask which adapters each image needs, run each adapter on all of its images at once, and ask again."""
    with progress("testing", len(paths)) as advance:
        first = worker.embed_test(paths, classifier.first_adapter, condition.corruption, advance)
    logits = np.concatenate([classifier.head.logits(np.stack(batch)) for batch in batched(first, HEAD_BATCH)])
    features = list(map(Features, first, logits))
    while True:
        wanted = defaultdict(list)
        for row, one in enumerate(features):
            for key in classifier.adapters_needed(one, condition.top_k):
                wanted[key].append(row)
        if not wanted:
            return [classifier.answer(one, condition.top_k) for one in features]
        with progress("testing adapters", sum(map(len, wanted.values()))) as advance:
            for key, rows in wanted.items():
                own = [paths[row] for row in rows]
                embeddings = worker.embed_test(own, classifier.adapters[key], condition.corruption, advance)
                for row, embedding in zip(rows, embeddings, strict=True):
                    features[row] = features[row].with_adapted(key, embedding)


def answer_as_stream(model: StreamingModel, paths: Sequence[Path], condition: Condition) -> list[Answer]:
    answers = []
    with progress("testing", len(paths)) as advance:
        # An adaptation gets the frames one at a time, as in `eval`.
        for result in _stream(
            model, _pictures(model, paths, condition), condition, one_at_a_time=condition.adapt != "off"
        ):
            answers.append(result.answer)
            advance(1)
    return answers


def measure_latency(model: StreamingModel, paths: Sequence[Path], condition: Condition) -> dict[str, Any]:
    """Time one image at a time, from file to label. The rate also counts what an adaptation does between answers."""
    pictures = list(_pictures(model, paths, condition))
    for picture in pictures[:WARM_UP_IMAGES]:
        model.predict(picture)
    stream = _stream(model, pictures, condition, one_at_a_time=True)
    started = perf_counter()
    results = list(stream)
    seconds, encoder = perf_counter() - started, model.snapshot.encoder
    mean = round(float(np.mean([result.latency_ms for result in results])), 3)
    return {
        "latency_ms": {**cost(results)["latency_ms"], "mean": mean},
        "frames_per_second": round(len(pictures) / seconds, 2),
        "timed_on": {
            "images": len(pictures),
            "backend": encoder.name,
            "precision": encoder.precision,
            "device": _device(encoder.name),
        },
    }


def _device(backend: str) -> str:
    on_gpu = backend in ("torch", "tensorrt") and best_device() == "cuda"
    return torch.cuda.get_device_name() if on_gpu else f"{cores()} cores of {cpu_name()}"


def _pictures(model: StreamingModel, paths: Sequence[Path], condition: Condition) -> Iterator[ImageLike]:
    preprocessing = model.classifier.manifest.network.preprocessing
    return (shown_picture(path, preprocessing, condition.corruption) for path in paths)


def _stream(
    model: StreamingModel, pictures: Iterable[ImageLike], condition: Condition, one_at_a_time: bool
) -> Pipeline:
    def read(_: Event) -> Iterator[Frame]:
        return (Frame("test", index, index / StreamSettings.fps, picture) for index, picture in enumerate(pictures))

    source = Source("test", "folder", StreamSettings.fps, read)
    return model.stream(source, plastic=condition.plastic, one_at_a_time=one_at_a_time, adapt=condition.adapt)
