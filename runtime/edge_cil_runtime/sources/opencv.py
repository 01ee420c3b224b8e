"""OpenCV, imported only when a camera or a video needs it."""

import os
from functools import cache
from typing import Any

from edge_cil_runtime.errors import EdgeCilError, require


@cache
def opencv() -> Any:
    # Its own messages repeat ours less clearly, and quote URLs with their passwords.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", "rtsp_transport;tcp")
    cv2 = require("cv2", "camera")
    cv2.setNumThreads(1)  # its pool would spin on the engine's cores
    return cv2


def frame_pixels(capture: Any) -> float:
    return capture.get(opencv().CAP_PROP_FRAME_WIDTH) * capture.get(opencv().CAP_PROP_FRAME_HEIGHT)


def file_name(path: str | os.PathLike[str]) -> str:
    """Absolute, so that a colon in it names no protocol; and in UTF-8, as OpenCV crashes on anything else."""
    try:
        return os.fsencode(os.path.abspath(path)).decode()
    except UnicodeDecodeError as error:
        raise EdgeCilError(f"the path of the video {path} is not UTF-8; rename it") from error
