"""Videos that have an end: files, pipes, and files on a web server. Every intact frame is read."""

import os
import threading
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.sources.background import read_in_background
from edge_cil_runtime.sources.decoding import Decoder, UnreadableVideo, open_container, pyav
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.threads import cores

MAX_THREADS = 8  # each holds a decoded frame in memory
END_TOLERANCE_SECONDS = 1.0  # for a header that only roughly states the duration


def open_video_file(path: str, default_fps: float) -> Source:
    try:
        container = open_container(os.path.abspath(path))  # in a relative path, a colon would name a protocol
        return recording_source(path, container, default_fps, may_block=not os.path.isfile(path))
    except UnreadableVideo as error:
        raise EdgeCilError(f"cannot read {path}: {error}") from error
    except pyav().FFmpegError as error:
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or not a video"
        raise EdgeCilError(f"cannot read {path}: {cause}") from error


def recording_source(name: str, container: Any, default_fps: float, may_block: bool) -> Source:
    """Decode up to the first frame, which states the orientation. Raise UnreadableVideo if there is none."""
    decoder = Decoder(container, default_fps)
    decoder.use_threads(min(cores(), MAX_THREADS))
    length = decoder.stream.frames or round((container.duration or 0) / pyav().time_base * decoder.average_fps)
    items, start = _Recording(name, container, decoder).read(), []
    for item in filter(None, items):
        start.append(item)
        if isinstance(item, Frame):
            break
    else:
        raise UnreadableVideo("it is damaged, or in a format that cannot be decoded")

    def read(stop: threading.Event) -> Iterator[Frame | Event]:
        everything = chain((start.pop(0) for _ in range(len(start))), items)
        if may_block:
            return read_in_background(everything, stop)
        return filter(None, takewhile(lambda _: not stop.is_set(), everything))

    return Source(name, "video", decoder.fps, read, length or None, decoder.pixel_aspect)


class _Recording:
    def __init__(self, name: str, container: Any, decoder: Decoder) -> None:
        self._name, self._container, self._decoder = name, container, decoder
        self._format = container.format.name.split(",")[0]
        self._cut_short = False
        self._origin: float | None = None  # the timestamp that counts as time 0
        self._time = -1 / decoder.fps

    def read(self) -> Iterator[Frame | Event | None]:
        """Yield frames, an event for each run of damaged ones, and None after each packet, as a chance to stop."""
        index = damaged = 0
        with self._container:
            for packet in self._packets():
                frames = self._decoder.decode(packet) if packet.stream.index == self._decoder.stream.index else []
                for frame in frames:
                    if (picture := self._picture(frame)) is not None:
                        if 0 < damaged == index:  # without the first key frame, the decoder silently skips to the next
                            index = damaged = max(damaged, self._decoder.packets_before_key_frame)
                        if damaged:
                            yield self._damage_event(index - damaged, index - 1)
                        yield Frame(self._name, index, self._next_time(frame), picture)
                    index, damaged = index + 1, damaged + 1 if picture is None else 0
                yield None
        if self._cut_short:
            cause = f"it is cut short or damaged, and ends after {index - damaged} frames"
            yield Event("unreadable", f"cannot read all of {self._name}: {cause}")
        elif damaged:
            yield self._damage_event(index - damaged, index - 1)

    def _picture(self, frame: Any) -> np.ndarray | None:
        try:
            return None if frame is None else self._decoder.to_rgb(frame)
        except pyav().FFmpegError:
            return None

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of all streams, and then compare them with what the header promised."""
        av, video = pyav(), self._decoder.stream
        count, end = 0, 0.0
        try:
            for packet in self._container.demux():
                if packet.size and packet.stream.index == video.index:
                    count += 1
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
                if packet.size:
                    yield packet
        except av.FFmpegError:
            self._cut_short = True
        flush = av.Packet()  # an empty packet makes the decoder give up the frames that it still holds
        flush.stream, flush.time_base = video, video.time_base
        yield flush
        self._cut_short |= count < self._indexed_frames() or end < self._stated_seconds() - self._end_tolerance()

    def _indexed_frames(self) -> int:
        return len(self._decoder.stream.index_entries) if self._format in ("mov", "avi") else 0

    def _stated_seconds(self) -> float:
        """Return the duration in the header. For other formats, FFmpeg only estimates one from the data."""
        if self._format == "avi" and (self._container.size or 0) > 0:  # one that is written to a pipe states no length
            return self._decoder.stream.frames * float(self._decoder.stream.time_base)
        return (self._container.duration or 0) / pyav().time_base if self._format in ("matroska", "flv") else 0

    def _end_tolerance(self) -> float:
        return max(END_TOLERANCE_SECONDS, 2 / self._decoder.average_fps)

    def _next_time(self, frame: Any) -> float:
        """Follow the timestamps, and keep the time increasing where they are missing or start again."""
        stamp = frame.dts if self._format == "avi" else frame.pts  # AVI stores no presentation times
        expected = self._time + 1 / self._decoder.fps
        if stamp is None:
            self._time = expected
            return expected
        seconds = stamp * float(self._decoder.stream.time_base)
        if self._origin is None or seconds - self._origin < self._time - END_TOLERANCE_SECONDS:
            self._origin = seconds - expected
        self._time = seconds - self._origin if seconds - self._origin > self._time else expected
        return self._time

    def _damage_event(self, first: int, last: int) -> Event:
        frames = f"frame {first} is" if first == last else f"frames {first} to {last} are"
        return Event("unreadable", f"cannot read all of {self._name}: {frames} damaged")
