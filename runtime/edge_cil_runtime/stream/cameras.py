"""Opening a live source, by whichever kind of name it has."""

from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.stream.opencv import opencv
from edge_cil_runtime.stream.redaction import redact

TIMEOUT_MS = 3000


def is_live(source: str) -> bool:
    return source.isdecimal() or source.startswith("/dev/") or "://" in source


def open_camera(source: str) -> Any:
    """An opened `cv2.VideoCapture`."""
    cv2 = opencv()
    if "://" in source:
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
        capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, timeouts)
    else:
        capture = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    if not capture.isOpened():
        raise EdgeCilError(f"cannot open camera {redact(source)}; is it connected, and free?")
    return capture
