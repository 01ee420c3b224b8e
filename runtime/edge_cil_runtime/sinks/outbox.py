"""A file that keeps the events that a receiver has not taken yet, so that the next run can send them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import write_atomically

Message = tuple[str, bytes]  # an event's id, and its JSON


class Outbox:
    """It holds a line for each event. While the receiver is away, lines are only appended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved: Sequence[Message] | None = None  # None while the file's content is not known

    def read(self) -> list[Message]:
        messages = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # a power cut may have torn the last line
                messages.append((json.loads(line)["event_id"], line))
        return messages

    def save(self, waiting: Sequence[Message]) -> bool:
        """Make the file hold these messages, and return whether it does. After a failure, call this again."""
        if waiting == self._saved:
            return True
        saved, self._saved = self._saved, None
        with suppress(OSError, EdgeCilError):
            if not waiting:
                self.path.unlink(missing_ok=True)
            elif saved and waiting[0] == saved[0]:
                with self.path.open("ab") as file:
                    file.write(_lines(waiting[len(saved) :]))
            else:
                write_atomically(self.path, _lines(waiting))
            self._saved = waiting
        return self._saved is not None


def _lines(messages: Sequence[Message]) -> bytes:
    return b"".join(body + b"\n" for _, body in messages)
