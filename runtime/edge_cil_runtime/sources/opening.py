"""Choosing the kind of source from what the user gave."""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import SUFFIXES, ImageLike, expand_folders
from edge_cil_runtime.sources.background import call_in_background, read_in_background
from edge_cil_runtime.sources.cameras import is_camera, open_camera
from edge_cil_runtime.sources.frames import Frame, Source, keyed_without_password
from edge_cil_runtime.sources.iterables import iterable_source, picture_source
from edge_cil_runtime.sources.network import open_url
from edge_cil_runtime.sources.recordings import open_video_file
from edge_cil_runtime.sources.redaction import redact

SourceLike = int | str | os.PathLike[str] | Iterable[ImageLike]


def open_source(source: SourceLike, default_fps: float, live: bool = False) -> Source:
    """Open a camera, a URL, a video file, a folder of photos or an iterable of frames.

    `default_fps` is the rate of a source that states none. `live` says that an iterator keeps its own time, as a
    camera does.
    """
    if isinstance(source, Integral) and not isinstance(source, bool) and int(source) >= 0:
        return open_camera(str(source), default_fps)
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return keyed_without_password(_open_named(name, default_fps), name)
    if isinstance(source, np.ndarray) and source.ndim != 4:
        raise EdgeCilError(f"an array of frames has 4 dimensions, not {source.ndim}; for one picture, call predict")
    if isinstance(source, Iterable) and not isinstance(source, bytes | bytearray | Mapping | io.IOBase):
        return iterable_source(source, default_fps, live)
    given = source if isinstance(source, int | float | None) else type(source).__name__
    raise EdgeCilError(f"a source must be a camera's number, a path, a URL or an iterable of frames, not {given}")


def looped(path: str, default_fps: float) -> Source:
    """Repeat a video or a folder as one endless stream."""
    first = open_source(path, default_fps)

    def repeat(stop: threading.Event) -> Iterator[Frame | Event]:
        source, index, time = first, 0, 0.0
        while True:
            first_index, first_time = index, time
            for item in source.read(stop):
                if isinstance(item, Frame):
                    item = replace(item, index=first_index + item.index, time=first_time + item.time)
                    index, time = item.index + 1, item.time + 1 / source.fps
                yield item
            if stop.is_set() or index == first_index:
                return
            source = open_source(path, default_fps)

    def read(stop: threading.Event) -> Iterator[Frame | Event]:
        return repeat(stop) if os.path.exists(path) else read_in_background(repeat(stop), stop)  # a URL opens slowly

    return first if first.kind == "camera" else replace(first, read=read, length=None)


def _open_named(name: str, default_fps: float) -> Source:
    if os.path.isdir(name) or (os.path.isfile(name) and Path(name).suffix.lower() in SUFFIXES):
        return picture_source(name, expand_folders([name]), default_fps)
    if os.path.isfile(name) or (os.path.exists(name) and Path(name).is_fifo()):
        return call_in_background(partial(open_video_file, name, default_fps))
    if is_camera(name):
        return open_camera(name, default_fps)
    if "://" in name:
        return open_url(name, default_fps)
    raise EdgeCilError(f"{redact(name)}: no such file or folder")
