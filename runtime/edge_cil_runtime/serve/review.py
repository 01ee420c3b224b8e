"""Unknown and doubtful frames that wait for a name, grouped by similarity."""

import logging
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from time import monotonic, time_ns
from typing import Any

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import project, unit
from edge_cil_runtime.classify.preprocess import compact
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.model.photos import photo_id
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.serve.pictures import encode_preview, shrunk
from edge_cil_runtime.serve.review_files import Group, ReviewFiles, Waiting
from edge_cil_runtime.sinks.uncertain import DoubtfulFrames, has_near_duplicate, seen_picture

log = logging.getLogger("edge_cil")

MAX_GROUPS = 12
GROUP_FRAMES = 12
MAX_RESOLVED = 100
ALIKE = 0.75  # the mean cosine to a group's frames from which a frame joins it
THUMBNAIL_SIDE = 160
HOLD = 600.0  # seconds for which a group that someone is naming cannot be evicted
PURGE = "purge the history"  # how a revision describes one
SAVE_INTERVAL = 10.0  # seconds; most frames of a passing hand are gone again before they reach the disk


class ReviewQueue(DoubtfulFrames):
    """A frame that is taught or recognised is resolved, and leaves the queue. It returns if that change is undone."""

    def __init__(self, model: Model, folder: Path | None = None) -> None:
        super().__init__()
        self._model, self._classifier = model, model.classifier
        self._files = ReviewFiles(folder) if folder else None
        self._groups, dismissed = self._files.load(self._classifier.manifest.embedding_key) if self._files else ([], [])
        self.excluded.extend(dismissed)
        self._resolved: dict[int, tuple[Waiting, str | None]] = {}  # with its photo's id, if it was taught
        # A page that is left open over a restart must not name other frames.
        self._ids = count(max([time_ns() // 1000, *(1 + max(one.id, *one.frames) for one in self._groups)]))
        self.version = self._saved_version = next(self._ids)  # changes with what `groups` lists
        self._lock, self._saving = threading.RLock(), threading.Lock()
        self._save_due, self._save_failed = 0.0, False
        self._checked_revision = self._classifier.manifest.revision  # the newest one that was checked for a purge
        self._resolve_recognised()

    @property
    def is_kept(self) -> bool:
        """Whether its frames outlast this run."""
        return self._classifier.manifest.keep_photos and not self._save_failed

    @property
    def group_count(self) -> int:
        return len(self._groups)

    def on_result(self, result: Result) -> None:
        self.follow_model()
        super().on_result(result)
        if monotonic() >= self._save_due:
            self.save()

    def close(self) -> None:
        self.save()

    def keep(self, seen: Result | ItemEvent, direction: np.ndarray) -> None:
        with self._lock:
            # Only the current classifier's frames are kept. Two networks may have the same revision number,
            # and a camera's other zones may have other models.
            if seen.answer.names is self._classifier.names:
                self._add(seen, direction)

    def groups(self) -> list[dict[str, Any]]:
        """List the groups, starting with the one that was seen most often."""
        with self._lock:
            self.follow_model()
            return [self._describe(group) for group in sorted(self._groups, key=lambda group: -group.sightings)]

    def frames(self, ids: Sequence[int]) -> dict[int, Waiting]:
        """Return those of these frames that are waiting or resolved."""
        with self._lock:
            held = {id_: frame for group in self._groups for id_, frame in group.frames.items()}
            held |= {id_: frame for id_, (frame, _) in self._resolved.items()}
        return {id_: held[id_] for id_ in ids if id_ in held}

    def hold(self, ids: Collection[int]) -> None:
        with self._lock:
            for group in self._groups:
                if group.frames.keys() & ids:
                    group.held_until = monotonic() + HOLD

    def leave_out(self, ids: Collection[int]) -> None:
        """Make these frames a group that waits for its own name, whatever the model comes to call them."""
        with self._lock:
            recognised = {id_: frame for id_, (frame, photo) in self._resolved.items() if id_ in ids and not photo}
            if frames := self._take(ids) | recognised:
                self._resolved = {id_: one for id_, one in self._resolved.items() if id_ not in frames}
                self._make_room()
                self._groups.append(Group(next(self._ids), frames, len(frames), left_out=True))

    def resolve_taught(self, frames: dict[int, Waiting]) -> None:
        with self._lock:
            self._take(frames)
            for id_, frame in frames.items():
                self._resolve(id_, frame, photo_id(Image.fromarray(frame.pixels)))

    def dismiss(self, ids: Collection[int]) -> None:
        """Their near-duplicates are kept out of the queue too."""
        with self._lock:
            self.excluded.extend(unit(frame.embedding) for frame in self._take(ids).values())

    def follow_model(self) -> None:
        with self._lock:
            before, self._classifier = self._classifier, self._model.classifier
            if self._classifier is before:
                return
            if self._classifier.manifest.embedding_key != before.manifest.embedding_key:  # it has another network
                self._clear()
            self._follow_purge()
            self._bring_back()
            self._resolve_recognised()

    def save(self) -> None:
        """A model that keeps no photos keeps no frames either. A folder that cannot be written stops nothing."""
        with self._saving:
            if not self._files or self._saved_version == self.version:
                return
            with self._lock:
                self._follow_purge()
                manifest, version, dismissed = self._classifier.manifest, self.version, list(self.excluded)
                groups = [replace(one, frames=dict(one.frames)) for one in self._groups if manifest.keep_photos]
            self._save_due = monotonic() + SAVE_INTERVAL
            try:
                self._files.save(manifest.embedding_key, groups, dismissed)
                self._saved_version, self._save_failed = version, False
            except (EdgeCilError, OSError) as error:
                if not self._save_failed:
                    log.warning("the review queue lasts only until this run ends: %s", error)
                self._save_failed = True

    def _follow_purge(self) -> None:
        """A purge promises that no picture of a forgotten class is left, so it empties the queue too."""
        newer = list(
            takewhile(lambda one: one.revision > self._checked_revision, self._model.store.readable_manifests())
        )
        self._checked_revision = newer[0].revision if newer else self._checked_revision
        if any(one.change == PURGE for one in newer):
            self._clear()

    def _clear(self) -> None:
        for held in (self._groups, self._resolved, self.excluded):
            held.clear()
        self.version, self._save_due = next(self._ids), 0.0

    def _add(self, result: Result | ItemEvent, direction: np.ndarray) -> None:
        if not (group := self._group_for(direction)):
            return
        group.sightings, group.last_seen = group.sightings + 1, monotonic()
        if not group.frames or (
            len(group.frames) < GROUP_FRAMES and not has_near_duplicate(direction, group.directions())
        ):
            seen = seen_picture(result)
            pixels = compact(seen, self._classifier.manifest.network.preprocessing)
            self.version = next(self._ids)
            view = View.of(result.region, result.zone or "") if isinstance(result, Result) and result.region else None
            thumbnail, camera = encode_preview(shrunk(seen, THUMBNAIL_SIDE)), result.camera or ""
            group.frames[self.version] = Waiting(pixels, thumbnail, result.answer.embedding, camera, view)

    def _group_for(self, direction: np.ndarray) -> Group | None:
        open_groups = [group for group in self._groups if not group.left_out]
        similarity = [project(direction, group.directions()).mean() for group in open_groups]
        if similarity and max(similarity) >= ALIKE:
            return open_groups[int(np.argmax(similarity))]
        if not self._make_room():
            return None
        self._groups.append(group := Group(next(self._ids)))
        return group

    def _make_room(self) -> bool:
        """Evict a group if the queue is full, preferring a small and old one. Return whether another group fits."""
        idle = [group for group in self._groups if group.held_until < monotonic()]
        if idle and len(self._groups) >= MAX_GROUPS:
            self._groups.remove(min(idle, key=lambda one: (one.left_out, len(one.frames) > 2, one.last_seen)))
        return len(self._groups) < MAX_GROUPS

    def _take(self, ids: Collection[int]) -> dict[int, Waiting]:
        taken = {id_: group.frames.pop(id_) for group in self._groups for id_ in list(group.frames) if id_ in ids}
        self._groups = [group for group in self._groups if group.frames]
        self.version = next(self._ids)
        return taken

    def _resolve(self, id_: int, frame: Waiting, photo: str | None) -> None:
        self._resolved.pop(id_, None)
        self._resolved[id_] = frame, photo
        if len(self._resolved) > MAX_RESOLVED:
            del self._resolved[next(iter(self._resolved))]

    def _resolve_recognised(self) -> None:
        frames = [item for group in self._groups if not group.left_out for item in group.frames.items()]
        recognised = [id_ for id_, frame in frames if not self._first_pass(frame.embedding).is_doubtful]
        for id_, frame in self._take(recognised).items():
            self._resolve(id_, frame, None)

    def _bring_back(self) -> None:
        for id_, (frame, photo) in list(self._resolved.items()):
            if photo and self._model.editor.read().holds(photo):
                continue
            self._resolved[id_] = frame, None
            if self._first_pass(frame.embedding).is_doubtful and (group := self._group_for(unit(frame.embedding))):
                group.frames[id_] = self._resolved.pop(id_)[0]
                group.sightings, group.last_seen = group.sightings + 1, monotonic()

    def _describe(self, group: Group) -> dict[str, Any]:
        mean = np.mean([frame.embedding for frame in group.frames.values()], axis=0)
        answer = self._first_pass(mean)
        return {
            "id": group.id,
            "frames": list(group.frames),
            "kind": "left out" if group.left_out else "unknown" if answer.label is None else "doubtful",
            "nearest": answer.names[int(answer.probabilities.argmax())] if answer.names else None,
        }

    def _first_pass(self, embedding: np.ndarray) -> Answer:
        return self._classifier.answer(self._classifier.first_pass(embedding), 1)
