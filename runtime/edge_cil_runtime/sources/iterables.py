"""Frames from the user's own code, such as a camera's SDK."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from itertools import takewhile
from time import perf_counter

import numpy as np
from PIL import Image

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import ImageLike, describe, open_image
from edge_cil_runtime.sources.background import read_in_background
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.reconnecting import estimate_exposure

NAME = "frames"


def picture_source(name: str, pictures: Sequence[ImageLike], fps: float) -> Source:
    """Make a source of unrelated photos, which are decoded later and in parallel."""

    def read(stop: threading.Event) -> Iterator[Frame]:
        frames = (Frame(describe(picture), index, index / fps, picture) for index, picture in enumerate(pictures))
        return takewhile(lambda _: not stop.is_set(), frames)

    return Source(name, "folder", fps, read, len(pictures))


def iterable_source(pictures: Iterable[ImageLike], fps: float, live: bool) -> Source:
    """Treat paths as a folder and anything else as a video. With `live`, an iterator is a camera instead."""
    if isinstance(pictures, Sequence) and pictures and all(map(_is_path, pictures)):
        return picture_source(NAME, pictures, fps)
    length = len(pictures) if isinstance(pictures, Sized) else None
    live = live and length is None
    items = _frames(pictures, fps, live)
    if (first := next(items, None)) is None:
        raise EdgeCilError("there are no frames to read: the iterable is empty")

    def from_the_start() -> Iterator[Frame | Event]:
        with closing(items):  # this lets go of the user's generator, whose `finally` may release a camera
            yield first
            yield from items

    def read(stop: threading.Event) -> Iterator[Frame | Event]:
        return read_in_background(from_the_start(), stop)

    has_paths = isinstance(first, Frame) and first.source != NAME
    return Source(NAME, "camera" if live else "folder" if has_paths else "video", fps, read, length)


def _is_path(picture: object) -> bool:
    return isinstance(picture, str | os.PathLike)


def _frames(pictures: Iterable[ImageLike], fps: float, live: bool) -> Generator[Frame | Event, None, None]:
    """Copy each picture before asking for the next one, because an SDK may reuse its buffer or its file."""
    started = None
    for index, picture in enumerate(pictures):
        received = perf_counter()
        started = started or received
        name = describe(picture) if _is_path(picture) else NAME
        try:
            pixels = _copy_as_rgb(picture, name if _is_path(picture) else f"frame {index}")
        except EdgeCilError as error:
            if not isinstance(picture, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
                raise  # a wrong type or shape is a mistake in the program, and would repeat with each frame
            yield Event("unreadable", str(error))
        else:
            time, captured = (received - started, estimate_exposure(received, fps)) if live else (index / fps, received)
            yield Frame(name, index, time, pixels, captured)


def _copy_as_rgb(picture: ImageLike | bytearray | memoryview, name: str) -> np.ndarray:
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2:] == (3,) and picture.size:
        return picture.copy()
    return np.asarray(open_image(bytes(picture) if isinstance(picture, bytearray | memoryview) else picture, name=name))
