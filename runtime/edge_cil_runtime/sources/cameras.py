"""USB, CSI and GStreamer cameras, which OpenCV reads."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from time import monotonic, perf_counter
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.sources.frames import Source, plausible_fps
from edge_cil_runtime.sources.gstreamer import pipeline_error
from edge_cil_runtime.sources.opencv import opencv
from edge_cil_runtime.sources.reconnecting import DEFAULT_FPS, Capture, camera_source, estimate_exposure
from edge_cil_runtime.sources.redaction import fingerprint, redact

log = logging.getLogger("edge_cil")

DEFAULT_SIZE = (1280, 720)
USB_PREFIX = "usb:"  # of a USB camera's key
MAX_FAILED_READS = 10  # in a row; a USB camera gives some empty frames while it starts, or when the bus is busy

# nvvidconv cannot output three channels, so the videoconvert before the appsink drops the fourth.
CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={sensor} ! video/x-raw(memory:NVMM),width={width},height={height},framerate={rate} "
    "! nvvidconv ! video/x-raw,format=BGRx"
)
APPSINK = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"
GSTREAMER_FIX = (
    "pip's OpenCV has none: run pip uninstall opencv-python opencv-python-headless opencv-contrib-python-headless, "
    "and use the system's (apt install python3-opencv, or JetPack's) from a venv made by "
    "/usr/bin/python3 -m venv --system-site-packages"
)

# A URL's password or a file's name may contain a "!" too, so a pipeline needs spaces around it, or an appsink.
_PIPELINE = re.compile(r"(?s)\s*[a-z][\w-]*(\s.*\s|\s)!\s|\s*[a-z][\w-]*[\s!].*\bappsink\b")
_DEVICE_PREFIX = re.compile(r"(?i)csi:|/dev/|[0-9]+($|[:@][0-9x@.:]*$)")
_DEVICE = re.compile(
    r"(?i)(?P<name>csi:[0-9]{1,3}|[0-9]+|/dev/[^@]+?)"
    r"(:(?P<width>[1-9][0-9]{0,3})x(?P<height>[1-9][0-9]{0,3}))?(@(?P<fps>[1-9][0-9]{0,2}(\.[0-9]+)?))?"
)


@dataclass(frozen=True)
class Device:
    """A USB or CSI camera, with the size and rate that the user asked for."""

    name: str
    size: tuple[int, int] | None
    fps: float | None

    @classmethod
    def parse(cls, text: str) -> "Device":
        if not (match := _DEVICE.fullmatch(text)):
            raise EdgeCilError(
                f"{redact(text)} is not a camera's name; write it as in 0, /dev/video2 or csi:0, "
                "or with a size and rate as in 0:1920x1080@30"
            )
        size = (int(match["width"]), int(match["height"])) if match["width"] else None
        return cls(match["name"], size, float(match["fps"]) if match["fps"] else None)


def is_camera(text: str) -> bool:
    return bool(_DEVICE_PREFIX.match(text) or _PIPELINE.match(text))


def camera_identity(text: str) -> tuple[str, str]:
    """Return a camera's name for people, and what tells it from all others."""
    if _PIPELINE.match(text):
        return redact(text), fingerprint(text)
    name = Device.parse(text).name
    return name, name if name.lower().startswith("csi:") else USB_PREFIX + device_path(name)


def open_camera(text: str, default_fps: float) -> Source:
    opencv()  # report a missing OpenCV before anything else
    hint = "check that it is connected, and that no other program is using it"
    name, identity = camera_identity(text)
    if _PIPELINE.match(text):
        connect = partial(_read_pipeline, _complete_pipeline(text, name), default_fps)
        return camera_source(name, identity, connect, "run the pipeline in gst-launch-1.0 to see what is wrong")
    device = Device.parse(text)
    if device.name.lower().startswith("csi:"):
        connect = partial(_read_pipeline, _complete_pipeline(csi_pipeline(device), device.name), default_fps)
        hint += ", and then run: sudo systemctl restart nvargus-daemon"
        return camera_source(name, identity, connect, hint)
    return camera_source(name, identity, partial(_read_usb, device, default_fps), hint)


