"""Results as lines of text, in a file or on standard output."""

import json
import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.sinks.base import Sink


class Lines(Sink):
    """A file, or "-" for standard output, that only ever holds whole lines."""

    def __init__(self, path: str, append: bool = False) -> None:
        to_file = path != "-"
        self._name = path if to_file else "standard output"
        # Old content goes only at the first write, so that a run that is refused leaves it as it was.
        self._has_old_content = to_file and not append and os.path.isfile(path)
        if to_file:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a line is out as soon as it is written, and a full disk does not fail again at the end.
        target, mode = (path, "ab") if to_file else (sys.stdout.fileno(), "wb")
        self._file = open(target, mode, 0, closefd=to_file)  # noqa: SIM115

    def write(self, text: str) -> None:
        if self._has_old_content:
            self._has_old_content = False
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
    """In a file that has old records, events wait for the first result, because the run may still be refused."""

    def __init__(self, path: str, append: bool = False) -> None:
        super().__init__(path, append)
        has_records = path != "-" and os.path.getsize(path) > 0
        self._early_events: list[Event] | None = [] if has_records else None

    def on_result(self, result: Result) -> None:
        self._write_early_events()
        self.write(json.dumps(result.to_dict()))

    def on_event(self, event: Event) -> None:
        if event.kind == "camera_lost":  # no result may come for a long time
            self._write_early_events()
        if self._early_events is None:
            self.write(json.dumps(event.to_dict()))
        else:
            self._early_events.append(event)

    def _write_early_events(self) -> None:
        """After a failure, those that are left still wait."""
        while self._early_events:
            self.write(json.dumps(self._early_events[0].to_dict()))
            del self._early_events[0]
        self._early_events = None


class Labels(Lines):
    """Each photo's label, or a video's items and changes of label, on standard output."""

    def __init__(self, photos: bool, name_camera: bool = False) -> None:
        super().__init__("-")
        self._photos, self._name_camera = photos, name_camera
        self._labels: dict[str | None, tuple[str | None, bool | None]] = {}  # by zone, with the verdict
        self._print = print if sys.stdout.isatty() else self.write  # on a terminal, print goes above the status line

    def on_result(self, result: Result) -> None:
        if not result.totals and (self._photos or (result.label, result.defect) != self._labels.get(result.zone)):
            self._line(result.source if self._photos else f"{result.time:.2f} s", result, _describe(result))
        self._labels[result.zone] = result.label, result.defect

    def on_event(self, event: Event) -> None:
        if isinstance(event, ItemEvent):
            confidence = event.label and f"{event.confidence:.0%}"
            self._line(
                f"{event.ended:.2f} s",
                event,
                f"#{event.id}",
                event.message,
                confidence,
                event.direction,
                event.inspected.describe(),
            )
        elif event.kind == "totals":
            self._line("totals", event, event.message)

    def _line(self, when: str, where: Result | Event, *what: str | None) -> None:
        self._print("\t".join(filter(None, (when, where.camera if self._name_camera else None, where.zone, *what))))


def _describe(result: Result) -> str:
    if result.objects is None:
        return result.describe()
    counts = Counter(one.label or "unknown" for one in result.objects)
    return ", ".join(f"{label} {count}" for label, count in sorted(counts.items())) or "no objects"
