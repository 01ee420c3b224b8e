"""A camera that may be away when a run starts."""

import threading
from collections.abc import Iterator
from pathlib import PurePosixPath

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.sources.background import read_in_background
from edge_cil_runtime.sources.cameras import camera_identity, is_camera
from edge_cil_runtime.sources.frames import Frame, Source, keyed_without_password
from edge_cil_runtime.sources.network import FILE_SCHEMES
from edge_cil_runtime.sources.opening import open_source
from edge_cil_runtime.sources.redaction import fingerprint, redact

RETRY_SECONDS = 1.0
RECORDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")


def is_live(text: str) -> bool:
    """Tell from its name alone whether a source is a camera."""
    scheme, separator, rest = text.lower().partition("://")
    is_recording = scheme in FILE_SCHEMES and PurePosixPath(rest.partition("?")[0]).suffix in RECORDINGS
    return is_camera(text) or (bool(separator) and not is_recording)


def patient_camera(text: str, fps: float) -> Source:
    """Return at once. The camera is opened when it is read, and counts as lost until that succeeds."""
    name, identity = camera_identity(text) if is_camera(text) else (redact(text), fingerprint(text))

    def attempts(stop: threading.Event) -> Iterator[Source | Event]:
        lost = False
        while not stop.wait(RETRY_SECONDS if lost else 0):
            try:
                source = open_source(text, fps)
            except EdgeCilError as error:
                if not lost:
                    lost = True
                    yield Event("camera_lost", f"{error}; trying again")
            else:
                if lost:
                    yield Event("camera_back", f"camera {name} is back")
                yield source
                return

    def read(stop: threading.Event) -> Iterator[Frame | Event]:
        for outcome in read_in_background(attempts(stop), stop):
            yield from outcome.read(stop) if isinstance(outcome, Source) else [outcome]

    return keyed_without_password(Source(name, "camera", fps, read, identity=identity), text)
