"""`doctor`: checks the installation, and proves a model on each backend."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A note is something that only some uses need. Only a failure makes the command fail."""

    status: Literal["ok", "note", "fail"]
    subject: str
    detail: str  # what was found, and for a note or a failure, the cure
