"""The streams of server-sent events. They poll, so that the pipelines spend no time on readers."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from edge_cil_runtime.events import FINDINGS, Event
from edge_cil_runtime.results import Record, Result
from edge_cil_runtime.serve.monitor import Wanted
from edge_cil_runtime.serve.scenes import Scenes
from edge_cil_runtime.serve.service import Chosen, Service

TICK = 0.1  # seconds between two checks for news
STATUS_TICKS = 5


def add_event_routes(api: APIRouter, service: Service, closing: Callable[[], bool]) -> None:
    scenes = Scenes(service.monitors)

    async def ticks(status: Callable[[], object], wanted: Wanted) -> AsyncIterator[bytes]:
        """Yield the news of each tick, which may be empty. A reader that falls far behind skips ahead."""
        status_period = None
        with service.feed.reading(wanted) as waiting:
            while not closing():
                news = []
                if status_period != (status_period := monotonic() // (TICK * STATUS_TICKS)):
                    news.append(_json_event("status", status()))
                for event in [waiting.popleft() for _ in range(len(waiting))]:
                    news.append(_json_event(_kind(event), event.to_dict()))
                yield b"".join(news)
                # All streams wake together, because each wake-up interrupts the network's threads.
                await asyncio.sleep(TICK - monotonic() % TICK)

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

        return _response(ticks(status, wanted))

    @api.get("/api/overview", include_in_schema=False)
    async def overview(pictures: bool = False, camera: str | None = None) -> Response:
        """The page's stream: the state of everything, the notices, and the `pictures` of one camera or of all."""

        async def with_scenes() -> AsyncIterator[bytes]:
            sent: dict[str, bytes] = {}
            async for news in ticks(service.overview, lambda event: _kind(event) == "notice"):
                before, sent = sent, await scenes.newest(camera) if pictures else {}
                yield news + b"".join(_event("scene", one) for name, one in sent.items() if one != before.get(name))

        return _response(with_scenes())


def _response(chunks: AsyncIterator[bytes]) -> Response:
    return StreamingResponse((chunk async for chunk in chunks if chunk), media_type="text/event-stream")


def _event(kind: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _json_event(kind: str, data: object) -> bytes:
    return _event(kind, json.dumps(data).encode())


def _kind(event: Result | Event) -> str:
    return "answer" if isinstance(event, Record) else event.kind if event.kind in FINDINGS else "notice"
