"""A camera's zones and freeze as they were last set on the page, and the file that keeps them for its next run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.files import Damaged, write_atomically
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.model.origins import Fraction
from edge_cil_runtime.settings import ItemMode
from edge_cil_runtime.sources.frames import Source
from edge_cil_runtime.zones import Zone, all_zones

log = logging.getLogger("edge_cil")

Zones = Mapping[str | None, Zone]
FourFractions = tuple[Fraction, Fraction, Fraction, Fraction]


class DrawnZone(BaseModel, extra="forbid"):
    """A zone in fractions of the frame. A camera's only zone needs no name."""

    name: str | None = None
    roi: FourFractions | None = None
    line: FourFractions | None = None
    items: ItemMode | None = None
    dwell: float | None = None
    model: NonNegativeInt = 0  # which of the camera's models answers it


class Layout(BaseModel):
    given: str = ""  # a digest of the zones that the camera was started with when `zones` replaced them
    zones: list[DrawnZone] | None = None
    frozen: bool = False


def to_zones(drawn: Sequence[DrawnZone], models: Sequence[Model]) -> Zones:
    if any(one.model >= len(models) for one in drawn):
        raise EdgeCilError(f"a zone's model must be a number below {len(models)}")
    zones = [Zone(one.roi, models[one.model], one.dwell, one.items, one.line) for one in drawn]
    if len(drawn) == 1 and drawn[0].name is None:
        return {None: zones[0]}
    named = {one.name or "": zone for one, zone in zip(drawn, zones, strict=True)}
    if not drawn or len(named) < len(drawn):
        raise EdgeCilError("a camera needs at least one zone, and each zone needs a name of its own")
    return all_zones(named, Zone())


class LayoutFile:
    """Zones from the page replace those that a camera is started with, until it is started with other ones."""

    def __init__(self, path: Path, source: Source, given: Zones, models: Sequence[Model]) -> None:
        self._path, self._given, self._models = path, given, models
        numbered = [(name, replace(zone, model=models.index(zone.model))) for name, zone in given.items()]
        self._digest = id_of(source.kind, ascii(numbered))
        self.is_overridden = None in given and given[None].roi is not None  # a given region always wins
        try:
            self.layout = Layout.model_validate_json(path.read_bytes()) if path.exists() else Layout()
        except (ValidationError, OSError) as error:
            raise Damaged(path, "it holds no zones; delete it, and set them on the page again") from error
        if self.layout.frozen:
            log.info("adaptation is frozen, as it was left on the page")

    def zones(self) -> Zones:
        """Return the zones to start with."""
        if self.layout.zones is None or self.is_overridden:
            return self._given
        if self.layout.given != self._digest:
            log.info("the zones that were set on the page are not used, because the camera's options have changed")
            return self._given
        log.info("using the zones that were set on the page; to drop them, delete %s", self._path)
        return to_zones(self.layout.zones, self._models)

    def keep_zones(self, zones: list[DrawnZone]) -> None:
        if not self.is_overridden:
            self._write(given=self._digest, zones=zones)

    def keep_frozen(self, frozen: bool) -> None:
        if frozen != self.layout.frozen:
            self._write(frozen=frozen)

    def _write(self, **changes: object) -> None:
        self.layout = self.layout.model_copy(update=changes)
        write_atomically(self._path, self.layout.model_dump_json().encode())