def csi_pipeline(device: Device) -> str:
    width, height = device.size or DEFAULT_SIZE
    rate = Fraction(device.fps or DEFAULT_FPS).limit_denominator(1001)
    sensor = int(device.name.partition(":")[2])
    return CSI_PIPELINE.format(sensor=sensor, width=width, height=height, rate=f"{rate.numerator}/{rate.denominator}")


def device_path(name: str) -> str:
    return f"/dev/video{int(name)}" if name.isdecimal() else name


def has_gstreamer() -> bool:
    cv2 = opencv()
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


def _complete_pipeline(pipeline: str, name: str) -> str:
    """Add an appsink if there is none, and check that GStreamer can build the result."""
    if not has_gstreamer():
        raise EdgeCilError(f"{name} needs an OpenCV with GStreamer, and {GSTREAMER_FIX}")
    pipeline = pipeline if "appsink" in pipeline else f"{pipeline} ! {APPSINK}"
    if error := pipeline_error(pipeline):
        fix = "; it comes with JetPack's nvidia-l4t-gstreamer" if 'element "nv' in error else ""
        raise EdgeCilError(f"cannot open camera {name}: GStreamer says {redact(error)}{fix}")
    return pipeline


def _read_pipeline(pipeline: str, default_fps: float) -> Iterator[Capture | None]:
    cv2 = opencv()
    capture = cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER)
    yield from _read(capture, default_fps, lambda fps: estimate_exposure(perf_counter(), fps))


def _read_usb(device: Device, default_fps: float) -> Iterator[Capture | None]:
    cv2, path = opencv(), device_path(device.name)
    if sys.platform != "linux":
        capture = cv2.VideoCapture(int(device.name) if device.name.isdecimal() else device.name)
    elif os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK):
        raise EdgeCilError(f"cannot open camera {device.name}: permission denied; run: sudo usermod -aG video $USER")
    else:
        capture = cv2.VideoCapture(path, cv2.CAP_V4L2)
    if capture.isOpened():
        _set_mode(capture, device)
    yield from _read(capture, default_fps, partial(_usb_exposure, capture))


def _set_mode(capture: Any, device: Device) -> None:
    """The driver picks the nearest mode that the camera has."""
    cv2 = opencv()
    # USB 2 carries only a few uncompressed frames a second. A camera that lacks MJPG keeps its own format.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*"MJPG"))
    properties = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS
    for key, value in zip(properties, (*(device.size or DEFAULT_SIZE), device.fps or DEFAULT_FPS), strict=True):
        capture.set(key, value)
    width, height, fps = map(capture.get, properties)
    if device.size not in (None, (width, height)) or abs((device.fps or fps) - fps) > 0.5:
        log.warning(
            "camera %s lacks that mode, and gives %dx%d@%g; to list its modes, run: v4l2-ctl -d %s --list-formats-ext",
            *(device.name, width, height, fps, device_path(device.name)),
        )


def _usb_exposure(capture: Any, fps: float) -> float:
    """V4L2 stamps a frame on the monotonic clock as it starts to arrive, so its time in the driver's queue is known."""
    age = monotonic() - capture.get(opencv().CAP_PROP_POS_MSEC) / 1000
    return perf_counter() - age - 1 / fps if 0 <= age < 10 else estimate_exposure(perf_counter(), fps)


def _read(capture: Any, default_fps: float, exposure: Callable[[float], float]) -> Iterator[Capture | None]:
    cv2, failures = opencv(), 0
    try:
        fps = plausible_fps(capture.get(cv2.CAP_PROP_FPS), default_fps)
        while failures < MAX_FAILED_READS:
            try:
                succeeded, picture = capture.read()
            except cv2.error:  # it cannot decode an empty MJPG frame
                succeeded = False
            if succeeded and picture is not None and picture.size:
                failures, conversion = 0, cv2.COLOR_BGR2RGB if picture.ndim == 3 else cv2.COLOR_GRAY2RGB
                captured = exposure(fps)
                yield Capture(cv2.cvtColor(picture, conversion), captured, fps)
            else:
                failures += 1
                yield None
    finally:
        capture.release()
