"""`doctor`: checks the installation, and tests a model on each backend."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check. A note concerns only some uses; only "fail" makes the command fail."""

    status: Literal["ok", "note", "fail"]
    subject: str
    detail: str  # what was found, and for a note or a failure, how to fix it
