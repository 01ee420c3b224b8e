"""Folders, video files and cameras, as frames."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import SUFFIXES, ImageLike, describe, expand_folders
from edge_cil_runtime.limits import MAX_PIXELS
from edge_cil_runtime.sources.cameras import is_live, open_camera
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.opencv import file_name, frame_pixels, opencv
from edge_cil_runtime.sources.redaction import redact

FIRST_RETRY, LONGEST_RETRY = 0.1, 1.0  # seconds


def open_source(source: int | str | os.PathLike[str], default_fps: float) -> Source:
    name = str(source)
    if isinstance(source, int) or (not os.path.isfile(name) and not os.path.isdir(name) and is_live(name)):
        capture = open_camera(name)
        return Source(redact(name), "camera", _rate(capture, default_fps), partial(_camera_frames, name, capture))
    if not os.path.exists(name):
        raise EdgeCilError(f"{redact(name)}: no such file or folder")
    if os.path.isdir(name) or Path(name).suffix.lower() in SUFFIXES:
        return picture_source(name, expand_folders([name]), default_fps)
    cv2 = opencv()
    capture = cv2.VideoCapture(file_name(name))
    if not capture.isOpened():
        raise EdgeCilError(f"cannot read {name}: it is damaged, or not a video")
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # some releases leave a phone's video on its side
    if frame_pixels(capture) > MAX_PIXELS:
        raise EdgeCilError(f"cannot read {name}: its frames have more than {MAX_PIXELS // 10**6} megapixels")
    fps, length = _rate(capture, default_fps), max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return Source(name, "video", fps, partial(_video_frames, name, capture, fps, length), length or None)


def picture_source(name: str, pictures: Sequence[ImageLike], fps: float) -> Source:
    def read(_: threading.Event) -> Iterator[Frame]:
        return (Frame(describe(picture), index, index / fps, picture) for index, picture in enumerate(pictures))

    return Source(name, "folder", fps, read, len(pictures))


def looped(path: str, default_fps: float) -> Source:
    """A video or folder over and over, as one stream."""
    first = open_source(path, default_fps)

    def read(stop: threading.Event) -> Iterator[Frame | Event]:
        source, count, time = first, 0, 0.0
        while True:
            before, start = count, time
            for item in source.read(stop):
                if isinstance(item, Frame):
                    item = replace(item, index=count, time=start + item.time)
                    count, time = count + 1, item.time + 1 / source.fps
                yield item
            if stop.is_set() or count == before:
                return
            source = open_source(path, default_fps)

    return replace(first, read=read, length=None)


def _rate(capture: Any, default: float) -> float:
    fps = capture.get(opencv().CAP_PROP_FPS)
    return fps if 0 < fps <= 1000 else default


def _pictures(capture: Any, stop: threading.Event) -> Iterator[Any]:
    cv2 = opencv()
    while not stop.is_set():
        read, picture = capture.read()
        if not read:
            return
        yield cv2.cvtColor(picture, cv2.COLOR_BGR2RGB if picture.ndim == 3 else cv2.COLOR_GRAY2RGB)


def _video_frames(name: str, capture: Any, fps: float, length: int, stop: threading.Event) -> Iterator[Frame | Event]:
    cv2, count, time = opencv(), 0, 0.0
    # That release, which is Debian 12's and Ubuntu 24.04's, turns a phone's video the wrong way round.
    inverted = cv2.__version__.startswith("4.6.") and capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90
    try:
        for picture in _pictures(capture, stop):
            stamped = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            time = stamped if stamped > time else time + bool(count) / fps
            yield Frame(name, count, time, cv2.flip(picture, -1) if inverted else picture)
            count += 1
    finally:
        capture.release()
    # A container's frame count is only an estimate, and a sound track may outlast the picture.
    cut_short = max(count, time * fps) < 0.9 * length - fps
    if not stop.is_set() and (cut_short or not count):
        yield Event("unreadable", f"cannot read {name} beyond frame {count} of {length}: it is damaged")


def _camera_frames(source: str, capture: Any, stop: threading.Event) -> Iterator[Frame | Event]:
    name, started, count = redact(source), perf_counter(), 0
    lost, wait = False, FIRST_RETRY
    while True:
        try:
            for picture in _pictures(capture, stop) if capture else ():
                if lost:
                    lost, wait = False, FIRST_RETRY
                    yield Event("camera_back", f"camera {name} is back")
                yield Frame(name, count, perf_counter() - started, picture)
                count += 1
        finally:
            if capture:
                capture.release()
        if not lost and not stop.is_set():
            lost = True
            yield Event("camera_lost", f"camera {name} gives no picture; reconnecting")
        if stop.wait(wait):
            return
        wait = min(2 * wait, LONGEST_RETRY)
        try:
            capture = open_camera(source)
        except EdgeCilError:
            capture = None
