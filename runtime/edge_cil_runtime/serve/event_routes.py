"""The streams of server-sent events. They poll, so that the pipelines spend no time on readers."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from time import perf_counter
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from edge_cil_runtime.events import FINDINGS, Event
from edge_cil_runtime.results import Record, Result
from edge_cil_runtime.serve.service import Chosen, Service

EVENT_INTERVAL, STATUS_INTERVAL = 0.1, 0.5  # seconds


def add_event_routes(api: APIRouter, service: Service, closing: Callable[[], bool]) -> None:
    async def stream(
        status: Callable[[], dict[str, Any]], wanted: Callable[[Result | Event], bool], interval: float
    ) -> AsyncIterator[str]:
        """A reader that falls far behind skips ahead."""
        sent, status_due = service.log.last, 0.0
        while not closing():
            news: list[tuple[str, dict[str, Any]]] = []
            if perf_counter() >= status_due:
                status_due = perf_counter() + STATUS_INTERVAL
                news.append(("status", status()))
            for number, event in service.log.after(sent):
                if wanted(event):
                    news.append((_kind(event), event.to_dict()))
                sent = number
            if news:
                yield "".join(f"event: {kind}\ndata: {json.dumps(record)}\n\n" for kind, record in news)
            await asyncio.sleep(interval)

    @api.get("/api/events", response_class=StreamingResponse)
    async def events(_: Chosen, camera: str | None = None, zone: str | None = None) -> Response:
        """Server-sent events: each `answer`, `state`, `item`, `totals` and `notice`, and the `status` twice a second.

        `camera` and `zone` leave out the events of the others.
        """

        def status() -> dict[str, Any]:
            names = {one.name for one in service.target(camera, None).zones}  # the zone may have been removed
            return service.status(service.target(camera, zone if zone in names else None))

        def wanted(event: Result | Event) -> bool:
            return camera in (None, event.camera) and zone in (None, event.zone or zone)

        return StreamingResponse(stream(status, wanted, EVENT_INTERVAL), media_type="text/event-stream")

    @api.get("/api/overview", include_in_schema=False)
    async def overview() -> Response:
        """The page's stream: the state of all cameras and models, and the notices."""
        news = stream(service.overview, lambda event: _kind(event) == "notice", STATUS_INTERVAL)
        return StreamingResponse(news, media_type="text/event-stream")


def _kind(event: Result | Event) -> str:
    return "answer" if isinstance(event, Record) else event.kind if event.kind in FINDINGS else "notice"
