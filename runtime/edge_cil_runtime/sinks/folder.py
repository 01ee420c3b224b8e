"""Pictures as JPEG files, in a folder that has a cap."""

import io
import re
from pathlib import Path

from PIL import Image

from edge_cil_runtime.events import Emit, Event, EventKind
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.results import ItemEvent
from edge_cil_runtime.sinks.base import Sink

LONGEST_SIDE = 1024
LONGEST_SLUG = 60  # characters, of up to four bytes each, in a file name of at most 255 bytes


def slug(text: str) -> str:
    """Return a name that is safe in a path or a topic. Different texts give different names."""
    safe = re.sub(r"[^\w -]+", "-", text)[:LONGEST_SLUG].strip()
    return safe if safe == text else f"{safe}-{id_of(ascii(text))[:6]}"


class CappedFolder:
    """It stops saving at a cap that includes what the folder already held, and never deletes."""

    def __init__(self, folder: str | Path, cap_mb: float, emit: Emit, when_full: EventKind) -> None:
        self.path, self.full = Path(folder), False
        self._emit, self._when_full = emit, when_full
        self.path.mkdir(parents=True, exist_ok=True)
        self._room = cap_mb * 1e6 - sum(path.stat().st_size for path in self.path.rglob("*.jpg"))

    def save(self, image: Image.Image, name: str) -> None:
        """`name` has no suffix. It gets a number if a file of that name exists."""
        file = io.BytesIO()
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(file, "JPEG", quality=92)
        if file.tell() > self._room:
            self.full = True
            return self._emit(Event(self._when_full, f"{self.path} is at its cap, so no more pictures are saved"))
        path, number = self.path / f"{name}.jpg", 1
        while path.exists():
            path = self.path / f"{name}-{(number := number + 1)}.jpg"
        write_atomically(path, file.getvalue())
        self._room -= file.tell()


class SaveItems(Sink):
    """Saves each item's best view in a folder for its label, which `train` and `teach` can read."""

    needs_crops = True

    def __init__(self, folder: str | Path, cap_mb: float, emit: Emit) -> None:
        self._folder = CappedFolder(folder, cap_mb, emit, "items_full")

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent) and event.picture is not None and not self._folder.full:
            moment = re.sub(r"\D", "", event.timestamp)
            folder = slug(event.label or "unknown") + (" (defective)" if event.defect and event.label else "")
            name = f"{folder}/{moment[:8]}-{moment[8:14]}-{event.event_id}"
            self._folder.save(Image.fromarray(event.picture), name)
