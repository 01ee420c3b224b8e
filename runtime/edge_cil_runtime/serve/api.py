"""The HTTP API. Class names travel in bodies, never in paths."""

import asyncio
import json
import logging
import mimetypes
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from time import perf_counter
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Form, HTTPException, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field

from edge_cil_runtime.classify.preprocess import compact, load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import FINDINGS
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.pipeline.regions import keep_region
from edge_cil_runtime.results import Record
from edge_cil_runtime.serve.bodies import Json, Strict
from edge_cil_runtime.serve.guard import PAGE
from edge_cil_runtime.serve.item_routes import add_item_routes
from edge_cil_runtime.serve.metrics import Metrics
from edge_cil_runtime.serve.photo_routes import add_photo_routes
from edge_cil_runtime.serve.pictures import Preview, encode
from edge_cil_runtime.serve.service import Chosen, Service, Target
from edge_cil_runtime.serve.sync_routes import add_sync_routes
from edge_cil_runtime.sinks.uncertain import seen_picture
from edge_cil_runtime.sources.frames import Region
from edge_cil_runtime.teach.burst import best_frames
from edge_cil_runtime.teach.editor import Conflict
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")

MAX_PHOTOS = 200  # in one request
EVENT_INTERVAL, STATUS_INTERVAL = 0.1, 0.5  # seconds

Name = Annotated[str, Body(embed=True)]
FrameIds = Annotated[list[int], Body(embed=True)]


class Teach(Strict):
    name: str
    images: list[UploadFile]
    burst: bool = Field(
        False, description="They are a run of frames: keep the sharp, distinct ones, and remember the region."
    )
    dry_run: bool = False
    empty: bool | None = Field(None, description="Whether this class means that nothing is there.")


class Forget(Strict):
    name: str
    move_to: str | None = None


class Undo(Strict):
    to: int | None = None
    expect: int | None = Field(None, description="Refuse, with status 409, unless this is the current revision.")


class Freeze(Strict):
    frozen: bool = True


