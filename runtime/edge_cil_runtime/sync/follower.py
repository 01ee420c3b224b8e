"""Staying in step with a hub that may be away, beside a running camera."""

import threading
from time import monotonic

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.sync.exchange import sync
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.peer import Peer
from edge_cil_runtime.teach.differences import summarise
from edge_cil_runtime.teach.report import counted

INTERVAL = 5.0  # seconds between syncs while nothing changes here
WATCH_INTERVAL = 0.5  # seconds between checks for a change here
CLOSE_WAIT = 2.0


class Follower:
    """Syncs on a thread of its own, from its creation until `close`."""

    def __init__(self, local: LocalPeer, hub: Peer, emit: Emit) -> None:
        self._local, self._hub, self._emit = local, hub, emit
        self._stop, self._problem = threading.Event(), ""
        self._thread = threading.Thread(target=self._run, name="sync", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A sync that waits for the hub is abandoned, which loses nothing."""
        self._stop.set()
        self._thread.join(CLOSE_WAIT)

    def _run(self) -> None:
        stamp, due = None, 0.0
        while not self._stop.is_set():
            if stamp != (stamp := self._local.store.stamp()) or monotonic() >= due:
                self._sync()
                due = monotonic() + INTERVAL
            self._stop.wait(WATCH_INTERVAL)

    def _sync(self) -> None:
        """Report each problem once, and its end."""
        try:
            report = sync(self._local, self._hub)
        except (EdgeCilError, OSError) as error:
            return self._report_problem(f"cannot sync, and will keep trying: {error}")
        for update, where in ((report.here, "from"), (report.there, "to")):
            if update.changes:
                self._emit(Event("synced", f"synced {where} {self._hub.name}: {summarise(update.changes)}"))
        if unusable := report.here.unusable + report.there.unusable:
            photos = counted(unusable, "photo", "photos")
            return self._report_problem(f"cannot sync {photos} with {self._hub.name}: another backbone needs them kept")
        if self._problem:
            self._problem = ""
            self._emit(Event("synced", f"in step with {self._hub.name} again"))

    def _report_problem(self, problem: str) -> None:
        if problem != self._problem and not self._stop.is_set():
            self._problem = problem
            self._emit(Event("sync_failed", problem))
