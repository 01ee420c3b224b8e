"""The HTTP routes for items and their totals. Without `camera` and `zone`, they cover all cameras and zones."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Body, Depends, HTTPException, Response

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.serve.bodies import Json
from edge_cil_runtime.serve.recent import RecentItem
from edge_cil_runtime.serve.service import Service
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

CountingZones = list[tuple[Pipeline, str | None]]


def add_item_routes(api: APIRouter, service: Service) -> None:
    async def counting_zones(camera: str | None = None, zone: str | None = None) -> CountingZones:
        pipelines = [monitor.pipeline for name, monitor in service.monitors.items() if camera in (None, name)]
        zones = [(one, name) for one in pipelines for name in one.totals.zones if zone in (None, name)]
        if not zones and (camera, zone) != (None, None):
            raise HTTPException(404, "no camera or zone of that name counts items")
        return zones

    chosen = Depends(counting_zones)

    def recent(event_id: str) -> RecentItem:
        for item in service.items.newest_first():
            if item.event.event_id == event_id:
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

    @api.get("/api/items")
    async def items(zones: Annotated[CountingZones, chosen]) -> Response:
        """The records of the recent items, from the newest."""
        places = {(pipeline.name, zone) for pipeline, zone in zones}
        events = (item.event for item in service.items.newest_first())
        return Json([event.to_dict() for event in events if (event.camera, event.zone) in places])

    @api.get("/api/items/{event_id}.jpg", response_class=Response)
    async def picture(event_id: str) -> Response:
        return Response(recent(event_id).jpeg, media_type="image/jpeg")

    @api.post("/api/items/teach", response_model=TeachReport)
    async def teach(name: Annotated[str, Body()], items: Annotated[list[str], Body(min_length=1)]) -> Response:
        """Teach a class from the pictures of recent items, given by their `event_id`, to the model that saw them."""
        found = list(map(recent, dict.fromkeys(items)))
        model, *others = {service.target(one.event.camera, one.event.zone).model for one in found}
        if others:
            raise EdgeCilError("these items were seen by different models; teach each model's items separately")
        photos = [NamedImage(one.jpeg, one.event.camera or "") for one in found]
        return Json(asdict(await service.change(lambda: model.teach(name, photos), model)))
