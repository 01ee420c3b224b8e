"""OpenCV, imported only when a camera or the scaling of frames needs it."""

import os
from functools import cache
from typing import Any

from edge_cil_runtime.errors import require


@cache
def opencv() -> Any:
    # Its own messages repeat ours, and may quote a pipeline with its password.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    cv2 = require("cv2", "camera")
    cv2.setNumThreads(1)  # its thread pool would compete with inference for the cores
    return cv2
