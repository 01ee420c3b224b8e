"""A model's answers to test images: from cached embeddings in batches, or through the real stream."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any

import numpy as np
import torch

from edge_cil.benchmark.cache import CachedWorker, shown_picture
from edge_cil.benchmark.settings import Trial
from edge_cil.console import progress
from edge_cil.evaluation import cost
from edge_cil_runtime.backends import cpu_name
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.classify.heads import Head
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.settings import StreamSettings
from edge_cil_runtime.stream.frames import Frame, Source
from edge_cil_runtime.stream.loop import Stream
from edge_cil_runtime.threads import batched, cores

WARM_UP_IMAGES = 3
HEAD_BATCH = 2048


class _NotEmbedded(Exception):
    """Its arguments are the adapters that an answer is waiting for."""


@dataclass(frozen=True)
class _PrimedHead(Head):
    """A head that has scored some embeddings beforehand, in batches, which is many times quicker than one by one."""

    scored: dict[bytes, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, head: Head, embeddings: np.ndarray) -> "_PrimedHead":
        cosines = (row for batch in batched(embeddings, HEAD_BATCH) for row in head.cosines(np.stack(batch)))
        scored = {embedding.tobytes(): row for embedding, row in zip(embeddings, cosines, strict=True)}
        return cls(**{spec.name: getattr(head, spec.name) for spec in fields(Head)}, scored=scored)

    def cosines(self, embeddings: Any) -> Any:
        known = self.scored.get(embeddings.tobytes())
        return super().cosines(embeddings) if known is None else known


def answer_in_batches(
    classifier: Classifier, worker: CachedWorker, paths: Sequence[Path], trial: Trial
) -> list[Answer]:
    """The classifier says which adapters each image needs. Those are run in batches, and it is asked again."""
    with progress("testing", len(paths)) as advance:
        first = worker.embed_test(paths, classifier.first_adapter, trial.corruption, advance)
    classifier.head = _PrimedHead.of(classifier.head, first)
    known = {id(adapter): worker.known_test(adapter, trial.corruption) for adapter in classifier.adapters.values()}

    def adapter_passes(key: str, adapters: Sequence[np.ndarray]) -> list[np.ndarray]:
        if lacking := [adapter for adapter in adapters if key not in known[id(adapter)]]:
            raise _NotEmbedded(*lacking)
        return [known[id(adapter)][key] for adapter in adapters]

    answers: dict[int, Answer] = {}
    while len(answers) < len(paths):
        wanted: dict[int, list[Path]] = {adapter: [] for adapter in known}
        for index in [index for index in range(len(paths)) if index not in answers]:
            try:
                passes = partial(adapter_passes, worker.keys[paths[index]])
                answers[index] = classifier.answer(first[index], trial.top_k, passes)
            except _NotEmbedded as waiting:
                for adapter in waiting.args:
                    wanted[id(adapter)].append(paths[index])
        with progress("testing adapters", sum(map(len, wanted.values()))) as advance:
            for adapter in classifier.adapters.values():
                if wanted[id(adapter)]:
                    worker.embed_test(wanted[id(adapter)], adapter, trial.corruption, advance)
    return [answers[index] for index in range(len(paths))]


def answer_as_stream(model: Model, paths: Sequence[Path], trial: Trial) -> list[Answer]:
    stream = _stream(model, _pictures(model, paths, trial), trial)
    stream.parallel = trial.adapt == "off"  # an adaptation is to see the frames as `eval` shows them
    answers = []
    with progress("testing", len(paths)) as advance:
        for shot, _ in stream.results():
            assert shot.answer is not None  # a folder's frames reuse no answer
            answers.append(shot.answer)
            advance(1)
    return answers


def measure_latency(model: Model, paths: Sequence[Path], trial: Trial) -> dict[str, Any]:
    """One image at a time, from file to label. The rate also counts what an adaptation does between answers."""
    pictures = list(_pictures(model, paths, trial))
    for picture in pictures[:WARM_UP_IMAGES]:
        model.predict(picture)
    stream = _stream(model, pictures, trial)
    stream.parallel = False
    started = perf_counter()
    predictions = list(stream)
    seconds, backend = perf_counter() - started, model.warm_up().backend
    mean = round(float(np.mean([prediction.latency_ms for prediction in predictions])), 3)
    return {
        "latency_ms": {**cost(predictions)["latency_ms"], "mean": mean},
        "frames_per_second": round(len(pictures) / seconds, 2),
        "timed_on": {
            "images": len(pictures),
            "backend": backend.name,
            "precision": backend.precision,
            "device": _device(backend.name),
        },
    }


def _device(backend: str) -> str:
    on_gpu = backend in ("torch", "tensorrt") and best_device() == "cuda"
    return torch.cuda.get_device_name() if on_gpu else f"{cores()} cores of {cpu_name()}"


def _pictures(model: Model, paths: Sequence[Path], trial: Trial) -> Iterator[ImageLike]:
    preprocessing = model.classifier.manifest.network.preprocessing
    return (shown_picture(path, preprocessing, trial.corruption) for path in paths)


def _stream(model: Model, pictures: Iterable[ImageLike], trial: Trial) -> Stream:
    def read(_: Event) -> Iterator[Frame]:
        return (Frame("test", index, index / StreamSettings.fps, picture) for index, picture in enumerate(pictures))

    return model.stream(Source("test", "folder", StreamSettings.fps, read), plastic=trial.plastic, adapt=trial.adapt)
