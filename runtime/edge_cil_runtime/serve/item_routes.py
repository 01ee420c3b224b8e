"""The HTTP routes for items and their totals. Without `camera` and `zone`, they cover all cameras and zones."""

from collections import deque
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import Field

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.serve.bodies import Json, Marks
from edge_cil_runtime.serve.recent import KEPT_ITEMS, KEPT_REJECTS, RecentItem
from edge_cil_runtime.serve.service import Chosen, Service
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

CountingZones = list[tuple[Pipeline, str | None]]
Limit = Annotated[int, Query(ge=0, description="List only this many.")]


class TeachItems(Marks):
    name: str
    items: list[str] = Field(min_length=1)


def add_item_routes(api: APIRouter, service: Service) -> None:
    async def counting_zones(camera: str | None = None, zone: str | None = None) -> CountingZones:
        pipelines = [monitor.pipeline for name, monitor in service.monitors.items() if camera in (None, name)]
        zones = [(one, name) for one in pipelines for name in one.totals.zones if zone in (None, name)]
        if not zones and (camera, zone) != (None, None):
            raise HTTPException(404, "no camera or zone of that name counts items")
        return zones

    chosen = Depends(counting_zones)

    def recent(event_id: str) -> RecentItem:
        if item := service.items.find(event_id):
            return item
        raise HTTPException(404, "this is not one of the recent items")

    @api.get("/api/totals")
    async def totals(zones: Annotated[CountingZones, chosen]) -> Response:
        """A `totals` record for each zone that counts items."""
        return Json([pipeline.totals.of(zone).to_dict() for pipeline, zone in zones])

    @api.post("/api/totals/reset")
    async def reset_totals(zones: Annotated[CountingZones, chosen]) -> Response:
        """Count from zero. The answer is the totals as they were just before."""
        return Json([one.to_dict() for pipeline, zone in zones for one in pipeline.reset_totals(zone)])

    @api.get("/api/items", dependencies=[chosen])
    async def items(camera: str | None = None, zone: str | None = None, limit: Limit = KEPT_ITEMS) -> Response:
        """The records of the recent items, from the newest."""
        return Json(_records(service.items.items, camera, zone)[:limit])

    @api.get("/api/rejects")
    async def rejects(
        _: Chosen, camera: str | None = None, zone: str | None = None, limit: Limit = KEPT_REJECTS
    ) -> Response:
        """The recent items that were defective, and in other zones the first frame of each run of defects."""
        return Json(_records(service.items.rejects, camera, zone)[:limit])

    @api.get("/api/items/{event_id}.jpg", response_class=Response)
    def picture(event_id: str, heat_map: bool = False) -> Response:
        """An item's or a reject's picture. With `heat_map`, its defects are drawn on."""
        item = recent(event_id)
        return Response(item.with_heat_map() if heat_map else item.jpeg, media_type="image/jpeg")

    @api.post("/api/items/teach", response_model=TeachReport)
    async def teach(body: TeachItems) -> Response:
        """Teach a class from recent items or rejects, given by their `event_id`, to the model that saw them."""
        found = list(map(recent, dict.fromkeys(body.items)))
        model, *others = {one.model for one in found}
        if others:
            raise EdgeCilError("these items were seen by different models; teach each model's items separately")
        photos = [NamedImage(one.jpeg, one.record["camera"] or "") for one in found]
        report = await service.change(lambda: service.teach_once(model, body.name, photos, **body.marks()), model)
        return Json(asdict(report))


def _records(items: deque[RecentItem], camera: str | None, zone: str | None) -> list[dict[str, Any]]:
    records = (item.record for item in items.copy())
    return [one for one in records if camera in (None, one["camera"]) and zone in (None, one.get("zone"))]
