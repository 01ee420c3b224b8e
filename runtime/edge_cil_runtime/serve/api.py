"""The HTTP API. Class names travel in bodies, never in paths."""

import asyncio
import json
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
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.results import Record, Result
from edge_cil_runtime.serve.bodies import Json, Strict
from edge_cil_runtime.serve.guard import PAGE
from edge_cil_runtime.serve.metrics import Metrics
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.serve.photo_routes import add_photo_routes
from edge_cil_runtime.serve.pictures import Preview, encode
from edge_cil_runtime.serve.service import Service
from edge_cil_runtime.serve.sync_routes import add_sync_routes
from edge_cil_runtime.sinks.uncertain import seen_picture
from edge_cil_runtime.sources.frames import Region
from edge_cil_runtime.teach.burst import best_frames
from edge_cil_runtime.teach.editor import Conflict
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

MAX_PHOTOS = 200  # in one request
EVENT_INTERVAL, STATUS_INTERVAL = 0.1, 0.5  # seconds

Name = Annotated[str, Body(embed=True)]
FrameIds = Annotated[list[int], Body(embed=True)]


class Teach(Strict):
    name: str
    images: list[UploadFile]
    burst: bool = Field(False, description="They are a run of frames: keep the sharp, distinct ones.")
    dry_run: bool = False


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
    for add_routes in (_answering, _classes, add_photo_routes, add_sync_routes, _review, _camera, _health, _page):
        add_routes(app.router, service)

    @app.get("/api/events", response_class=StreamingResponse)
    async def events() -> Response:
        """Server-sent events: an `answer` for each frame, each `notice`, and the `status` twice a second."""
        return StreamingResponse(_events(service, closing), media_type="text/event-stream")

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
    async def predict(image: UploadFile) -> Response:
        """Classify an image: the record of `predict --json`."""
        result = await service.run(lambda: service.model.predict(image.file.read(), image.filename))
        service.uploads += 1
        return Json(result.to_dict())

    @api.post("/api/trigger", response_model=Record)
    async def trigger() -> Response:
        """Classify the first frame captured after this request, with no reuse and no smoothing."""
        _latest(service)
        monitor = _monitor(service)
        try:
            result = await asyncio.wait_for(asyncio.wrap_future(monitor.trigger()), monitor.longest_wait)
        except asyncio.TimeoutError:
            raise HTTPException(503, "the camera gives no picture") from None
        return Json(result.to_dict())


def _classes(api: APIRouter, service: Service) -> None:
    model = service.model

    async def changed(work: Callable[[], Manifest]) -> Response:
        manifest = await service.change(work)
        return Json({"revision": manifest.revision, "change": manifest.change})

    @api.get("/api/classes")
    def classes() -> Response:
        """The list of `classes --json`."""
        return Json(model.classes())

    @api.post("/api/classes", response_model=TeachReport)
    async def teach(body: Annotated[Teach, Form(media_type="multipart/form-data")]) -> Response:
        """Teach a class, new or not: the report of `teach --json`."""
        if len(body.images) > MAX_PHOTOS:
            raise HTTPException(413, f"send at most {MAX_PHOTOS} photos at a time")

        def work() -> TeachReport:
            photos = [NamedImage(partial(_read_upload, one), one.filename or "upload") for one in body.images]
            if body.burst:
                preprocessing = model.snapshot.preprocessing
                burst = [load_pixels(_read_upload(one), preprocessing, one.filename) for one in body.images]
                photos = [photos[index] for index in best_frames(burst)]
            return model.teach(body.name, photos, body.dry_run)

        return Json(asdict(await service.change(work)))

    @api.post("/api/classes/rename")
    async def rename(name: Name, new_name: Name) -> Response:
        return await changed(lambda: model.rename(name, new_name))

    @api.post("/api/classes/forget")
    async def forget(body: Forget) -> Response:
        """Remove a class, or give its photos to the class `move_to`."""
        return await changed(lambda: model.forget(body.name, move_to=body.move_to))

    @api.post("/api/classes/undo")
    async def undo(body: Undo | None = None) -> Response:
        """Take back the last change, or return to the revision `to`."""
        return await changed(lambda: model.undo(body.to, body.expect) if body else model.undo())


