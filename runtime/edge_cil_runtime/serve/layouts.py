"""A running camera's zones, as the page sees and changes them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

from fastapi import HTTPException

from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.pipeline.layout import DrawnZone, to_zones
from edge_cil_runtime.pipeline.regions import keep_region
from edge_cil_runtime.pipeline.zone import ZoneStage
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.sources.frames import Region
from edge_cil_runtime.teach.editor import Conflict
from edge_cil_runtime.zones import FourNumbers

log = logging.getLogger("edge_cil")


class LayoutEditor:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._pipeline = monitor, monitor.pipeline
        self._lock = asyncio.Lock()
        self._unwritable = False

    def zones(self) -> list[DrawnZone]:
        return list(map(self._drawn, self._pipeline.zones))

    def describe(self) -> dict[str, Any]:
        """`not_kept` says why a change would last only for this run, if it would."""
        zones = [zone.model_dump() for zone in self.zones()]
        reason = "unwritable" if self._unwritable else "given" if self._pipeline.layout_file.is_overridden else None
        return {"version": id_of(ascii(zones)), "zones": zones, "not_kept": reason}

    async def change(self, drawn: list[DrawnZone], expect: str | None) -> None:
        """It returns once the next frame is sure to be answered with the new zones."""
        async with self._lock:
            if expect not in (None, self.describe()["version"]):
                raise Conflict("someone else has changed this camera's zones meanwhile")
            image = self._monitor.require_latest()[0].image
            assert image is not None
            zones = to_zones(drawn, self._pipeline.models)
            done = self._pipeline.change_zones(zones, picture_size(image))
            await self._monitor.within_a_frame(done)
            await self._keep(self._write_zones)

    async def move_region(self, region: Region | None) -> None:
        """It needs no picture, unless there is a line that must be checked against the region."""
        if (drawn := self.zones()[0]).name:
            raise HTTPException(409, "this camera has zones; change them with PUT /api/layout")
        if drawn.line:
            return await self.change([drawn.model_copy(update={"roi": _roi(region)})], None)
        async with self._lock:
            stage = self._pipeline.zones[0]
            stage.region, stage.zone = region, replace(stage.zone, roi=_roi(region))
            await self._keep(self._write_zones)

    async def freeze(self, frozen: bool) -> None:
        async with self._lock:
            for zone in self._pipeline.zones:
                zone.adaptation.freeze(frozen)
            await self._keep(lambda: self._pipeline.layout_file.keep_frozen(frozen))

    def _drawn(self, stage: ZoneStage) -> DrawnZone:
        return DrawnZone(
            name=stage.name,
            roi=_roi(stage.region),
            line=_within_frame(stage.line) if stage.line else None,
            items=stage.zone.items,
            dwell=stage.zone.dwell,
            model=self._pipeline.models.index(stage.model),
        )

    def _write_zones(self) -> None:
        pipeline, first = self._pipeline, self._pipeline.zones[0]
        if first.name is None:  # `teach --camera` reads the region there
            keep_region(first.model.store, pipeline.source, first.region)
        if pipeline.counts["answered"]:  # before the first frame, the stages do not know their lines
            pipeline.layout_file.keep_zones(self.zones())

    async def _keep(self, write: Callable[[], None]) -> None:
        try:
            await asyncio.to_thread(write)
            self._unwritable = False
        except EdgeCilError as error:
            self._unwritable = True
            log.warning("this change lasts only until the run ends: %s", error)


def _roi(region: Region | None) -> FourNumbers | None:
    return _within_frame(astuple(region)) if region else None


def _within_frame(numbers: tuple[float, ...]) -> Any:
    return tuple(min(1.0, one) for one in numbers)
