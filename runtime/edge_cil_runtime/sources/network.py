"""Sources with a URL: live streams, a camera's snapshot address, and video files on a web server."""

import errno
import math
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter, sleep
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.sources.background import call_in_background
from edge_cil_runtime.sources.clock import StreamClock
from edge_cil_runtime.sources.decoding import Decoder, UnreadableVideo, open_container, pyav
from edge_cil_runtime.sources.frames import Source
from edge_cil_runtime.sources.reconnecting import DEFAULT_FPS, OPEN_SECONDS, Capture, camera_source, estimate_exposure
from edge_cil_runtime.sources.recordings import recording_source
from edge_cil_runtime.sources.redaction import fingerprint, redact

PIXELS_PER_THREAD = 1920 * 1088  # each further decoding thread delays the stream by one frame
MAX_LAG_SECONDS = 5.0  # beyond this, reconnecting is the only way to catch up
FILE_SCHEMES = ("http", "https", "file")  # these may name a video that has an end
NO_VERIFY = "#no-verify"  # at the end of a URL, it accepts any TLS certificate
HINT = "check the address, and that the camera sends a key frame at least every 4 seconds"


def open_url(url: str, default_fps: float) -> Source:
    remote, identity = _Remote(url, default_fps), fingerprint(url)
    try:
        if remote.scheme in FILE_SCHEMES and call_in_background(remote.is_recording, OPEN_SECONDS):
            return call_in_background(remote.open_recording)
    except TimeoutError:
        raise EdgeCilError(f"cannot open {remote.name}: it gave no picture within {OPEN_SECONDS} seconds") from None
    return camera_source(remote.name, identity, remote.connect, HINT)


class _Remote:
    def __init__(self, url: str, default_fps: float) -> None:
        scheme, _, rest = url.strip().partition("://")
        self.name, self.scheme = redact(url), scheme.lower()
        self._url, self._verify = f"{self.scheme}://{rest.removesuffix(NO_VERIFY)}", not rest.endswith(NO_VERIFY)
        self._default_fps = default_fps
        self._probed: Any = None  # it serves as the first connection, because some cameras allow only one
        self._requested = 0.0  # when the newest connection was started

    def is_recording(self) -> bool:
        """Open the URL to see whether it has an end."""
        with self._explained():
            self._probed = self._open()
        container, kind = self._probed, self._probed.format.name.split(",")[0]
        if kind == "mpjpeg" or _is_still(container):  # some cameras state a huge length for an endless stream
            return False
        if kind in ("hls", "dash"):
            return bool(container.duration)
        has_index = kind == "mov" and any(stream.frames for stream in container.streams.video)
        return (container.size or 0) > 0 or has_index or (kind == "matroska" and bool(container.duration))

    def open_recording(self) -> Source:
        with self._explained():
            try:
                return recording_source(self.name, self._probed, self._default_fps, may_block=True)
            except UnreadableVideo:
                # An MP4's index is usually at its end, and not every server can seek back from there.
                return recording_source(self.name, self._download(), self._default_fps, may_block=True)

    def connect(self) -> Iterator[Capture | None]:
        with self._explained():
            while True:
                container, self._probed = self._probed or self._open(), None
                with container:
                    if not _is_still(container):
                        yield from _read_stream(container, self._requested, self._default_fps)
                        return
                    # A slow camera's snapshots set the rate, so that it does not count as lost between them.
                    fps = min(self._default_fps, 1 / (perf_counter() - self._requested))
                    for capture in _read_stream(container, self._requested, DEFAULT_FPS):
                        yield capture and replace(capture, fps=fps)
                sleep(max(0, self._requested + 1 / self._default_fps - perf_counter()))

    def _download(self) -> Any:
        """Copy the file, and open the copy. It is deleted at once, and stays readable until it is closed."""
        with self._open("data") as raw, tempfile.NamedTemporaryFile() as copy:
            copy.writelines(map(bytes, raw.demux()))
            copy.flush()
            return open_container(copy.name)

    def _open(self, container_format: str | None = None) -> Any:
        # These are FFmpeg's own timeouts. PyAV's timeout calls back into Python, which is unsafe while Python exits.
        timeout = str(OPEN_SECONDS * 10**6)
        options = {"rw_timeout": timeout, "tls_verify": str(int(self._verify))}
        options["reconnect"] = "1"  # resumes a file's download, if the server drops it while inference catches up
        if self.scheme.startswith("rtsp"):
            options |= {"timeout": timeout, "rtsp_transport": "tcp", "allowed_media_types": "video"}
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
        self._requested = perf_counter()
        return open_container(self._url, options, container_format)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """PyAV's errors quote the URL with its password, so they are replaced, and not chained."""
        try:
            yield
        except UnreadableVideo as error:
            raise EdgeCilError(f"cannot open {self.name}: {error}") from None
        except (pyav().FFmpegError, OSError) as error:
            raise EdgeCilError(f"cannot open {self.name}: {self._cause(error)}") from None

    def _cause(self, error: Any) -> str:
        errors = pyav().error
        if isinstance(error, errors.HTTPUnauthorizedError | errors.HTTPForbiddenError):
            return (
                f"the server refused the login; give the user name and password as {self.scheme}://USER:PASSWORD@HOST, "
                "and percent-encode any #, /, ? or % in them"
            )
        if isinstance(error, errors.HTTPNotFoundError):
            return "the server has nothing at that path (404)"
        if isinstance(error, errors.InvalidDataError | errors.EOFError):
            return "the server's answer is not a video or a picture"
        if isinstance(error, errors.ProtocolNotFoundError):
            return "that kind of URL is not supported; use rtsp, rtmp, http, tcp or udp"
        if error.errno == errno.EIO and self._verify and self.scheme in ("https", "rtsps", "rtmps"):
            return (
                "the host is unknown, or its certificate is not trusted; "
                f"to accept a camera's self-signed certificate, add {NO_VERIFY} to the URL"
            )
        return f"{error.strerror}; check the host and port, and that the camera is connected"


