"""Where answers go."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from threading import Thread
from typing import Any

from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.stream.frames import Notice, Shot

CLOSE_WAIT = 5.0  # seconds that a stalled sink may hold up the end of a live run


class Sink:
    """Called on the frame loop's thread, so it must be quick, or be wrapped in `Background`."""

    needs_pictures = True  # where no sink does, a frame's picture is let go as soon as it has been shrunk

    def __init__(self) -> None:
        self.notices: list[Notice] = []  # its own, which the loop takes away

    def answer(self, shot: Shot, prediction: Prediction) -> None:
        pass

    def notice(self, notice: Notice) -> None:
        pass

    def close(self) -> None:
        pass


class Lines(Sink):
    """A file, or - for standard output, that only ever holds whole lines."""

    needs_pictures = False

    def __init__(self, path: str, append: bool = False) -> None:
        super().__init__()
        to_file = path != "-"
        self._name = path if to_file else "standard output"
        self._stale = to_file and not append and os.path.isfile(path)  # a run that is refused leaves it as it was
        if to_file:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered: a line is out as soon as it is written, and a full disk leaves nothing to fail again at the end.
        target, mode = (path, "ab") if to_file else (sys.stdout.fileno(), "wb")
        self._file = open(target, mode, 0, closefd=to_file)  # noqa: SIM115

    def write(self, text: str) -> None:
        if self._stale:
            self._stale = False
            self._file.truncate(0)
        line, written = text.encode(errors="backslashreplace") + b"\n", 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except BrokenPipeError:
            raise
        except OSError as error:
            if written:
                with suppress(OSError):
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))
            raise EdgeCilError(f"cannot write {self._name}: {error.strerror}") from error

    def close(self) -> None:
        self._file.close()


class JsonLines(Lines):
    def answer(self, shot: Shot, prediction: Prediction) -> None:
        self.write(json.dumps(prediction.to_dict()))

    def notice(self, notice: Notice) -> None:
        self.write(json.dumps(notice))


class Background(Sink):
    """Runs a sink on its own thread. Behind a live source it drops what it cannot take, and outlives its errors."""

    def __init__(self, sink: Sink, live: bool, backlog: int, quiet: bool = False) -> None:
        """If the sink needs no pictures, the backlog can be long. A `quiet` one drops without a word."""
        super().__init__()
        self._sink, self._live, self.needs_pictures = sink, live, sink.needs_pictures
        self._calls: Queue[tuple[Callable[..., None], tuple[Any, ...]] | None] = Queue(backlog)
        self._error: Exception | None = None
        self._dropping = quiet
        self.notices = sink.notices
        self._thread = Thread(target=self._drain, name=type(sink).__name__, daemon=True)
        self._thread.start()

    def answer(self, shot: Shot, prediction: Prediction) -> None:
        self._offer(self._sink.answer, shot if self.needs_pictures else None, prediction)

    def notice(self, notice: Notice) -> None:
        self._offer(self._sink.notice, notice)

    def close(self) -> None:
        wait = CLOSE_WAIT if self._live else None
        with suppress(Full):
            self._calls.put(None, timeout=wait)
            self._thread.join(wait)
        if self._error:
            raise self._error

    def _offer(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._error and (not self._live or isinstance(self._error, BrokenPipeError)):
            raise self._error
        try:
            self._calls.put((call, arguments), block=not self._live)
        except Full:
            if not self._dropping:
                self._dropping = True
                self.notices.append(
                    {"event": "sink_behind", "message": f"{self._thread.name} is behind, and drops frames"}
                )

    def _drain(self) -> None:
        while item := self._calls.get():
            self._guarded(item[0], *item[1])
        self._guarded(self._sink.close)

    def _guarded(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:  # raised on the loop's thread, at the latest when it closes this sink
            if not self._error and self._live:
                self.notices.append({"event": "sink_failed", "message": str(error)})
            self._error = error
