"""A model and perhaps its stream, as the API sees them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, TypeVar

from edge_cil_runtime.classify.unknowns import THRESHOLD
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.serve.review import ReviewQueue
from edge_cil_runtime.stream.frames import Region
from edge_cil_runtime.stream.loop import Stream
from edge_cil_runtime.stream.regions import keep_region
from edge_cil_runtime.stream.sinks import Background

log = logging.getLogger("edge_cil")

Result = TypeVar("Result")


class Device:
    def __init__(self, model: Model, stream: Stream | None) -> None:
        self.model, self.review = model, ReviewQueue(model)
        self.monitor = Monitor(stream) if stream else None
        self.uploads = 0
        if stream and self.monitor:
            stream.sinks += [self.monitor, Background(self.review, live=True, backlog=4, quiet=True)]
        self._backend = model.warm_up(bool(stream and stream.parallel)).backend
        # One thread, so that a frame never waits for more than one pass of others' work.
        self._worker = ThreadPoolExecutor(1, "requests")

    async def in_turn(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._worker.submit(work))

    async def change(self, work: Callable[[], Result]) -> Result:
        """Every answer after this one knows of the change."""

        def changed() -> Result:
            result = work()
            self.model.refresh()
            return result

        return await self.in_turn(changed)

    async def look_at(self, stream: Stream, region: Region | None) -> None:
        stream.look_at(region)
        try:
            await self.in_turn(lambda: keep_region(self.model.store, stream.source, region))
        except EdgeCilError as error:
            log.warning("the region lasts only until this run ends: %s", error)

    def status(self) -> dict[str, Any]:
        manifest = self.model.classifier.manifest
        status = {
            "model": self.model.store.folder.resolve().name,
            "engine": f"{self._backend.name} {self._backend.precision}",
            "revision": manifest.revision,
            "change": manifest.change,
            "can_undo": bool(manifest.past),
            "threshold": THRESHOLD,
            "budget_ms": self.model.settings.budget_ms,
            "review": self.review.version,
            "camera": None,
        }
        if self.monitor is None:
            return status
        stream = self.monitor.stream
        return status | {
            "camera": self.monitor.camera,
            "source": stream.source.name,
            "region": asdict(stream.region) if stream.region else None,
            "adaptation": stream.adaptation.state,
            "drift": round(stream.adaptation.drift, 3),
            "frames": {name: stream.counts[name] for name in ("answered", "reused", "dropped", "missed")},
        }

    def close(self) -> None:
        """A change that has begun is finished first."""
        self._worker.shutdown(cancel_futures=True)
