"""Middleware that checks each request's caller and size, and limits how many run at once."""

import asyncio
import hmac
import ipaddress
import re
from importlib.resources import files

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge_cil_runtime.sync.peer import MAX_MESSAGE_BYTES

MIB = 2**20
UPLOAD_BYTES = {
    "/api/predict": 32 * MIB,
    "/api/predict.jpg": 32 * MIB,
    "/api/classes": 256 * MIB,
    "/api/sync/receive": MAX_MESSAGE_BYTES,
}
OTHER_BYTES = MIB
MAX_PENDING = 32  # the limit for each of uploads, other changes and event streams
SENDER_PATIENCE = 15.0  # seconds that a body may pause
PAGE = {  # these files hold no data, so they need no token
    f"/{file.name.removesuffix('index.html')}": file
    for file in files(__package__).joinpath("page").iterdir()
    if file.name.endswith((".html", ".css", ".js"))
}
HEADERS = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", b"default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._pending = {"uploads": 0, "changes": 0, "event streams": 0}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *HEADERS]
            await send(message)

        headers, queue = Headers(scope=scope), _queue(scope)
        limit = UPLOAD_BYTES[scope["path"]] if queue == "uploads" else OTHER_BYTES
        try:
            self._check_caller(scope["path"], headers)
            _check_size(int(headers.get("content-length", 0)), limit)
            if queue and self._pending[queue] >= MAX_PENDING:
                raise HTTPException(429, f"{MAX_PENDING} {queue} are under way; try again", {"Retry-After": "1"})
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await refusal(scope, receive, send_with_headers)
        if queue is None:
            return await self._app(scope, receive, send_with_headers)
        self._pending[queue] += 1
        try:
            await self._app(scope, receive if scope["method"] == "GET" else _bounded(receive, limit), send_with_headers)
        finally:
            self._pending[queue] -= 1

    def _check_caller(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "")
        # A site can point its own name at 127.0.0.1. With a token, that gains it nothing.
        if not self._token and not is_loopback(re.sub(r":\d+$", "", host)):
            raise HTTPException(403, "use localhost as the host name, or start the server with --token")
        if path in PAGE:
            return
        foreign = headers.get("origin", f"http://{host}").partition("://")[2].lower() != host.lower()
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HTTPException(403, "requests from other sites are refused")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode())
        ):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})


def _queue(scope: Scope) -> str | None:
    if scope["method"] == "GET":
        return "event streams" if scope["path"] in ("/api/events", "/api/overview") else None
    return "uploads" if scope["path"] in UPLOAD_BYTES else "changes"


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"this request may hold at most {limit // MIB} MiB")


def _bounded(receive: Receive, limit: int) -> Receive:
    """Limit a body's size, which a chunked one does not state, and how long a stalled sender keeps its slot."""
    received = 0

    async def bounded() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(receive(), SENDER_PATIENCE)
        except asyncio.TimeoutError:
            raise HTTPException(408, "the request's body stopped arriving") from None
        received += len(message.get("body", b""))
        _check_size(received, limit)
        return message

    return bounded
