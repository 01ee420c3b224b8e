"""Opening a live source, by whichever kind of name it has."""

import math
import os
import re
import sys
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.sources.gstreamer import pipeline_fault
from edge_cil_runtime.sources.opencv import frame_pixels, opencv
from edge_cil_runtime.sources.redaction import redact

OPEN_TIMEOUT_MS, READ_TIMEOUT_MS = 15_000, 3000  # opening waits for a key frame
PIXELS_A_THREAD = 1920 * 1088

# nvvidconv cannot give three channels, so the sink's videoconvert drops the fourth.
CSI = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1 "
    "! nvvidconv ! video/x-raw,format=BGRx"
)
SINK = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"
GSTREAMER_CURE = (
    "pip's OpenCV has none: run pip uninstall opencv-python opencv-python-headless opencv-contrib-python-headless, "
    "and use the system's (apt install python3-opencv, or JetPack's) from a venv made by "
    "/usr/bin/python3 -m venv --system-site-packages"
)


def is_live(source: str) -> bool:
    return _is_device(source) or _is_csi(source) or _is_pipeline(source) or "://" in source


def open_camera(source: str) -> Any:
    """An opened `cv2.VideoCapture`."""
    hint = "is it connected, and free?"
    if _is_pipeline(source):
        capture = _open_pipeline(source, source)
        hint = "try the pipeline in gst-launch-1.0, which names what is wrong with it"
    elif _is_csi(source):
        if not (sensor := re.fullmatch(r"(?i)csi:([0-9]{1,3})", source)):
            raise EdgeCilError(f"{source} is no camera; write csi: and the sensor's number, as in csi:0")
        capture = _open_pipeline(CSI.format(int(sensor[1])), source)
        if not capture.grab():  # Argus starts even where there is no such sensor
            capture.release()
        hint += " If so, run: sudo systemctl restart nvargus-daemon"
    elif "://" in source:
        capture = _open_stream(source)
    else:
        capture = _open_device(source)
    if not capture.isOpened():
        raise EdgeCilError(f"cannot open camera {redact(source)}; {hint}")
    return capture


def device_path(source: str) -> str:
    return f"/dev/video{int(source)}" if source.isdecimal() else source


def has_gstreamer() -> bool:
    cv2 = opencv()
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


def _is_device(source: str) -> bool:
    return source.isdecimal() or source.startswith("/dev/")


def _is_csi(source: str) -> bool:
    return source.lower().startswith("csi:")


def _is_pipeline(source: str) -> bool:
    """A URL's password and a file's name may hold a "!" too."""
    return bool(re.match(r"(?s)\s*[a-z][\w-]*(\s.*\s|\s)!\s|\s*[a-z][\w-]*[\s!].*\bappsink\b", source))


def _open_pipeline(pipeline: str, name: str) -> Any:
    cv2 = opencv()
    if not has_gstreamer():
        raise EdgeCilError(f"{redact(name)} needs an OpenCV with GStreamer, and {GSTREAMER_CURE}")
    pipeline = pipeline if "appsink" in pipeline else f"{pipeline} ! {SINK}"
    if fault := pipeline_fault(pipeline):
        cure = "; it comes with JetPack's nvidia-l4t-gstreamer" if 'element "nv' in fault else ""
        raise EdgeCilError(f"cannot open camera {redact(name)}: GStreamer says {redact(fault)}{cure}")
    return cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)


def _open_stream(url: str, threads: int = 1) -> Any:
    """Each further decoding thread holds back a frame, so there are only as many as the frames' size needs."""
    cv2 = opencv()
    options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, OPEN_TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, READ_TIMEOUT_MS]
    if not hasattr(cv2, "CAP_PROP_N_THREADS"):  # before OpenCV 4.7
        return cv2.VideoCapture(url, cv2.CAP_FFMPEG, options)
    capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [*options, cv2.CAP_PROP_N_THREADS, threads])
    if (needed := math.ceil(frame_pixels(capture) / PIXELS_A_THREAD)) <= threads:
        return capture
    capture.release()
    return _open_stream(url, needed)


def _open_device(source: str) -> Any:
    cv2 = opencv()
    if sys.platform != "linux":
        return cv2.VideoCapture(int(source) if source.isdecimal() else source)
    path = device_path(source)
    if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK):
        raise EdgeCilError(f"cannot open camera {source}: permission denied; run: sudo usermod -aG video $USER")
    capture = cv2.VideoCapture(path, cv2.CAP_V4L2)
    # Raw frames fill USB 2 at a few a second. A camera without MJPG keeps its format.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*"MJPG"))
    return capture
