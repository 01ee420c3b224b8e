"""Compare an encoder's embeddings and answers on real images with torch's."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.inference import InferenceQueue
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.snapshot import Sample, Snapshot

MIN_COSINE = 0.95
MAX_MOVED = 0.05  # the mean fraction of probability that may move between classes
IMAGES_PER_ADAPTER = 4


@dataclass(frozen=True)
class Outputs:
    answers: list[Answer]
    adapted: Mapping[str, np.ndarray]  # by adapter: [images, width]
    pass_ms: float


@dataclass(frozen=True)
class Agreement:
    cosine: float  # the mean over images, for the first pass or for the worst adapter, whichever is lower
    moved: float  # the mean fraction of probability that moved between classes
    same_answer: float  # the fraction of images with the same best class

    @property
    def passed(self) -> bool:
        return self.cosine >= MIN_COSINE and self.moved <= MAX_MOVED

    def __str__(self) -> str:
        answers = f"{self.same_answer:.0%} same answers, {self.moved:.1%} of probability moved"
        return f"cosine to torch {self.cosine:.3f}, {answers}"


def collect(
    encoder: Encoder, classifier: Classifier, pictures: np.ndarray, for_adapters: Mapping[str, np.ndarray]
) -> Outputs:
    """Answer the pictures, and embed each adapter's own pictures through it. Each pass is timed by itself."""
    with closing(InferenceQueue(encoder)) as queue:
        snapshot = Snapshot(classifier, queue)
        answers = [snapshot.answer([Sample(pixels)], LoadSettings.top_k)[0] for pixels in pictures]
        adapted = {
            digest: np.concatenate([snapshot.embed([pixels], classifier.adapters[digest]) for pixels in own])
            for digest, own in for_adapters.items()
        }
    return Outputs(answers, adapted, 1000 * queue.times.typical)


def compare(expected: Outputs, found: Outputs) -> Agreement:
    def embeddings(outputs: Outputs) -> list[np.ndarray]:
        return [np.stack([answer.embedding for answer in outputs.answers]), *outputs.adapted.values()]

    pairs = zip(embeddings(expected), embeddings(found), strict=True)
    cosine = min(float((unit(ours) * unit(theirs)).sum(1).mean()) for ours, theirs in pairs)
    before, after = (np.stack([answer.probabilities for answer in outputs.answers]) for outputs in (expected, found))
    same = (before.argmax(1) == after.argmax(1)).mean() if before.size else 1.0
    return Agreement(cosine, float(np.abs(before - after).sum(1).mean() / 2), float(same))
