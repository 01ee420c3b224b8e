"""Events as HTTP requests: in order, and each one until the receiver has taken it."""

import base64
import http.client
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import FINDINGS, Emit, Event
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.outbox import Outbox

SENT = (*FINDINGS, "camera_lost", "camera_back")
TIMEOUT = 10.0  # seconds for an answer
FIRST_RETRY, LONGEST_RETRY = 0.25, 4.0  # seconds
CLOSE_WAIT = 10.0  # the end of a run waits this long for each further event to be taken
TRY_AGAIN = (401, 403, 408, 425, 429)  # and every status from 500; these say nothing against the event itself
CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Receiver:
    """It follows no redirect and uses no proxy. Its name leaves out the path, which is often the secret."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            self._connect, self._host, self._port = CONNECTIONS[parts.scheme], parts.hostname or "", parts.port
            self._connect(self._host.encode("idna").decode(), self._port)  # it checks the host, and does not connect
            if not self._host:
                raise ValueError
        except (KeyError, ValueError, http.client.InvalidURL):
            raise EdgeCilError("the webhook's URL must be http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH]") from None
        self.name = f"the webhook at {parts.netloc.rpartition('@')[2]}"
        self._path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), "/?&=%:@+,;!$'()*")
        self._headers = {"Content-Type": "application/json", "User-Agent": "edge-cil"}
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def post(self, event_id: str, body: bytes) -> int:
        with closing(self._connect(self._host, self._port, timeout=TIMEOUT)) as connection:
            connection.request("POST", self._path, body, self._headers | {"Idempotency-Key": event_id})
            return connection.getresponse().status


class Webhook(Sink):
    def __init__(self, url: str, emit: Emit, outbox: Path | None = None) -> None:
        """The events that wait are kept in the file `outbox` for the next run."""
        self._receiver, self._emit, self._trouble = Receiver(url), emit, ""
        self._outbox = Outbox(self._receiver.name, emit, outbox)
        self._outbox.start(self._post_first, FIRST_RETRY, LONGEST_RETRY)

    def on_event(self, event: Event) -> None:
        if event.kind in SENT:
            self._outbox.put(event.to_dict())

    def close(self) -> None:
        self._outbox.flush(CLOSE_WAIT)
        self._outbox.close(self._trouble)

    def _post_first(self, events: Sequence[bytes]) -> int:
        """Return 1 if the event is done with: taken, or refused for good."""
        name = self._receiver.name
        try:
            status = self._receiver.post(json.loads(events[0]).get("event_id", ""), events[0])
            trouble = f"status {status}" if status >= 500 or status in TRY_AGAIN else ""
        except (OSError, http.client.HTTPException) as error:
            trouble = getattr(error, "strerror", None) or type(error).__name__
        before, self._trouble = self._trouble, trouble
        if trouble and not before:
            self._emit(Event("webhook_lost", f"{name}: {trouble}; trying again"))
        elif before and not trouble:
            self._emit(Event("webhook_back", f"{name} is back"))
        if not trouble and status >= 300:
            self._outbox.lose(Event("sink_failed", f"{name} refused an event with status {status}; check its URL"))
        return 0 if trouble else 1
