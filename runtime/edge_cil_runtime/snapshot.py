"""One revision of a model with its engine: the only way from network inputs to answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from time import perf_counter

import numpy as np
from PIL import Image

from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.classify.preprocess import load_pixels, to_pixels
from edge_cil_runtime.detect.detector import DETECTOR, Detections, Detector
from edge_cil_runtime.detect.grid import join_tiles, network_inputs, tiled_side
from edge_cil_runtime.detect.naming import blend, certainty, score_at
from edge_cil_runtime.found import Box, FoundObject, placed, to_box
from edge_cil_runtime.images import ImageLike, open_image
from edge_cil_runtime.inference import InferenceQueue, Job, Priority
from edge_cil_runtime.inspecting import Inspectors, Seen
from edge_cil_runtime.inspection.alignment import Picture
from edge_cil_runtime.limits import DEFAULT_THRESHOLD, MAX_FOUND
from edge_cil_runtime.model.manifest import Manifest, Preprocessing
from edge_cil_runtime.model.origins import View, mismatch_hint
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.sources.frames import Region

PREPROCESS, FIRST_PASS, ADAPTER_PASSES, SCORING = "preprocess", "first pass", "adapter passes, as needed", "scoring"
INSPECTION = "inspection"
WITH_PATCHES = ("embedding", "patches")


@dataclass(frozen=True)
class Sample:
    """One picture to classify, as the network's input."""

    pixels: np.ndarray  # [size, size, 3] uint8
    norms: np.ndarray | None = None  # adapted LayerNorm values; None means the stored ones
    embedding: np.ndarray | None = None  # the first pass's result, if adaptation has already computed it
    passes: int = 0  # the passes that adaptation has spent on it
    corrected: bool = False  # whether adaptation has corrected its light
    seconds: float = 0.0  # the time spent on preparing it
    picture: Picture | None = None  # as it was taken, for inspection; no adaptation may change it
    place: tuple[Sequence[int], tuple[int, int] | None] = (0, 0), None  # its left and top, and its source's size
    excluded: Sequence[int] = ()  # the indices of the classes that cannot be its answer


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A frame keeps one snapshot from its first pixel to its answer, whatever happens to the model meanwhile."""

    classifier: Classifier
    queue: InferenceQueue
    blobs: Mapping[str, Arrays] = field(default_factory=dict)  # of the manifest's `fitted` heads, by digest
    inspectors: Inspectors | None = None  # if the model inspects any class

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

    @property
    def finds_objects(self) -> bool:
        return DETECTOR in self.manifest.fitted

    @property
    def labels_without_boxes(self) -> list[str]:
        """The classes of things that no detector looks for."""
        boxed = self.fitted(DETECTOR)["classes"].tolist() if self.finds_objects else ()
        return [one.name for one in self.manifest.classes if int(one.id, 16) not in boxed and "empty" not in one.marks]

    @property
    def is_mainly_detector(self) -> bool:
        return self.finds_objects and len(self.fitted(DETECTOR)["classes"]) > len(self.labels_without_boxes)

    @property
    def empty_labels(self) -> frozenset[str]:
        """The classes that mean that nothing is there."""
        return frozenset(entry.name for entry in self.manifest.classes if "empty" in entry.marks)

    def region_hint(self, region: Region | None, zone: str = "") -> str | None:
        """Return a sentence that explains unknown answers in this region, if the classes were taught in another."""
        return mismatch_hint({entry.name: entry.views for entry in self.manifest.classes}, View.of(region, zone))

    def sample(self, source: ImageLike, name: str | None = None) -> Sample:
        """Decode and scale a picture. A model that inspects also keeps it in full."""
        started, preprocessing = perf_counter(), self.preprocessing
        if not self.inspectors:
            return Sample(load_pixels(source, preprocessing, name), seconds=perf_counter() - started)
        original = Picture.of(open_image(source, name=name), preprocessing.size)
        pixels = to_pixels(original.image, preprocessing) if preprocessing.crop else original.pixels
        return Sample(pixels, seconds=perf_counter() - started, picture=original)

    def inspect(self, seen: Seen, priority: Priority = Priority.REQUEST, deadline: float | None = None) -> Answer:
        """Give a named picture its verdict. Any passes that this needs run only if they all end before the deadline."""

        def encode(views: Sequence[np.ndarray]) -> list[np.ndarray] | None:
            in_time = self.queue.times.affordable(len(views), deadline) == len(views)
            return self.patches(views, priority) if in_time else None

        started = perf_counter()
        answer = self.inspectors.inspect(seen, encode) if self.inspectors else seen.answer
        return replace(answer, seconds={**answer.seconds, INSPECTION: perf_counter() - started})

    def encode(self, pictures: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Return each network input's embedding and patch features, from one first pass."""
        passes = [replace(self._pass(pixels, None, None), outputs=WITH_PATCHES) for pixels in pictures]
        return [one.features for one in self.queue.encode(passes, Priority.REQUEST)]

    def fitted(self, name: str) -> Arrays:
        return self.blobs[self.manifest.fitted[name].blob]

    def patches(self, pictures: Sequence[np.ndarray], priority: Priority = Priority.REQUEST) -> list[np.ndarray]:
        """Return each network input's [patches, width] features, from the first pass with the stored LayerNorms."""
        passes = [replace(self._pass(pixels, None, None), outputs=("patches",)) for pixels in pictures]
        return [one.features["patches"] for one in self.queue.encode(passes, priority)]

    def patch_grid(self, image: Image.Image, priority: Priority = Priority.REQUEST) -> np.ndarray:
        """Return a picture's [rows, columns, width] features, on a grid of about 32 by 32."""
        return join_tiles(self.patches(network_inputs(image, self.preprocessing.size), priority))

    def locate(self, picture: ImageLike, priority: Priority = Priority.REQUEST) -> list[FoundObject]:
        """Find the objects in a picture, but classify none."""
        boxes, _ = self._detect(open_image(picture), priority, DEFAULT_THRESHOLD)
        return [FoundObject(box, None, 0.0) for box in boxes]

    def find(
        self,
        picture: ImageLike,
        priority: Priority = Priority.REQUEST,
        threshold: float = DEFAULT_THRESHOLD,
        deadline: float | None = None,
    ) -> list[FoundObject]:
        """Find the objects in a picture, and classify each one's crop as `answer` does. Boxes are in pixels."""
        image = open_image(picture)
        boxes, found = self._detect(image, priority, threshold)
        crops = [self.sample(image.crop(box)) for box in boxes]
        answers = self.answer(crops, LoadSettings.top_k, priority, deadline)
        rows = {int(entry.id, 16): row for row, entry in enumerate(self.manifest.classes)}
        boxed, empty, objects = [rows[id_] for id_ in self.fitted(DETECTOR)["classes"].tolist()], self.empty_labels, []
        for box, score, class_scores, own in zip(boxes, found.scores, found.class_scores, answers, strict=False):
            answer = placed(blend(own, class_scores, boxed), box[:2], image.size)
            if answer.label not in empty:
                confidence = certainty(score) * float(answer.probabilities.max())
                objects.append(FoundObject(box, answer.label, confidence, answer=answer, certainty=certainty(score)))
        return sorted(objects, key=lambda one: -one.confidence)

    def passes_to_find(self, objects: Sequence[FoundObject]) -> int:
        """Count the backbone passes that `find` spent on a picture with these objects."""
        tiles = (tiled_side(self.preprocessing.size) // self.preprocessing.size) ** 2
        return tiles + (tiles > 1) + sum(one.answer.passes for one in objects if one.answer)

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
        """Run every sample's first pass, and then the adapter passes that it needs and that end before the deadline.

        A sample with a `picture` is then inspected, from its first pass unless adaptation has changed that.
        """
        patches: dict[int, np.ndarray] = {}
        classifier, rows = self.classifier, range(len(samples))
        seconds = [{PREPROCESS: sample.seconds, FIRST_PASS: 0.0} for sample in samples]
        started, waited = perf_counter(), 0.0

        def run(stage: str, wanted: Sequence[tuple[int, np.ndarray | None]]) -> list[np.ndarray]:
            nonlocal waited
            passes = [self._pass(samples[row].pixels, samples[row].norms, adapter) for row, adapter in wanted]
            shared = [stage == FIRST_PASS and self._is_unchanged(samples[row]) for row, _ in wanted]
            passes = [
                replace(one, outputs=WITH_PATCHES) if both else one for one, both in zip(passes, shared, strict=True)
            ]
            submitted = perf_counter()
            encoded = self.queue.encode(passes, priority) if passes else []
            waited += perf_counter() - submitted
            # The time of a picture's passes that ran side by side counts once.
            for row, _, spent in {
                (row, one.started, one.seconds) for (row, _), one in zip(wanted, encoded, strict=True)
            }:
                seconds[row][stage] = seconds[row].get(stage, 0) + spent
            patches.update(
                {row: one.features["patches"] for (row, _), one in compress(zip(wanted, encoded, strict=True), shared)}
            )
            return [one.features["embedding"] for one in encoded]

        first = iter(run(FIRST_PASS, [(row, None) for row in rows if samples[row].embedding is None]))
        features = [
            classifier.first_pass(next(first) if one.embedding is None else one.embedding, one.excluded)
            for one in samples
        ]
        while True:
            needed = [(row, key) for row in rows for key in classifier.adapters_needed(features[row], top_k)]
            if not needed or not (needed := needed[: self.queue.times.affordable(len(needed), deadline)]):
                break
            embeddings = run(ADAPTER_PASSES, [(row, classifier.adapters[key]) for row, key in needed])
            for (row, key), embedding in zip(needed, embeddings, strict=True):
                features[row] = features[row].with_adapted(key, embedding)
        answers = [classifier.answer(one, top_k) for one in features]
        scoring = (perf_counter() - started - waited) / max(1, len(samples))
        answers = [
            replace(answer, passes=answer.passes + sample.passes, seconds={**stages, SCORING: scoring})
            for answer, sample, stages in zip(answers, samples, seconds, strict=True)
        ]
        return [
            placed(self.inspect(Seen(answer, sample.picture, patches.get(row)), priority, deadline), *sample.place)
            if sample.picture
            else answer
            for row, answer, sample in zip(rows, answers, samples, strict=True)
        ]

    def _detect(self, image: Image.Image, priority: Priority, threshold: float) -> tuple[list[Box], Detections]:
        found = Detector(**self.fitted(DETECTOR)).detect(self.patch_grid(image, priority), score_at(threshold))
        return [to_box(box, image.size) for box in found.boxes[:MAX_FOUND]], found

    def _is_unchanged(self, sample: Sample) -> bool:
        stored_norms = sample.norms is None or sample.norms is self.classifier.norms
        return sample.picture is not None and sample.pixels is sample.picture.pixels and stored_norms

    def _pass(self, pixels: np.ndarray, norms: np.ndarray | None, adapter: np.ndarray | None) -> Job:
        stored = self.classifier
        return Job(
            pixels, stored.norms if norms is None else norms, stored.first_adapter if adapter is None else adapter
        )
