"""OpenCV, imported only when a camera or a video needs it."""

import os
from functools import cache
from typing import Any

from edge_cil_runtime.errors import require


@cache
def opencv() -> Any:
    # Its own messages repeat ours less clearly, and quote URLs with their passwords.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", "rtsp_transport;tcp")
    cv2 = require("cv2", "camera")
    cv2.setNumThreads(1)  # its pool would spin on the engine's cores
    return cv2