def create_app(service: Service, closing: Callable[[], bool]) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(
        title="edge-cil",
        version=version("edge-cil"),
        description="A server that has a token wants it in the header `Authorization: Bearer TOKEN`.",
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    routes = _answering, _classes, add_photo_routes, add_sync_routes, add_item_routes, _review, _camera, _health, _page
    for add_routes in routes:
        add_routes(app.router, service)

    @app.get("/api/events", response_class=StreamingResponse)
    async def events(on: Chosen, request: Request) -> Response:
        """Server-sent events: each `answer`, `state`, `item`, `totals` and `notice`, and the `status` twice a second.

        `camera` and `zone` leave out the events of the others.
        """
        place = request.query_params.get("camera"), request.query_params.get("zone")
        return StreamingResponse(_events(service, on, *place, closing), media_type="text/event-stream")

    @app.exception_handler(EdgeCilError)
    async def refuse(_: Request, error: EdgeCilError) -> Response:
        status = 409 if isinstance(error, Conflict) else 507 if isinstance(error.__cause__, OSError) else 400
        return Json({"detail": str(error)}, status)

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        return Json({"detail": "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())}, 422)

    return app


def _answering(api: APIRouter, service: Service) -> None:
    @api.post("/api/predict", response_model=Record)
    async def predict(on: Chosen, image: UploadFile) -> Response:
        """Classify an image: the record of `predict --json`."""
        result = await service.run(lambda: on.model.predict(image.file.read(), image.filename))
        service.uploads += 1
        return Json(result.to_dict())

    @api.post("/api/trigger", response_model=Record)
    async def trigger(on: Chosen) -> Response:
        """Classify the first frame captured after this request, with no reuse and no smoothing."""
        monitor, zone = on.monitor, on.latest.zone
        try:
            result = await asyncio.wait_for(asyncio.wrap_future(monitor.trigger(zone)), monitor.longest_wait)
        except asyncio.TimeoutError:
            raise HTTPException(503, "the camera gives no picture") from None
        return Json(result.to_dict())


def _classes(api: APIRouter, service: Service) -> None:
    async def changed(on: Target, work: Callable[[], Manifest]) -> Response:
        manifest = await service.change(work, on.model)
        return Json({"revision": manifest.revision, "change": manifest.change})

    @api.get("/api/classes")
    def classes(on: Chosen) -> Response:
        """The list of `classes --json`."""
        return Json(on.model.classes())

    @api.post("/api/classes", response_model=TeachReport)
    async def teach(on: Chosen, body: Annotated[Teach, Form(media_type="multipart/form-data")]) -> Response:
        """Teach a class, new or not: the report of `teach --json`."""
        if len(body.images) > MAX_PHOTOS:
            raise HTTPException(413, f"send at most {MAX_PHOTOS} photos at a time")

        def work() -> TeachReport:
            photos = [NamedImage(partial(_read_upload, one), one.filename or "upload") for one in body.images]
            if body.burst:
                preprocessing = on.model.snapshot.preprocessing
                burst = [load_pixels(_read_upload(one), preprocessing, one.filename) for one in body.images]
                photos = [photos[index] for index in best_frames(burst)]
            return on.model.teach(
                body.name, photos, body.dry_run, empty=body.empty, view=on.view if body.burst else None
            )

        return Json(asdict(await service.change(work, on.model)))

    @api.post("/api/classes/rename")
    async def rename(on: Chosen, name: Name, new_name: Name) -> Response:
        return await changed(on, lambda: on.model.rename(name, new_name))

    @api.post("/api/classes/forget")
    async def forget(on: Chosen, body: Forget) -> Response:
        """Remove a class, or give its photos to the class `move_to`."""
        return await changed(on, lambda: on.model.forget(body.name, move_to=body.move_to))

    @api.post("/api/classes/undo")
    async def undo(on: Chosen, body: Undo | None = None) -> Response:
        """Take back the last change, or return to the revision `to`."""
        return await changed(on, lambda: on.model.undo(body.to, body.expect) if body else on.model.undo())


def _review(api: APIRouter, service: Service) -> None:
    queues = service.reviews

    @api.get("/api/review")
    def review(on: Chosen) -> Response:
        """The unknown and doubtful frames, in groups that look alike."""
        return Json(queues[on.model].groups())

    @api.get("/api/review/{frame}.jpg", response_class=Response)
    def thumbnail(on: Chosen, frame: int) -> Response:
        return Response(queues[on.model].frames([frame])[0].thumbnail, media_type="image/jpeg")

    @api.post("/api/review/teach", response_model=TeachReport)
    async def teach_frames(on: Chosen, name: Name, frames: FrameIds) -> Response:
        queue = queues[on.model]
        waiting = queue.frames(list(dict.fromkeys(frames)))
        photos = [NamedImage(frame.pixels, frame.camera) for frame in waiting]
        view, *others = {frame.view for frame in waiting}
        report = await service.change(lambda: on.model.teach(name, photos, view=None if others else view), on.model)
        queue.remove(frames)
        return Json(asdict(report))

    @api.post("/api/review/dismiss", status_code=204)
    def dismiss(on: Chosen, frames: FrameIds) -> None:
        queues[on.model].remove(frames, for_good=True)


def _camera(api: APIRouter, service: Service) -> None:
    previews = {monitor: Preview() for monitor in service.monitors.values()}

    async def move_region(on: Target, region: Region | None) -> None:
        if on.zone.name:
            raise HTTPException(409, "this camera has zones, which are set by --zone or in the site file")
        on.zone.region = region
        try:
            await service.run(lambda: keep_region(on.model.store, on.monitor.pipeline.source, on.zone.region))
        except EdgeCilError as error:
            log.warning("the region lasts only until this run ends: %s", error)

    @api.get("/api/cameras")
    async def cameras() -> Response:
        """Every camera with its zones, their labels and their totals."""
        return Json(service.cameras())

    @api.get("/api/picture.jpg", response_class=Response)
    def picture(on: Chosen) -> Response:
        """The whole frame, small enough for a screen."""
        return Response(previews[on.monitor].of(on.latest), media_type="image/jpeg")

    @api.get("/api/seen.png", response_class=Response)
    def seen(on: Chosen) -> Response:
        """The frame as the model sees it, without loss: a photo to teach from."""
        pixels = compact(seen_picture(on.latest), on.model.classifier.manifest.network.preprocessing)
        return Response(encode(Image.fromarray(pixels), "PNG", compress_level=0), media_type="image/png")

    @api.put("/api/region", status_code=204)
    async def set_region(on: Chosen, region: Region) -> None:
        """The part of the frame that the model sees, in fractions of the frame. A camera's is kept for its next run."""
        await move_region(on, region)

    @api.delete("/api/region", status_code=204)
    async def clear_region(on: Chosen) -> None:
        await move_region(on, None)

    @api.post("/api/adaptation/freeze", status_code=204)
    def freeze(on: Chosen, body: Freeze | None = None) -> None:
        """It holds for all the camera's zones, as a reset does."""
        for zone in on.monitor.pipeline.zones:
            zone.adaptation.freeze(body is None or body.frozen)

    @api.post("/api/adaptation/reset", status_code=204)
    def reset(on: Chosen) -> None:
        for zone in on.monitor.pipeline.zones:
            zone.adaptation.reset()


def _health(api: APIRouter, service: Service) -> None:
    collector = Metrics(service)

    @api.get("/api/status")
    async def status(on: Chosen) -> Response:
        return Json(service.status(on))

    @api.get("/healthz")
    async def health(on: Chosen, request: Request) -> Response:
        """503 while no frames come from some camera, or with `camera`, from that one."""
        monitors = [on.monitor] if "camera" in request.query_params else service.monitors.values()
        states = {monitor.pipeline.name: monitor.camera for monitor in monitors}
        worst = min(states.values(), key=lambda state: state == "live", default=None)
        healthy, each = worst in ("live", None), {"cameras": states} if len(states) > 1 else {}
        return Json({"healthy": healthy, "camera": worst, **each}, 200 if healthy else 503)

    @api.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


def _page(api: APIRouter, _: Service) -> None:
    async def page(request: Request) -> Response:
        name = PAGE[request.scope["path"]]
        return Response(files(__package__).joinpath(name).read_bytes(), media_type=mimetypes.guess_type(name)[0])

    for path in PAGE:
        api.add_route(path, page, include_in_schema=False)


async def _events(
    service: Service, on: Target, camera: str | None, zone: str | None, closing: Callable[[], bool]
) -> AsyncIterator[str]:
    """It polls, so that the pipelines spend no time on readers. A reader that falls far behind skips ahead."""
    sent, status_due = service.log.last, 0.0
    while not closing():
        news: list[tuple[str, dict[str, Any]]] = []
        if perf_counter() >= status_due:
            status_due = perf_counter() + STATUS_INTERVAL
            news.append(("status", service.status(on)))
        for number, event in service.log.after(sent):
            kind = "answer" if isinstance(event, Record) else event.kind if event.kind in FINDINGS else "notice"
            if camera in (None, event.camera) and zone in (None, event.zone or zone):
                news.append((kind, event.to_dict()))
            sent = number
        if news:
            yield "".join(f"event: {kind}\ndata: {json.dumps(record)}\n\n" for kind, record in news)
        await asyncio.sleep(EVENT_INTERVAL)


def _read_upload(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
