"""Decodes files and network streams with PyAV, into RGB pictures as a player shows them."""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from edge_cil_runtime.errors import require
from edge_cil_runtime.limits import MAX_PIXELS
from edge_cil_runtime.sources.frames import plausible_fps

Filters = list[tuple[str, str | None]]  # FFmpeg's filters, each with its arguments

UNSPECIFIED, HDR_TRANSFERS = 2, (16, 18)  # FFmpeg's numbers for transfer functions: none stated; PQ and HLG
HDR_TO_SDR: Filters = [("scale", "out_transfer=bt709:out_primaries=bt709"), ("format", "rgb24")]
# By whether the transposed picture is then flipped left to right, and top to bottom.
TRANSPOSE_DIRECTIONS = {
    (False, False): "cclock_flip",
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "clock_flip",
}

# Which options apply depends on the protocol, and a redirect may change that.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


class UnreadableVideo(Exception):
    """The message is the cause alone. The caller adds the source's name, without its secrets."""


def video_extra() -> str:
    """Name the extra that makes video work. Frames are scaled by OpenCV, which only `camera` brings."""
    return "video" if find_spec("cv2") else "camera"


@cache
def pyav() -> Any:
    return require("av", video_extra())


def open_container(location: str, options: dict[str, str] | None = None, container_format: str | None = None) -> Any:
    av = pyav()
    # Before version 19, PyAV refuses a video whose title is not in UTF-8.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(location, format=container_format, container_options=options, **lenient)


class Decoder:
    """Decodes a container's main video stream."""

    def __init__(self, container: Any, default_fps: float) -> None:
        av = pyav()
        videos = [one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic]
        if not videos or container.format.name == "tty":  # FFmpeg would render a text file as a video
            raise UnreadableVideo("it contains no video")
        self.stream = videos[0]
        if self.stream.codec_context is None:
            raise UnreadableVideo("there is no decoder for its video format")
        self.pixels: int = self.stream.codec_context.width * self.stream.codec_context.height
        if self.pixels > MAX_PIXELS:
            raise UnreadableVideo(f"its frames have more than {MAX_PIXELS // 10**6} megapixels")
        self.stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # the size may change later
        self.stream.codec_context.thread_type = "AUTO"
        # The two differ where the rate varies. The nominal one is that of the closest frames.
        self.fps = plausible_fps(self.stream.guessed_rate, plausible_fps(self.stream.average_rate, default_fps))
        self.average_fps = plausible_fps(self.stream.average_rate, self.fps)
        self.pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._filters: Filters | None = None  # the first frame decides
        self._graph: Any = None
        self._graph_layout = ""
        self._seen_key_frame = False
        self.packets_before_key_frame = 0
        # A recording may start between two key frames, where errors are no damage. An MP4's index says if it does.
        index: Any = self.stream.index_entries if container.format.name.startswith("mov") else ()
        self._starts_at_key_frame = len(index) > 0 and index[0].is_keyframe

    def use_threads(self, count: int) -> None:
        self.stream.codec_context.thread_count = count

    def decode(self, packet: Any) -> list[Any]:
        """Return the frames that this packet completes, with None in the place of each damaged one."""
        self._seen_key_frame |= packet.is_keyframe
        self.packets_before_key_frame += not self._seen_key_frame
        # MPEG-TS also marks intact packets as corrupt, where two recordings were joined.
        if packet.is_corrupt and self.stream.container.format.name != "mpegts":
            return [None]
        try:
            return [None if frame.is_corrupt else frame for frame in packet.decode()]
        except pyav().FFmpegError:
            return [None] if self._seen_key_frame or self._starts_at_key_frame else []

    def to_rgb(self, frame: Any) -> np.ndarray:
        """Apply the frame's colour matrix and range, the video's rotation and mirroring, and convert HDR to SDR."""
        if self._filters is None:
            self._filters = _orientation_filters(frame) + (HDR_TO_SDR if frame.color_trc in HDR_TRANSFERS else [])
            if any(name == "transpose" for name, _ in self._filters):
                self.pixel_aspect = 1 / self.pixel_aspect
        if self._filters:
            frame = self._apply_filters(frame, self._filters)
        frame.color_trc = UNSPECIFIED  # it is not applied here, and FFmpeg refuses some rare ones
        # One thread, because the conversion's own thread pool would compete with inference for the cores.
        return np.ascontiguousarray(self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())

    def _apply_filters(self, frame: Any, filters: Filters) -> Any:
        layout = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        if layout != self._graph_layout:
            self._graph, self._graph_layout = pyav().filter.Graph(), layout
            nodes = [self._graph.add(*node) for node in (("buffer", layout), *filters, ("buffersink", None))]
            self._graph.link_nodes(*nodes).configure()
        self._graph.push(frame)
        return self._graph.pull()


def _orientation_filters(frame: Any) -> Filters:
    """Round the display matrix to quarter turns and flips. It moves the pixel (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return [("transpose", TRANSPOSE_DIRECTIONS[c < 0, b < 0])]
    return [(name, None) for name, sign in (("hflip", a), ("vflip", d)) if sign < 0]
