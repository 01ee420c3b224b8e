"""A model and, if there is one, its pipeline, as the HTTP API uses them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.pipeline.regions import keep_region
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.serve.review import ReviewQueue
from edge_cil_runtime.sinks.base import Background
from edge_cil_runtime.sources.frames import Region

log = logging.getLogger("edge_cil")

AT_ONCE = 2  # requests that are worked on; each may hold a decoded image, and takes processor time from the camera

Value = TypeVar("Value")


class Service:
    def __init__(self, model: Model, pipeline: Pipeline | None) -> None:
        self.model, self.review = model, ReviewQueue(model)
        self.monitor = Monitor(pipeline) if pipeline else None
        self.uploads = 0
        if pipeline and self.monitor:
            pipeline.sinks += [self.monitor, Background(self.review, live=True, backlog=4)]
        self._places = asyncio.Semaphore(AT_ONCE)

    async def run(self, work: Callable[[], Value]) -> Value:
        """Do slow work off the server's thread. Work that has begun is finished before the server stops."""
        async with self._places:
            return await asyncio.to_thread(work)

    async def change(self, work: Callable[[], Value]) -> Value:
        """Run a change to the model, and load it, so that every later answer reflects it."""

        def change_and_load() -> Value:
            value = work()
            self.model.refresh()
            return value

        return await self.run(change_and_load)

    async def set_region(self, pipeline: Pipeline, region: Region | None) -> None:
        pipeline.zones[0].region = region
        try:
            await self.run(lambda: keep_region(self.model.store, pipeline.source, pipeline.region))
        except EdgeCilError as error:
            log.warning("the region lasts only until this run ends: %s", error)

    def status(self) -> dict[str, Any]:
        snapshot = self.model.snapshot
        status = {
            "model": self.model.store.folder.resolve().name,
            "engine": f"{snapshot.encoder.name} {snapshot.encoder.precision}",
            "revision": snapshot.manifest.revision,
            "change": snapshot.manifest.change,
            "can_undo": bool(snapshot.manifest.past),
            "undoable": (snapshot.manifest.undoable or snapshot.manifest.change) if snapshot.manifest.past else None,
            "keep_photos": snapshot.manifest.keep_photos,
            "threshold": THRESHOLD,
            "budget_ms": self.model.settings.budget_ms,
            "review": self.review.version,
            "camera": None,
        }
        if self.monitor is None:
            return status
        pipeline = self.monitor.pipeline
        return status | {
            "camera": self.monitor.camera,
            "source": pipeline.source.name,
            "region": asdict(pipeline.region) if pipeline.region else None,
            "adaptation": pipeline.adaptation.state,
            "drift": round(pipeline.adaptation.drift, 3),
            "frames": {name: pipeline.counts[name] for name in ("answered", "reused", "dropped", "missed")},
        }
