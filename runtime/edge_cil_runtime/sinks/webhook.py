"""Events as HTTP requests: in order, and each one until the receiver has taken it."""

import base64
import http.client
import json
import logging
import threading
from collections import deque
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import FINDINGS, Emit, Event
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.outbox import Message, Outbox

log = logging.getLogger("edge_cil")

SENT = (*FINDINGS, "camera_lost", "camera_back")
MAX_QUEUED = 10_000  # events kept for a receiver that is away
TIMEOUT = 10.0  # seconds for an answer
FIRST_RETRY, LONGEST_RETRY = 0.25, 4.0  # seconds
CLOSE_WAIT = 10.0  # the end of a run waits this long for each further event to be taken
SAVE_INTERVAL = 0.5  # seconds between updates of the outbox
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
    """Posts on a thread of its own, so a receiver that is slow or away never holds up a frame."""

    def __init__(self, url: str, emit: Emit, outbox: Path | None = None) -> None:
        """The events that wait are also kept in the file `outbox`, and those of an earlier run are sent first."""
        self._receiver, self._emit, self._outbox = Receiver(url), emit, outbox and Outbox(outbox)
        self._waiting: deque[Message] = deque(self._outbox.read() if self._outbox else ())  # the first is being sent
        self._changed, self._saving = threading.Condition(), threading.Lock()
        self._closed, self._lost, self._trouble = False, 0, ""
        threading.Thread(target=self._run, name="webhook", daemon=True).start()
        if outbox:
            threading.Thread(target=self._keep_saving, name="outbox", daemon=True).start()

    def on_event(self, event: Event) -> None:
        if event.kind not in SENT:
            return
        with self._changed:
            if len(self._waiting) < MAX_QUEUED:
                self._waiting.append((event.event_id, json.dumps(event.to_dict()).encode()))
                return self._changed.notify_all()
        self._lose(Event("sink_behind", f"{self._receiver.name} is {MAX_QUEUED} events behind; more are dropped"))

    def close(self) -> None:
        with self._changed:
            while self._waiting and self._changed.wait(CLOSE_WAIT):
                pass
            self._closed = True
            self._changed.notify_all()
        saved, unsent = self._save(), len(self._waiting)
        if saved and unsent:
            log.warning("%s did not take %d of the events; the next run sends them", self._receiver.name, unsent)
        if lost := self._lost + (0 if saved else unsent):
            cause = f" ({self._trouble})" if self._trouble else ""
            raise EdgeCilError(f"{self._receiver.name} did not take {lost} of the events{cause}")

    def _save(self) -> bool:
        with self._saving:
            with self._changed:
                waiting = list(self._waiting)
            return bool(self._outbox and self._outbox.save(waiting))

    def _keep_saving(self) -> None:
        """This has its own thread, because a post may hang. A receiver that keeps up causes almost no writes."""
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, SAVE_INTERVAL):
                    return
            self._save()

    def _run(self) -> None:
        retry = FIRST_RETRY
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                first = self._waiting[0]
            done = self._send(*first)
            with self._changed:
                if done:
                    self._waiting.popleft()
                    self._changed.notify_all()
                else:
                    self._changed.wait_for(lambda: self._closed, retry)
            retry = FIRST_RETRY if done else min(2 * retry, LONGEST_RETRY)

    def _send(self, event_id: str, body: bytes) -> bool:
        """Return whether the event is done with: taken, or refused for good."""
        name = self._receiver.name
        try:
            status = self._receiver.post(event_id, body)
            trouble = f"status {status}" if status >= 500 or status in TRY_AGAIN else ""
        except (OSError, http.client.HTTPException) as error:
            trouble = getattr(error, "strerror", None) or type(error).__name__
        before, self._trouble = self._trouble, trouble
        if trouble and not before:
            self._emit(Event("webhook_lost", f"{name}: {trouble}; trying again"))
        elif before and not trouble:
            self._emit(Event("webhook_back", f"{name} is back"))
        if not trouble and status >= 300:
            self._lose(Event("sink_failed", f"{name} refused an event with status {status}; check its URL"))
        return not trouble

    def _lose(self, notice: Event) -> None:
        self._lost += 1
        if self._lost == 1:
            self._emit(notice)
