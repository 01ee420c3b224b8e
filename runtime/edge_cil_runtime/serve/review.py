"""Unknown and doubtful frames that wait for a name, grouped by similarity. They are held in memory only."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import monotonic, time_ns
from typing import Any

import numpy as np

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import project, unit
from edge_cil_runtime.classify.preprocess import compact
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.serve.pictures import small_jpeg
from edge_cil_runtime.sinks.uncertain import DoubtfulFrames, has_near_duplicate, seen_picture

MAX_GROUPS = 12
GROUP_FRAMES = 12
ALIKE = 0.75  # the mean cosine to a group's frames from which a frame joins it
THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class Waiting:
    pixels: np.ndarray
    thumbnail: bytes
    embedding: np.ndarray
    camera: str
    view: View | None  # a whole frame and an item's crop have none


@dataclass
class Group:
    id: int
    frames: dict[int, Waiting] = field(default_factory=dict)
    sightings: int = 0  # frames like these, kept or not
    last_seen: float = 0.0

    def directions(self) -> np.ndarray:
        return unit(np.array([frame.embedding for frame in self.frames.values()]))


class ReviewQueue(DoubtfulFrames):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._ids = count(time_ns() // 1000)  # a page left open over a restart must not name other frames
        self.version = next(self._ids)  # changes with what `groups` lists
        self._lock = threading.Lock()
        self._groups: list[Group] = []
        self._classifier = model.classifier

    def on_result(self, result: Result) -> None:
        with self._lock:
            self._drop_recognised()
        super().on_result(result)

    def keep(self, seen: Result | ItemEvent, direction: np.ndarray) -> None:
        with self._lock:
            # Only the current classifier's frames are kept. Two networks may have the same revision number,
            # and a camera's other zones may have other models.
            if seen.answer.names is self._classifier.names:
                self._add(seen, direction)

    def groups(self) -> list[dict[str, Any]]:
        """List the groups, starting with the one that was seen most often."""
        with self._lock:
            self._drop_recognised()
            return [self._describe(group) for group in sorted(self._groups, key=lambda group: -group.sightings)]

    def frames(self, ids: Sequence[int]) -> list[Waiting]:
        with self._lock:
            held = {id_: frame for group in self._groups for id_, frame in group.frames.items()}
        if found := [held[id_] for id_ in ids if id_ in held]:
            return found
        raise EdgeCilError("these frames are no longer in the queue")

    def remove(self, ids: Collection[int], for_good: bool = False) -> None:
        """With `for_good`, their near-duplicates are kept out of the queue too."""
        with self._lock:
            self._remove(ids, for_good)

    def _add(self, result: Result | ItemEvent, direction: np.ndarray) -> None:
        similarity = [project(direction, group.directions()).mean() for group in self._groups]
        if similarity and max(similarity) >= ALIKE:
            group = self._groups[int(np.argmax(similarity))]
        else:
            if len(self._groups) >= MAX_GROUPS:  # drop a passing hand before a part that keeps coming
                self._groups.remove(min(self._groups, key=lambda one: (len(one.frames) > 2, one.last_seen)))
            self._groups.append(group := Group(next(self._ids)))
        group.sightings, group.last_seen = group.sightings + 1, monotonic()
        if not group.frames or (
            len(group.frames) < GROUP_FRAMES and not has_near_duplicate(direction, group.directions())
        ):
            seen = seen_picture(result)
            pixels = compact(seen, self._classifier.manifest.network.preprocessing)
            self.version = next(self._ids)
            view = View.of(result.region, result.zone or "") if isinstance(result, Result) and result.region else None
            thumbnail, camera = small_jpeg(seen, THUMBNAIL_SIDE), result.camera or ""
            group.frames[self.version] = Waiting(pixels, thumbnail, result.answer.embedding, camera, view)

    def _remove(self, ids: Collection[int], for_good: bool = False) -> None:
        for group in self._groups:
            for id_ in group.frames.keys() & ids:
                frame = group.frames.pop(id_)
                if for_good:
                    self.excluded.append(unit(frame.embedding))
        self._groups = [group for group in self._groups if group.frames]
        self.version = next(self._ids)

    def _drop_recognised(self) -> None:
        before, self._classifier = self._classifier, self._model.classifier
        if self._classifier is not before:
            if self._classifier.manifest.embedding_key != before.manifest.embedding_key:  # it has another network
                self._groups.clear()
                self.excluded.clear()
            frames = [item for group in self._groups for item in group.frames.items()]
            self._remove([id_ for id_, frame in frames if not self._first_pass(frame.embedding).is_doubtful])

    def _describe(self, group: Group) -> dict[str, Any]:
        mean = np.mean([frame.embedding for frame in group.frames.values()], axis=0)
        answer = self._first_pass(mean)
        return {
            "id": group.id,
            "frames": list(group.frames),
            "kind": "unknown" if answer.label is None else "doubtful",
            "nearest": answer.names[int(answer.probabilities.argmax())] if answer.names else None,
        }

    def _first_pass(self, embedding: np.ndarray) -> Answer:
        return self._classifier.answer(self._classifier.first_pass(embedding), 1)
