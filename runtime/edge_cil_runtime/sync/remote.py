"""A running device as the other side of a sync. Nothing that it sends is trusted."""

import http.client
import json
import re
from contextlib import closing, suppress
from typing import TypeVar
from urllib.parse import parse_qs, urlencode, urlsplit

from pydantic import ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.records import Strict, as_text
from edge_cil_runtime.model.store import check_format
from edge_cil_runtime.sync.peer import BAD_ADDRESS, MAX_MESSAGE_BYTES, FetchRequest, Inventory, InventoryRequest, State
from edge_cil_runtime.teach.packs import Pack

CONNECT_TIMEOUT = 5  # seconds
ANSWER_TIMEOUT = 60
RECEIVE_TIMEOUT = 900  # a device with another backbone embeds the photos before it answers
CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}

Message = TypeVar("Message", bound=Strict)


class RemotePeer:
    """It follows no redirect and uses no proxy, so the token goes only to the address that was given."""

    def __init__(self, url: str, token: str | None = None) -> None:
        """A token in the URL, as in the link that `run --web` prints, takes precedence over `token`."""
        try:
            parts = urlsplit(url)
            self._host, self._port, self._path = parts.hostname or "", parts.port, parts.path.rstrip("/")
        except ValueError as error:
            raise EdgeCilError(f"the address to sync with is not valid: {error}") from error
        if parts.scheme not in CONNECTIONS or not self._host or parts.username is not None or parts.query:
            raise EdgeCilError(BAD_ADDRESS)
        self._connect, self.name = CONNECTIONS[parts.scheme], f"{parts.scheme}://{parts.netloc}{self._path}"
        self._token = parse_qs(parts.fragment).get("token", [token])[0]
        if self._token and not (isinstance(self._token, str) and re.fullmatch("[!-~]+", self._token)):
            raise EdgeCilError("a token must be ASCII characters, with no spaces")

    def state(self) -> State:
        content = self._request("state")
        with suppress(ValueError, KeyError, TypeError, RecursionError):  # parsing it below reports those
            check_format(self.name, json.loads(content)["format"])
        return self._parse(State, content)

    def inventory(self, request: InventoryRequest) -> Inventory:
        return self._parse(Inventory, self._request("inventory", request.to_json()))

    def fetch(self, request: FetchRequest) -> Pack:
        return Pack.from_bytes(self._request("fetch", request.to_json()), f"the answer of {self.name}")

    def receive(self, pack: Pack, sender: str, continued: bool) -> None:
        query = urlencode({"sender": sender, "continued": continued})
        self._request(f"receive?{query}", pack.to_bytes(), "application/octet-stream", RECEIVE_TIMEOUT)

    def _parse(self, kind: type[Message], content: bytes) -> Message:
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            cause = as_text(error.errors()[0]["msg"])
            raise EdgeCilError(f"{self.name} does not answer as an edge-cil device does: {cause}") from error

    def _request(
        self, route: str, body: bytes | None = None, kind: str = "application/json", timeout: float = ANSWER_TIMEOUT
    ) -> bytes:
        headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {self._token}"} if self._token else {})
        try:
            with closing(self._connect(self._host, self._port, timeout=CONNECT_TIMEOUT)) as connection:
                connection.connect()
                connection.sock.settimeout(timeout)
                connection.request("GET" if body is None else "POST", f"{self._path}/api/sync/{route}", body, headers)
                response = connection.getresponse()
                content = response.read(MAX_MESSAGE_BYTES + 1)
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = as_text(getattr(error, "strerror", None) or str(error))
            raise EdgeCilError(f"cannot reach {self.name}: {cause}") from error
        if len(content) > MAX_MESSAGE_BYTES:
            raise EdgeCilError(f"{self.name} answered with more than {MAX_MESSAGE_BYTES // 2**20} MiB")
        if response.status not in (200, 204):
            raise EdgeCilError(f"{self.name} {_refusal(response.status, content)}")
        return content


def _refusal(status: int, content: bytes) -> str:
    if status == 401:
        return "wants its token; set EDGE_CIL_TOKEN to it, or end the address with /#token=TOKEN"
    if status == 404:
        return "has no sync; it is not an edge-cil device, or needs a newer release"
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return f"refused the sync: {as_text(json.loads(content)['detail'][:200])}"
    return f"answered with HTTP status {status}"
