"""Doubtful frames, kept for teaching."""

import io
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.classify.heads import project, unit
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.images import open_image
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.stream.frames import Shot
from edge_cil_runtime.stream.sinks import Sink

DOUBTFUL = 0.6  # a confidence below this
TWIN = 0.95  # the cosine between embeddings from which two frames are near-duplicates
REMEMBERED = 1000
LONGEST_SIDE = 1024


def is_doubtful(answer: Answer) -> bool:
    """By the frame's own answer, whatever smoothing shows."""
    return answer.familiarity < THRESHOLD or answer.probabilities.max() < DOUBTFUL


def has_twin(direction: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    alike = [other for other in others if len(other) == len(direction)]  # the model may have been replaced
    return bool(alike) and project(direction, np.array(alike)).max() >= TWIN


def seen_picture(shot: Shot) -> Image.Image:
    """The part of the frame that the model saw, before it was scaled."""
    image = open_image(shot.frame.picture, LONGEST_SIDE)
    return image.crop(shot.region.box(image.size)) if shot.region else image


class SaveUncertain(Sink):
    """Stops at the cap, which counts what the folder already held. It never deletes."""

    def __init__(self, folder: str | Path, cap_mb: float) -> None:
        super().__init__()
        self._folder, self._full = Path(folder), False
        self._saved: deque[np.ndarray] = deque(maxlen=REMEMBERED)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._room = cap_mb * 1e6 - sum(path.stat().st_size for path in self._folder.glob("*.jpg"))

    def answer(self, shot: Shot, prediction: Prediction) -> None:
        if self._full or shot.answer is None or not is_doubtful(shot.answer):
            return
        if has_twin(direction := unit(shot.answer.embedding), self._saved):
            return
        image, file = seen_picture(shot), io.BytesIO()
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(file, "JPEG", quality=92)
        if file.tell() > self._room:
            self._full = True
            self.notices.append({"event": "uncertain_full", "message": f"{self._folder} is at its cap; saving no more"})
            return
        kind = "unknown" if shot.answer.familiarity < THRESHOLD else "doubtful"
        write_atomically(
            self._folder / f"{datetime.now():%Y%m%d-%H%M%S}-{prediction.frame:07}-{kind}.jpg", file.getvalue()
        )
        self._room -= file.tell()
        self._saved.append(direction)
