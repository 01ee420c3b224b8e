"""One revision of a model with its engine: the only way from network inputs to answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.inference import InferenceQueue, Job, Priority
from edge_cil_runtime.model.manifest import Manifest, Preprocessing

PREPROCESS, FIRST_PASS, ADAPTER_PASSES, SCORING = "preprocess", "first pass", "adapter passes, as needed", "scoring"


@dataclass(frozen=True)
class Sample:
    """One picture to classify, as the network's input."""

    pixels: np.ndarray  # [size, size, 3] uint8
    norms: np.ndarray | None = None  # adapted LayerNorm values; None means the stored ones
    embedding: np.ndarray | None = None  # the first pass's result, if adaptation has already computed it
    passes: int = 0  # the passes that adaptation has spent on it
    corrected: bool = False  # whether adaptation has corrected its light
    seconds: float = 0.0  # the time spent on preparing it


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A frame keeps one snapshot from its first pixel to its answer, whatever happens to the model meanwhile."""

    classifier: Classifier
    queue: InferenceQueue

    @property
    def manifest(self) -> Manifest:
        return self.classifier.manifest

    @property
    def preprocessing(self) -> Preprocessing:
        return self.manifest.network.preprocessing

    @property
    def encoder(self) -> Encoder:
        """Read its properties, but run it only through the queue."""
        return self.queue.encoder

    def embed(
        self,
        pictures: Sequence[np.ndarray],
        adapter: np.ndarray | None = None,
        norms: np.ndarray | None = None,
        priority: Priority = Priority.REQUEST,
    ) -> np.ndarray:
        """Return [pictures, width]. By default this is the first pass, with the stored LayerNorm values."""
        encoded = self.queue.encode([self._pass(pixels, norms, adapter) for pixels in pictures], priority)
        return np.stack([one.features["embedding"] for one in encoded])

    def answer(
        self,
        samples: Sequence[Sample],
        top_k: int,
        priority: Priority = Priority.REQUEST,
        deadline: float | None = None,
    ) -> list[Answer]:
        """Run every sample's first pass, and then the adapter passes that it needs and that end before the deadline."""
        classifier, rows = self.classifier, range(len(samples))
        seconds = [{PREPROCESS: sample.seconds, FIRST_PASS: 0.0} for sample in samples]
        started, waited = perf_counter(), 0.0

        def run(stage: str, wanted: Sequence[tuple[int, np.ndarray | None]]) -> list[np.ndarray]:
            nonlocal waited
            passes = [self._pass(samples[row].pixels, samples[row].norms, adapter) for row, adapter in wanted]
            submitted = perf_counter()
            encoded = self.queue.encode(passes, priority) if passes else []
            waited += perf_counter() - submitted
            # The time of a picture's passes that ran side by side counts once.
            for row, _, spent in {
                (row, one.started, one.seconds) for (row, _), one in zip(wanted, encoded, strict=True)
            }:
                seconds[row][stage] = seconds[row].get(stage, 0) + spent
            return [one.features["embedding"] for one in encoded]

        first = iter(run(FIRST_PASS, [(row, None) for row in rows if samples[row].embedding is None]))
        features = [classifier.first_pass(next(first) if one.embedding is None else one.embedding) for one in samples]
        while True:
            needed = [(row, key) for row in rows for key in classifier.adapters_needed(features[row], top_k)]
            if not needed or not (needed := needed[: self.queue.times.affordable(len(needed), deadline)]):
                break
            embeddings = run(ADAPTER_PASSES, [(row, classifier.adapters[key]) for row, key in needed])
            for (row, key), embedding in zip(needed, embeddings, strict=True):
                features[row] = features[row].with_adapted(key, embedding)
        answers = [classifier.answer(one, top_k) for one in features]
        scoring = (perf_counter() - started - waited) / max(1, len(samples))
        return [
            replace(answer, passes=answer.passes + sample.passes, seconds={**stages, SCORING: scoring})
            for answer, sample, stages in zip(answers, samples, seconds, strict=True)
        ]

    def _pass(self, pixels: np.ndarray, norms: np.ndarray | None, adapter: np.ndarray | None) -> Job:
        stored = self.classifier
        return Job(
            pixels, stored.norms if norms is None else norms, stored.first_adapter if adapter is None else adapter
        )
