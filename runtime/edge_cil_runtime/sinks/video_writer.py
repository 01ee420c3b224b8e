"""Writing a video file that browsers and players open, also after a crash or a full disk."""

import os
from collections import deque
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.sources.decoding import pyav

LIMITED_RANGE, FULL_RANGE, BT709 = 1, 2, 1  # FFmpeg's numbers for these


@dataclass(frozen=True)
class _Format:
    container: str
    options: dict[str, str]
    ticks_per_second: int | None  # None: the format has a fixed frame rate
    longest_gap: int  # between two frames, in ticks


# An MP4 is written in fragments, each playable at once, and becomes an ordinary MP4 when it is closed.
_FRAGMENTS = {"movflags": "hybrid_fragmented", "frag_duration": "500000"}
FORMATS = {
    ".mp4": _Format("mp4", _FRAGMENTS, 90_000, 2**30),
    ".mov": _Format("mov", _FRAGMENTS, 90_000, 2**30),
    ".mkv": _Format("matroska", {"cluster_time_limit": "500"}, 1000, 2**30),
    ".avi": _Format("avi", {}, None, 50_000),
}


class VideoWriter:
    """Writes H.264, or MJPEG in an AVI. The file is created with the first picture, which also sets the size."""

    def __init__(self, path: str | Path, fps: float) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() not in FORMATS:
            raise EdgeCilError(f"cannot write {path}: a video's name must end in {', '.join(FORMATS)}")
        self._format, self._rate = FORMATS[self._path.suffix.lower()], Fraction(fps).limit_denominator(1001)
        self._tick = 1 / Fraction(self._format.ticks_per_second or self._rate)
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        self._file = _RetryingFile(self._path)
        self._stream: Any = None
        self._last_pts, self._skipped_ticks = -1, 0

    def write(self, picture: np.ndarray, time: float) -> None:
        """Add an RGB picture with even sides at `time` seconds. After an error, later calls may succeed again."""
        self._file.write_pending()  # while the disk is full, this drops the picture and keeps the file intact
        self._stream = self._stream or self._add_stream(picture)
        pts = round(time / self._tick) - self._skipped_ticks
        if pts < self._last_pts:  # a fixed frame rate has no room for this frame
            return
        self._skipped_ticks += (excess := max(0, pts - self._last_pts - self._format.longest_gap))
        codec = self._stream.codec_context
        frame = self._reformatter.reformat(
            pyav().VideoFrame.from_ndarray(picture, "rgb24"),
            format=codec.pix_fmt,
            dst_colorspace="ITU709" if codec.name == "libx264" else "ITU601",
            dst_color_range=codec.color_range,
            threads=1,
        )
        frame.pts = self._last_pts = max(pts - excess, self._last_pts + 1)
        frame.time_base = self._tick
        self._encode(frame)
        self._file.write_pending()

    def close(self) -> None:
        if stream := self._stream:
            self._encode(None)
            self._stream = None
            stream.container.close()
            self._file.finish()

    def _add_stream(self, picture: np.ndarray) -> Any:
        options = {**self._format.options, "flush_packets": "1"}
        container = pyav().open(self._file, "w", self._format.container, container_options=options)
        if self._format.container == "avi":
            stream = container.add_stream("mjpeg", self._rate, {"qmin": "2", "qmax": "2"})
            codec = stream.codec_context
            codec.color_range = FULL_RANGE
        else:
            # With zerolatency, the encoder holds no frames back, so a full disk shows at once.
            stream = container.add_stream("libx264", self._rate, {"preset": "superfast", "tune": "zerolatency"})
            codec = stream.codec_context
            codec.color_range = LIMITED_RANGE
            codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.height, codec.width = picture.shape[:2]
        codec.pix_fmt, codec.thread_count = "yuv420p", 2
        codec.time_base = stream.time_base = self._tick
        return stream

    def _encode(self, frame: Any) -> None:
        try:
            for packet in self._stream.encode(frame):
                packet.duration = max(1, round(1 / self._rate / self._tick))  # it only matters for the last frame
                self._stream.container.mux(packet)
        except pyav().FFmpegError as error:
            raise EdgeCilError(f"cannot write {self._path}: {error.strerror}") from error


class _RetryingFile:
    """Holds what FFmpeg writes until the disk takes it. FFmpeg itself never recovers from a failed write."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._pending: deque[tuple[int, bytes]] = deque()  # (position, data)
        self._file: Any = None

    def write(self, data: bytes) -> None:
        self._pending.append((self._position, data))
        self._position += len(data)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET  # FFmpeg resolves the others itself
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def write_pending(self) -> None:
        try:
            self._file = self._file or open(self._path, "wb", buffering=0)  # noqa: SIM115
            while self._pending:
                position, data = self._pending[0]
                self._file.seek(position)
                written = self._file.write(data)
                self._pending[0] = position + written, data[written:]
                if written == len(data):
                    self._pending.popleft()
        except OSError as error:
            raise EdgeCilError(f"cannot write {self._path}: {error.strerror}") from error

    def finish(self) -> None:
        with self._file:
            self.write_pending()
