"""The HTTP routes for cameras: their pictures, their zones and their adaptation."""

from fastapi import APIRouter, Response
from PIL import Image
from pydantic import Field

from edge_cil_runtime.classify.preprocess import compact
from edge_cil_runtime.pipeline.layout import DrawnZone
from edge_cil_runtime.serve.bodies import Json, Strict
from edge_cil_runtime.serve.pictures import Preview, encode, encode_photo, encode_preview, preview_of
from edge_cil_runtime.serve.service import Chosen, Service
from edge_cil_runtime.sinks.uncertain import seen_picture
from edge_cil_runtime.sources.frames import Region


class Freeze(Strict):
    frozen: bool = True


class NewLayout(Strict):
    zones: list[DrawnZone]
    expect: str | None = Field(None, description="Refuse, with status 409, unless this is the layout's `version`.")


def add_picture_routes(api: APIRouter, service: Service) -> None:
    previews = {
        one: Preview(lambda results: encode_preview(preview_of(results[0])), one.pipeline, len(service.monitors))
        for one in service.monitors.values()
    }

    @api.get("/api/picture.jpg", response_class=Response)
    def picture(on: Chosen) -> Response:
        """The whole frame, small enough for a screen."""
        return Response(previews[on.monitor].of(on.monitor.require_latest()), media_type="image/jpeg")

    @api.get("/api/seen.png", response_class=Response)
    def seen(on: Chosen) -> Response:
        """The frame as the model sees it, without loss: a photo to teach from."""
        pixels = compact(seen_picture(on.latest), on.model.classifier.manifest.network.preprocessing)
        return Response(encode(Image.fromarray(pixels), "PNG", compress_level=0), media_type="image/png")

    @api.get("/api/seen.jpg", response_class=Response)
    def seen_large(on: Chosen) -> Response:
        """The zone's part of the frame, in the detail that boxes and good parts need."""
        return Response(encode_photo(seen_picture(on.latest)), media_type="image/jpeg")


def add_camera_routes(api: APIRouter, service: Service) -> None:
    layouts = service.layouts

    @api.get("/api/cameras")
    async def cameras() -> Response:
        """Every camera with its zones, their labels and their totals."""
        return Json(service.cameras())

    @api.get("/api/layout")
    async def layout(on: Chosen) -> Response:
        return Json(layouts[on.monitor].describe())

    @api.put("/api/layout")
    async def set_layout(on: Chosen, body: NewLayout) -> Response:
        """Replace the camera's zones, from its next frame on and for its next run."""
        await layouts[on.monitor].change(body.zones, body.expect)
        return Json(layouts[on.monitor].describe())

    @api.put("/api/region", status_code=204)
    async def set_region(on: Chosen, region: Region) -> None:
        """The part of the frame that the model sees, in fractions of the frame. It is kept for the next run."""
        await layouts[on.monitor].move_region(region)

    @api.delete("/api/region", status_code=204)
    async def clear_region(on: Chosen) -> None:
        await layouts[on.monitor].move_region(None)

    @api.post("/api/adaptation/freeze", status_code=204)
    async def freeze(on: Chosen, body: Freeze | None = None) -> None:
        """It holds for all the camera's zones, as a reset does."""
        await layouts[on.monitor].freeze(body is None or body.frozen)

    @api.post("/api/adaptation/reset", status_code=204)
    async def reset(on: Chosen) -> None:
        for zone in on.monitor.pipeline.zones:
            zone.adaptation.reset()
        await layouts[on.monitor].freeze(False)
