"""Unknown and doubtful frames, which are worth teaching."""

import io
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.heads import project, unit
from edge_cil_runtime.classify.preprocess import crop
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.images import open_image
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink

NEAR_DUPLICATE = 0.95  # the cosine between two frames' embeddings
REMEMBERED = 1000
LONGEST_SIDE = 1024


def has_near_duplicate(direction: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    comparable = [other for other in others if len(other) == len(direction)]  # the backbone may have been replaced
    return bool(comparable) and project(direction, np.array(comparable)).max() >= NEAR_DUPLICATE


def seen_picture(result: Result) -> Image.Image:
    """Return the part of the frame that the model saw, before it was scaled."""
    assert result.image is not None
    return open_image(crop(result.image, result.region), LONGEST_SIDE)


class DoubtfulFrames(Sink):
    """Calls `keep` for each unknown or doubtful frame, unless it is a near-duplicate of one in `excluded`."""

    needs_pictures = True

    def __init__(self) -> None:
        self.excluded: deque[np.ndarray] = deque(maxlen=REMEMBERED)  # unit embeddings

    def on_result(self, result: Result) -> None:
        if result.passes and result.answer.is_doubtful:
            direction = unit(result.answer.embedding)
            if not has_near_duplicate(direction, self.excluded.copy()):
                self.keep(result, direction)

    def keep(self, result: Result, direction: np.ndarray) -> None:
        raise NotImplementedError


class SaveUncertain(DoubtfulFrames):
    """Saves them as files, and stops at a cap that includes what the folder already held. It never deletes."""

    def __init__(self, folder: str | Path, cap_mb: float, emit: Emit) -> None:
        super().__init__()
        self._folder, self._emit, self._full = Path(folder), emit, False
        self._folder.mkdir(parents=True, exist_ok=True)
        self._room = cap_mb * 1e6 - sum(path.stat().st_size for path in self._folder.glob("*.jpg"))

    def keep(self, result: Result, direction: np.ndarray) -> None:
        if self._full:
            return
        image, file = seen_picture(result), io.BytesIO()
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(file, "JPEG", quality=92)
        if file.tell() > self._room:
            self._full = True
            return self._emit(Event("uncertain_full", f"{self._folder} is at its cap, so no more frames are saved"))
        kind = "unknown" if result.answer.label is None else "doubtful"
        write_atomically(self._folder / f"{datetime.now():%Y%m%d-%H%M%S}-{result.frame:07}-{kind}.jpg", file.getvalue())
        self._room -= file.tell()
        self.excluded.append(direction)
