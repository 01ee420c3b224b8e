"""Unknown and doubtful frames, which are worth teaching."""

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
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.folder import LONGEST_SIDE, CappedFolder, slug

NEAR_DUPLICATE = 0.95  # the cosine between two frames' embeddings
REMEMBERED = 1000


def has_near_duplicate(direction: np.ndarray, others: Iterable[np.ndarray]) -> bool:
    comparable = [other for other in others if len(other) == len(direction)]  # the backbone may have been replaced
    return bool(comparable) and project(direction, np.array(comparable)).max() >= NEAR_DUPLICATE


def seen_picture(seen: Result | ItemEvent) -> Image.Image:
    """Return the part of the frame that the model saw, before it was scaled."""
    picture, region = (seen.image, seen.region) if isinstance(seen, Result) else (seen.picture, None)
    assert picture is not None
    return open_image(crop(picture, region), LONGEST_SIDE)


class DoubtfulFrames(Sink):
    """Calls `keep` for each unknown or doubtful frame or item, unless it is a near-duplicate of one in `excluded`."""

    needs_pictures = needs_crops = True

    def __init__(self) -> None:
        self.excluded: deque[np.ndarray] = deque(maxlen=REMEMBERED)  # unit embeddings

    def on_result(self, result: Result) -> None:
        if result.passes and result.objects is None:
            self._consider(result)

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent):
            self._consider(event)

    def keep(self, seen: Result | ItemEvent, direction: np.ndarray) -> None:
        raise NotImplementedError

    def _consider(self, seen: Result | ItemEvent) -> None:
        if seen.answer.is_doubtful:
            direction = unit(seen.answer.embedding)
            if not has_near_duplicate(direction, self.excluded.copy()):
                self.keep(seen, direction)


class SaveUncertain(DoubtfulFrames):
    """Saves them as files, up to a cap."""

    def __init__(self, folder: str | Path, cap_mb: float, emit: Emit) -> None:
        super().__init__()
        self._folder = CappedFolder(folder, cap_mb, emit, "uncertain_full")

    def keep(self, seen: Result | ItemEvent, direction: np.ndarray) -> None:
        if not self._folder.full:
            number = f"{seen.frame:07}" if isinstance(seen, Result) else f"item{seen.id}"
            kind = "unknown" if seen.answer.label is None else "doubtful"
            parts = f"{datetime.now():%Y%m%d-%H%M%S}", number, seen.zone and slug(seen.zone), kind
            self._folder.save(seen_picture(seen), "-".join(filter(None, parts)))
            self.excluded.append(direction)
