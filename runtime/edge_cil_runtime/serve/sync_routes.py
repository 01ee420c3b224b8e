"""The HTTP routes through which another device syncs with this one."""

import tempfile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.serve.service import Service
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.peer import FetchRequest, InventoryRequest
from edge_cil_runtime.teach.packs import Pack


def add_sync_routes(api: APIRouter, service: Service) -> None:
    """They serve the first model."""
    model = service.models[0]
    peer = LocalPeer(model.editor)

    @api.get("/api/sync/state", include_in_schema=False)
    async def state() -> Response:
        return Response((await service.run(peer.state)).to_json(), media_type="application/json")

    @api.post("/api/sync/inventory", include_in_schema=False)
    async def inventory(body: InventoryRequest) -> Response:
        return Response(await service.run(lambda: peer.inventory(body).to_json()), media_type="application/json")

    @api.post("/api/sync/fetch", include_in_schema=False)
    async def fetch(body: FetchRequest) -> Response:
        return Response(await service.run(lambda: peer.fetch(body).to_bytes()), media_type="application/octet-stream")

    @api.post("/api/sync/receive", status_code=204, include_in_schema=False)
    async def receive(request: Request, sender: Annotated[str, Query(max_length=100)], continued: bool) -> None:
        # Many devices may send at once, so a body waits on disk for its turn.
        with tempfile.SpooledTemporaryFile(2**20) as file:
            async for chunk in request.stream():
                file.write(chunk)
            file.seek(0)
            await service.change(
                lambda: peer.receive(Pack.from_bytes(file.read(), "the request"), as_text(sender), continued), model
            )