def _is_still(container: Any) -> bool:
    return container.format.name == "image2" or container.format.name.endswith("_pipe")


def _read_stream(container: Any, requested: float, default_fps: float) -> Iterator[Capture | None]:
    decoder = Decoder(container, default_fps)
    decoder.use_threads(max(1, math.ceil(decoder.pixels / PIXELS_PER_THREAD)))
    # FFmpeg makes up a rate and timestamps for the formats that have none, such as MJPEG over HTTP.
    stamped = not (_is_still(container) or container.format.flags & pyav().format.Flags.no_timestamps.value)
    fps, tick = decoder.average_fps if stamped else default_fps, float(decoder.stream.time_base)
    packets = container.demux()
    if container.format.name in ("hls", "dash"):
        packets = _at_playing_speed(packets)
    clock, asked = StreamClock(requested), perf_counter()
    for packet in packets:
        frames = []
        if packet.stream.index == decoder.stream.index:
            stamp = packet.pts * tick if stamped and packet.pts is not None else None
            if clock.observe(stamp, asked, perf_counter()) > MAX_LAG_SECONDS:
                raise UnreadableVideo("it sends frames faster than this machine decodes them; choose a smaller stream")
            frames = [frame for frame in decoder.decode(packet) if frame is not None]
        if frames:
            sent = clock.sent(frames[-1].pts * tick if stamped and frames[-1].pts is not None else None)
            picture = decoder.to_rgb(frames[-1])
            yield Capture(picture, estimate_exposure(sent, fps), fps, decoder.pixel_aspect)
        else:
            yield None
        asked = perf_counter()


def _at_playing_speed(packets: Iterator[Any]) -> Iterator[Any]:
    """HLS and DASH deliver seconds of video at once, and then nothing until the next segment."""
    offset = math.inf
    for packet in packets:
        if packet.dts is not None:
            stamp = packet.dts * float(packet.time_base)
            if abs(stamp + offset - perf_counter()) > MAX_LAG_SECONDS:  # the first packet, or a jump in the timestamps
                offset = perf_counter() - stamp
            sleep(max(0, stamp + offset - perf_counter()))
        yield packet