def _review(api: APIRouter, service: Service) -> None:
    queue = service.review

    @api.get("/api/review")
    def review() -> Response:
        """The unknown and doubtful frames, in groups that look alike."""
        return Json(queue.groups())

    @api.get("/api/review/{frame}.jpg", response_class=Response)
    def thumbnail(frame: int) -> Response:
        return Response(queue.frames([frame])[0].thumbnail, media_type="image/jpeg")

    @api.post("/api/review/teach", response_model=TeachReport)
    async def teach_frames(name: Name, frames: FrameIds) -> Response:
        camera = service.monitor.pipeline.source.name if service.monitor else ""
        photos = [NamedImage(frame.pixels, camera) for frame in queue.frames(list(dict.fromkeys(frames)))]
        report = await service.change(lambda: service.model.teach(name, photos))
        queue.remove(frames)
        return Json(asdict(report))

    @api.post("/api/review/dismiss", status_code=204)
    def dismiss(frames: FrameIds) -> None:
        queue.remove(frames, for_good=True)


def _camera(api: APIRouter, service: Service) -> None:
    preview = Preview()

    @api.get("/api/picture.jpg", response_class=Response)
    def picture() -> Response:
        """The whole frame, small enough for a screen."""
        return Response(preview.of(_latest(service)), media_type="image/jpeg")

    @api.get("/api/seen.png", response_class=Response)
    def seen() -> Response:
        """The frame as the model sees it, without loss: a photo to teach from."""
        pixels = compact(seen_picture(_latest(service)), service.model.classifier.manifest.network.preprocessing)
        return Response(encode(Image.fromarray(pixels), "PNG", compress_level=0), media_type="image/png")

    @api.put("/api/region", status_code=204)
    async def set_region(region: Region) -> None:
        """The part of the frame that the model sees, in fractions of the frame. A camera's is kept for its next run."""
        await service.set_region(_monitor(service).pipeline, region)

    @api.delete("/api/region", status_code=204)
    async def clear_region() -> None:
        await service.set_region(_monitor(service).pipeline, None)

    @api.post("/api/adaptation/freeze", status_code=204)
    def freeze(body: Freeze | None = None) -> None:
        _monitor(service).pipeline.adaptation.freeze(body is None or body.frozen)

    @api.post("/api/adaptation/reset", status_code=204)
    def reset() -> None:
        _monitor(service).pipeline.adaptation.reset()


def _health(api: APIRouter, service: Service) -> None:
    collector = Metrics(service)

    @api.get("/api/status")
    async def status() -> Response:
        return Json(service.status())

    @api.get("/healthz")
    async def health() -> Response:
        """503 while there is a source and no frames come from it."""
        camera = service.monitor.camera if service.monitor else None
        healthy = camera in ("live", None)
        return Json({"healthy": healthy, "camera": camera}, 200 if healthy else 503)

    @api.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


def _page(api: APIRouter, _: Service) -> None:
    async def page(request: Request) -> Response:
        name = PAGE[request.scope["path"]]
        return Response(files(__package__).joinpath(name).read_bytes(), media_type=mimetypes.guess_type(name)[0])

    for path in PAGE:
        api.add_route(path, page, include_in_schema=False)


async def _events(service: Service, closing: Callable[[], bool]) -> AsyncIterator[str]:
    """It polls, so that the pipeline spends no time on readers. A reader that falls far behind skips ahead."""
    monitor, status_due = service.monitor, 0.0
    sent = monitor.last_event if monitor else 0
    while not closing():
        news: list[tuple[str, dict[str, Any]]] = []
        if perf_counter() >= status_due:
            status_due = perf_counter() + STATUS_INTERVAL
            news.append(("status", service.status()))
        for number, event in monitor.events_after(sent) if monitor else ():
            news.append(("answer", event.to_dict()) if isinstance(event, Record) else ("notice", event.to_dict()))
            sent = number
        if news:
            yield "".join(f"event: {kind}\ndata: {json.dumps(record)}\n\n" for kind, record in news)
        await asyncio.sleep(EVENT_INTERVAL)


def _read_upload(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()


def _monitor(service: Service) -> Monitor:
    if service.monitor is None:
        raise HTTPException(409, "there is no camera: this server answers uploads only")
    return service.monitor


def _latest(service: Service) -> Result:
    if result := _monitor(service).latest:
        return result
    raise HTTPException(503, "the camera gives no picture")
