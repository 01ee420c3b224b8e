"""The models and the pipelines, as the HTTP API uses them."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request

from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.images import open_image
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.model.photos import photo_id
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.pipeline.zone import ZoneStage
from edge_cil_runtime.results import Result
from edge_cil_runtime.serve.layouts import LayoutEditor
from edge_cil_runtime.serve.monitor import EventFeed, Monitor
from edge_cil_runtime.serve.recent import ItemCollector, RecentItems
from edge_cil_runtime.serve.review import ReviewQueue
from edge_cil_runtime.sinks.base import Background
from edge_cil_runtime.teach.editor import Conflict
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

WORKERS = 2  # slow requests at a time; each may hold a decoded image, and takes processor time from the camera
REVIEW_BACKLOG = 4  # frames

Value = TypeVar("Value")


@dataclass(frozen=True)
class Target:
    """What a request is about: a zone of a camera with that zone's model, or just the model if there is no camera."""

    model: Model
    watched: tuple[Monitor, ZoneStage] | None

    @property
    def monitor(self) -> Monitor:
        return self._watched()[0]

    @property
    def zone(self) -> ZoneStage:
        return self._watched()[1]

    @property
    def zones(self) -> list[ZoneStage]:
        """All of the camera's."""
        return self.monitor.pipeline.zones if self.watched else []

    @property
    def latest(self) -> Result:
        if result := self.monitor.latest(self.zone.name):
            return result
        raise HTTPException(503, "the camera gives no picture")

    @property
    def view(self) -> View | None:
        """The part of the frame that a class remembers when it is taught from this zone."""
        return View.of(self.zone.region, self.zone.name or "") if self.watched and self.zone.region else None

    def _watched(self) -> tuple[Monitor, ZoneStage]:
        if self.watched is None:
            raise HTTPException(409, "there is no camera: this server answers uploads only")
        return self.watched


class Service:
    def __init__(self, model: Model, pipelines: Sequence[Pipeline]) -> None:
        """`model` is the one that answers when there are no pipelines."""
        self.models = list(dict.fromkeys(one for pipeline in pipelines for one in pipeline.models)) or [model]
        self.monitors = {pipeline.name: Monitor(pipeline) for pipeline in pipelines}
        self.reviews = {one: ReviewQueue(one, _review_folder(one, pipelines)) for one in self.models}
        self.layouts = {monitor: LayoutEditor(monitor) for monitor in self.monitors.values()}
        self.feed, self.items = EventFeed(sum(len(pipeline.zones) for pipeline in pipelines)), RecentItems()
        self.uploads = 0
        for pipeline in pipelines:
            pipeline.sinks += [self.monitors[pipeline.name], self.feed]
            pipeline.sinks += [Background(self.reviews[one], True, REVIEW_BACKLOG) for one in pipeline.models]
            pipeline.sinks += [ItemCollector(self.items, pipeline)]
        self._workers = asyncio.Semaphore(WORKERS)
        self._teaching_once = threading.Lock()

    def target(self, camera: str | None, zone: str | None) -> Target:
        """By default it is the first camera, and its first zone."""
        if not self.monitors and camera is None and zone is None:
            return Target(self.models[0], None)
        monitor = _named(self.monitors, camera, "camera")
        stage = _named({one.name: one for one in monitor.pipeline.zones}, zone, "zone")
        return Target(stage.model, (monitor, stage))

    async def run(self, work: Callable[[], Value]) -> Value:
        """Do slow work off the server's thread. Work that has begun is finished before the server stops."""
        async with self._workers:
            return await asyncio.to_thread(work)

    async def change(self, work: Callable[[], Value], model: Model) -> Value:
        """Run a change to a model, and load it, so that every later answer reflects it."""

        def change_and_load() -> Value:
            value = work()
            model.refresh()
            return value

        return await self.run(change_and_load)

    def teach_once(self, model: Model, name: str, photos: Sequence[NamedImage], **options: Any) -> TeachReport:
        """Teach pictures that everyone is shown, unless someone else has just given them a name."""
        with self._teaching_once:
            draft = model.editor.read()
            for id_ in (photo_id(open_image(photo.image)) for photo in photos):  # type: ignore[arg-type]
                for record in draft.log.records_of(id_).values():
                    if holder := draft.log.name_of(record.class_id or ""):
                        raise Conflict(f"this has already been taught, as {holder!r}")
            return model.teach(name, photos, **options)

    def overview(self) -> dict[str, Any]:
        """Return all that the page shows besides pictures and lists."""
        models = [
            self._describe_model(model) | {"review_kept": queue.is_kept, "review_groups": queue.group_count}
            for model, queue in self.reviews.items()
        ]
        cameras = [
            _describe_camera(monitor)
            | {"layout": self.layouts[monitor].describe()}
            | {"models": list(map(self.models.index, monitor.pipeline.models))}
            for monitor in self.monitors.values()
        ]
        return {"models": models, "cameras": cameras, "items": self.items.version}

    def _describe_model(self, model: Model) -> dict[str, Any]:
        snapshot = model.snapshot
        return {
            "model": model_name(model),
            "engine": f"{snapshot.encoder.name} {snapshot.encoder.precision}",
            "revision": snapshot.manifest.revision,
            "change": snapshot.manifest.change,
            "can_undo": bool(snapshot.manifest.past),
            "undoable": (snapshot.manifest.undoable or snapshot.manifest.change) if snapshot.manifest.past else None,
            "keep_photos": snapshot.manifest.keep_photos,
            "threshold": THRESHOLD,
            "budget_ms": model.settings.budget_ms,
            "review": self.reviews[model].version,
        }

    def status(self, target: Target) -> dict[str, Any]:
        status = self._describe_model(target.model) | {"camera": None}
        if target.watched is None:
            return status
        monitor, zone = target.watched
        own = _describe_zone(monitor, zone)
        return (
            status
            | _describe_camera(monitor)
            | {"zone": zone.name, "cameras": {name: one.camera for name, one in self.monitors.items()}}
            | {key: own[key] for key in ("region", "adaptation", "drift")}
        )

    def cameras(self) -> list[dict[str, Any]]:
        return [_describe_camera(monitor) for monitor in self.monitors.values()]


