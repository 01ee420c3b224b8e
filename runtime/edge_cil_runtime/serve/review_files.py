"""The review queue's frames, and the folder that keeps them over a restart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError

from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.model.store import serialise

UNREADABLE = OSError, ValueError, KeyError, SafetensorError


@dataclass(frozen=True)
class Waiting:
    pixels: np.ndarray
    thumbnail: bytes
    embedding: np.ndarray
    camera: str
    view: View | None  # a whole frame and an item's crop have none


@dataclass(eq=False)
class Group:
    id: int
    frames: dict[int, Waiting] = field(default_factory=dict)
    sightings: int = 0  # frames like these, kept or not
    left_out: bool = False  # someone has said that these are not what the rest of their group was
    last_seen: float = 0.0
    held_until: float = 0.0  # someone is naming it

    def directions(self) -> np.ndarray:
        return unit(np.array([frame.embedding for frame in self.frames.values()]))


class _StoredGroup(BaseModel):
    id: int
    sightings: int
    left_out: bool
    frames: dict[int, tuple[str, View | None]]  # the camera and the view


class _Index(BaseModel):
    embedding_key: str
    groups: list[_StoredGroup]


class ReviewFiles:
    """Each frame is a file that is written once, so that a change to the queue costs little."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._index, self._dismissed = folder, folder / "queue.json", folder / "dismissed.safetensors"
        self._dismissals = b""  # as they were last written

    def load(self, embedding_key: str) -> tuple[list[Group], list[np.ndarray]]:
        """Return the groups and the dismissed embeddings. What is damaged or is another network's is left out."""
        groups, dismissed = [], []
        with suppress(*UNREADABLE):
            index = _Index.model_validate_json(self._index.read_bytes())
            if index.embedding_key == embedding_key:
                groups = [group for group in map(self._load_group, index.groups) if group.frames]
                dismissed = list(safetensors.numpy.load(self._dismissed.read_bytes())["embeddings"])
        return groups, dismissed

    def save(self, embedding_key: str, groups: Sequence[Group], dismissed: Sequence[np.ndarray]) -> None:
        if not (groups or dismissed or self._folder.exists()):
            return
        frames = {self._path(id_): frame for group in groups for id_, frame in group.frames.items()}
        for path in set(self._folder.glob("*.frame")) - frames.keys():
            with suppress(OSError):
                path.unlink()
        for path, frame in frames.items():
            if not path.exists():
                thumbnail = np.frombuffer(frame.thumbnail, np.uint8)
                arrays = {"pixels": frame.pixels, "thumbnail": thumbnail, "embedding": frame.embedding}
                write_atomically(path, serialise(arrays))
        dismissals = serialise({"embeddings": np.array(dismissed, np.float32)})
        if dismissals != self._dismissals or not self._dismissed.exists():
            write_atomically(self._dismissed, dismissals)
            self._dismissals = dismissals
        index = _Index(embedding_key=embedding_key, groups=list(map(_stored, groups)))
        write_atomically(self._index, index.model_dump_json().encode())

    def _load_group(self, stored: _StoredGroup) -> Group:
        group = Group(stored.id, {}, stored.sightings, stored.left_out)
        for id_, (camera, view) in stored.frames.items():
            with suppress(*UNREADABLE):
                arrays = safetensors.numpy.load(self._path(id_).read_bytes())
                group.frames[id_] = Waiting(
                    arrays["pixels"], arrays["thumbnail"].tobytes(), arrays["embedding"], camera, view
                )
        return group

    def _path(self, frame: int) -> Path:
        return self._folder / f"{frame}.frame"


def _stored(group: Group) -> _StoredGroup:
    frames = {id_: (as_text(frame.camera), frame.view) for id_, frame in group.frames.items()}
    return _StoredGroup(id=group.id, sightings=group.sightings, left_out=group.left_out, frames=frames)
