"""Keeps a zone from answering with the states of its camera's other zones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.origins import View, foreign_classes
from edge_cil_runtime.snapshot import Snapshot


@dataclass
class Exclusion:
    """Without `zones`, it excludes nothing."""

    model: Model
    own: View = field(default_factory=View)
    zones: Sequence[View] = ()  # all of the camera's
    _last: tuple[Snapshot | None, list[int]] = (None, [])

    def of(self, snapshot: Snapshot) -> list[int]:
        """Return the indices of the classes that this zone must not answer with."""
        known_for, rows = self._last
        if known_for is not snapshot:
            foreign = self._foreign(snapshot)
            rows = [row for row, name in enumerate(snapshot.classifier.names) if name in foreign]
            self._last = snapshot, rows
        return rows

    def _foreign(self, snapshot: Snapshot) -> set[str]:
        """Only the change log tells whether a class also has photos from files. It is slower to read, so it is last."""
        views = {entry.name: entry.views for entry in snapshot.manifest.classes}
        if len(self.zones) > 1 and foreign_classes(views, self.zones, self.own):
            with suppress(EdgeCilError):  # a damaged folder must not stop a camera whose model is loaded
                classes = self.model.editor.read().log.all_classes()
                origins = {one.name: [record.origin for record in one.photos.values()] for one in classes}
                return foreign_classes(origins, self.zones, self.own)
        return set()