def model_name(model: Model) -> str:
    return model.store.folder.resolve().name


def _review_folder(model: Model, pipelines: Sequence[Pipeline]) -> Path | None:
    """It is named after the model's first camera, so that two runs of one model keep their queues apart."""
    first = next((pipeline for pipeline in pipelines if model in pipeline.models), None)
    return model.store.folder / first.state_file("review").relative_to(first.models[0].store.folder) if first else None


def _describe_camera(monitor: Monitor) -> dict[str, Any]:
    pipeline = monitor.pipeline
    return {
        "name": pipeline.name,
        "camera": monitor.camera,
        "source": pipeline.source.name,
        "frames": {name: pipeline.counts[name] for name in ("answered", "reused", "dropped", "missed")},
        "pace": monitor.pace.describe(pipeline.model.settings.budget_ms),
        "zones": [_describe_zone(monitor, zone) for zone in pipeline.zones],
    }


def _describe_zone(monitor: Monitor, zone: ZoneStage) -> dict[str, Any]:
    latest, totals = monitor.latest(zone.name), monitor.pipeline.totals
    return {
        "name": zone.name,
        "model": model_name(zone.model),
        "region": asdict(zone.region) if zone.region else None,
        "dwell": zone.zone.dwell,
        "items": zone.zone.items,
        "line": zone.line,
        "label": latest and latest.label,
        "confidence": latest and latest.confidence,
        "totals": totals.of(zone.name).details() if zone.name in totals.zones else None,
        "adaptation": zone.adaptation.state,
        "drift": round(zone.adaptation.drift, 3),
    }


def _named(choices: dict[Any, Value], name: str | None, kind: str) -> Value:
    if choices and name is None:
        return next(iter(choices.values()))
    if name not in choices:
        names = ", ".join(map(repr, filter(None, choices)))
        raise HTTPException(404, f"there is no {kind} {name!r}" + (f"; choose from {names}" if names else ""))
    return choices[name]


async def _target(
    request: Request,
    camera: Annotated[str | None, Query(description="A camera's name. By default it is the first.")] = None,
    zone: Annotated[str | None, Query(description="A zone's name. By default it is the camera's first.")] = None,
) -> Target:
    return request.app.state.service.target(camera, zone)


Chosen = Annotated[Target, Depends(_target)]
