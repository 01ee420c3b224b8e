"""The HTTP API: its errors, the routes that answer images, and the page's files."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response, UploadFile
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import HTTPException, RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from edge_cil_runtime.drawing import draw_inspection, draw_objects
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.inspection.verdict import heat_map
from edge_cil_runtime.results import Record, Result
from edge_cil_runtime.serve.bodies import Json
from edge_cil_runtime.serve.camera_routes import add_camera_routes, add_picture_routes
from edge_cil_runtime.serve.class_routes import add_class_routes
from edge_cil_runtime.serve.event_routes import add_event_routes
from edge_cil_runtime.serve.guard import PAGE
from edge_cil_runtime.serve.item_routes import add_item_routes
from edge_cil_runtime.serve.metrics import Metrics
from edge_cil_runtime.serve.photo_routes import add_photo_routes
from edge_cil_runtime.serve.pictures import LARGE_SIDE, encode_preview, shrunk
from edge_cil_runtime.serve.review_routes import add_review_routes
from edge_cil_runtime.serve.service import Chosen, Service
from edge_cil_runtime.serve.sync_routes import add_sync_routes
from edge_cil_runtime.teach.editor import Conflict

HEAT_MAP_SIDE = 64
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}

WithHeatMap = Annotated[bool, Query(description="Add `heat_map`: rows of anomaly scores, or null if there is none.")]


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
    for add_routes in (
        _answering,
        add_class_routes,
        add_photo_routes,
        add_sync_routes,
        add_item_routes,
        add_review_routes,
        add_picture_routes,
        add_camera_routes,
        _health,
        _page,
    ):
        add_routes(app.router, service)
    add_event_routes(app.router, service, closing)

    @app.exception_handler(EdgeCilError)
    async def refuse(_: Request, error: EdgeCilError) -> Response:
        status = 409 if isinstance(error, Conflict) else 507 if isinstance(error.__cause__, OSError) else 400
        return Json({"detail": str(error)}, status)

    @app.exception_handler(HTTPException)
    async def missing(request: Request, error: HTTPException) -> Response:
        """What the page lists can be gone by the time that it is loaded, and a browser logs each 404 as an error."""
        if error.status_code == 404 and "missing_ok" in request.query_params:
            return Response(status_code=204)
        return await http_exception_handler(request, error)

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        return Json({"detail": "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())}, 422)

    return app


def _answering(api: APIRouter, service: Service) -> None:
    @api.post("/api/predict", response_model=Record)
    async def predict(on: Chosen, image: UploadFile, heat_map: WithHeatMap = False) -> Response:
        """Classify an image: the record of `predict --json`."""
        result = await service.run(lambda: on.model.predict(image.file.read(), image.filename))
        service.uploads += 1
        return _record(result, heat_map)

    @api.post("/api/predict.jpg", response_class=Response)
    async def predict_and_draw(on: Chosen, image: UploadFile) -> Response:
        """Classify an image, and return it with its objects, heat map and defects drawn on."""

        def draw() -> bytes:
            whole = open_image(image.file.read(), name=image.filename)
            result, drawn = on.model.predict(whole, image.filename), shrunk(whole, LARGE_SIDE)
            draw_inspection(drawn, result.verdicts)
            draw_objects(drawn, result.objects or (), (drawn.width / whole.width, drawn.height / whole.height))
            return encode_preview(drawn)

        jpeg = await service.run(draw)
        service.uploads += 1
        return Response(jpeg, media_type="image/jpeg")

    @api.post("/api/trigger", response_model=Record)
    async def trigger(on: Chosen, heat_map: WithHeatMap = False) -> Response:
        """Classify the first frame captured after this request, with no reuse and no smoothing."""
        on.monitor.require_latest()
        return _record(await on.monitor.within_a_frame(on.monitor.trigger(on.zone.name)), heat_map)


def _record(result: Result, with_heat_map: bool) -> Response:
    return Json(result.to_dict() | ({"heat_map": _heat_rows(result)} if with_heat_map else {}))


def _heat_rows(result: Result) -> list[list[float]] | None:
    if not result.verdicts:
        return None
    size = result.verdicts[0].source_size
    width, height = (max(1, round(HEAT_MAP_SIDE * side / max(size))) for side in size)
    return heat_map(result.verdicts, (width, height)).astype(float).round(2).tolist()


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
        file = PAGE[request.scope["path"]]
        return Response(file.read_bytes(), media_type=MEDIA_TYPES[file.name.rpartition(".")[2]])

    for path in PAGE:
        api.add_route(path, page, include_in_schema=False)
