"""The records that a receiver has not taken yet. They go out in order, and each one at least once."""

import json
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.model.files import write_atomically

log = logging.getLogger("edge_cil")

MAX_QUEUED = 10_000  # records kept for a receiver that is away
BATCH = 20  # records that are offered at a time
SAVE_INTERVAL = 0.5  # seconds between updates of the file

# It gets the oldest records as JSON, and returns how many of them it is done with. After 0 it gets them again later.
Deliver = Callable[[Sequence[bytes]], int]


class Outbox:
    """It delivers on a thread of its own, so a receiver that is slow or away never holds up a frame."""

    def __init__(self, receiver: str, emit: Emit, path: Path | None = None) -> None:
        """The records that wait are also kept in the file `path`, and those of an earlier run are sent first."""
        self._receiver, self._emit, self._file = receiver, emit, path and _File(path)
        self._waiting = deque(self._file.read() if self._file else ())
        self._delivered = self._lost = 0
        self._reported: set[str] = set()
        self._changed, self._saving, self._closed = threading.Condition(), threading.Lock(), threading.Event()

    def start(self, deliver: Deliver, first_retry: float, longest_retry: float) -> None:
        """The seconds between failed deliveries double from the first to the longest."""
        arguments = deliver, first_retry, longest_retry
        threading.Thread(target=self._keep_delivering, args=arguments, name="delivery", daemon=True).start()
        if self._file:
            threading.Thread(target=self._keep_saving, name="outbox", daemon=True).start()

    def put(self, record: Mapping[str, Any]) -> None:
        with self._changed:
            if len(self._waiting) < MAX_QUEUED:
                self._waiting.append(json.dumps(record).encode())
                return self._changed.notify_all()
        self.lose(Event("sink_behind", f"{self._receiver} is {MAX_QUEUED} events behind; more are dropped"))

    def lose(self, notice: Event) -> None:
        """Count a record that will never arrive. Each kind of loss is reported once, and again in a new backlog."""
        with self._changed:
            self._lost += 1
            is_first = notice.kind not in self._reported
            self._reported.add(notice.kind)
        if is_first:
            self._emit(notice)

    def flush(self, patience: float) -> None:
        """Wait while the receiver takes something every `patience` seconds."""
        with self._changed:
            while self._waiting:
                before = self._delivered
                if not self._changed.wait_for(lambda: self._delivered > before, patience):  # noqa: B023
                    return

    def close(self, trouble: str = "") -> None:
        """Save what still waits. If any record was lost, raise an error that gives `trouble` as the cause."""
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        saved, unsent = self._save(), len(self._waiting)
        if saved and unsent:
            log.warning("%s did not take %d of the events; the next run sends them", self._receiver, unsent)
        if lost := self._lost + (0 if saved else unsent):
            cause = f" ({trouble})" if trouble else ""
            raise EdgeCilError(f"{self._receiver} did not take {lost} of the events{cause}")

    def _keep_delivering(self, deliver: Deliver, first_retry: float, longest_retry: float) -> None:
        retry = first_retry
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed.is_set())
                oldest = list(islice(self._waiting, BATCH))
            if self._closed.is_set():
                return
            done = deliver(oldest)
            with self._changed:
                for _ in range(done):
                    self._waiting.popleft()
                self._delivered += done
                if not self._waiting:
                    self._reported.discard("sink_behind")
                self._changed.notify_all()
            self._closed.wait(0 if done else retry)
            retry = first_retry if done else min(2 * retry, longest_retry)

    def _keep_saving(self) -> None:
        """This has its own thread, because a delivery may hang. A receiver that keeps up causes almost no writes."""
        while not self._closed.wait(SAVE_INTERVAL):
            self._save()

    def _save(self) -> bool:
        with self._saving:
            with self._changed:
                waiting = list(self._waiting)
            return bool(self._file and self._file.save(waiting))


class _File:
    """It holds a line for each record. While the receiver is away, lines are only appended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: list[bytes] | None = None  # None while the file's content is not known

    def read(self) -> list[bytes]:
        content, records = self._path.read_bytes() if self._path.exists() else b"", []
        for line in content.splitlines():
            with suppress(ValueError):  # a power cut may have torn the last line
                records += [line] if isinstance(json.loads(line), dict) else []
        self._saved = records if _lines(records) == content else None
        return records

    def save(self, waiting: list[bytes]) -> bool:
        """Make the file hold these records, and return whether it does. After a failure, call this again."""
        if waiting == self._saved:
            return True
        saved, self._saved = self._saved, None
        with suppress(OSError, EdgeCilError):
            if not waiting:
                self._path.unlink(missing_ok=True)
            elif saved and waiting[: len(saved)] == saved:
                with self._path.open("ab") as file:
                    file.write(_lines(waiting[len(saved) :]))
                    file.flush()
                    os.fsync(file.fileno())
            else:
                write_atomically(self._path, _lines(waiting))
            self._saved = waiting
        return self._saved is not None


def _lines(records: Sequence[bytes]) -> bytes:
    return b"".join(record + b"\n" for record in records)
