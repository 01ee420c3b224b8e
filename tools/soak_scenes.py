"""Cameras for `soak` that show drawn parts, and know which parts they have shown."""

import io
import threading
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from edge_cil.demo.belt import DAMAGED, EMPTY, FRAMES_PER_PART, belt_frames, crowded_belt

ON_BELT = ("gear", "nut", "bracket", DAMAGED + "gear", "fuse", "washer")
ON_SCALE = ("fuse", "gear", "bracket")
EMPTY_FRAMES, RESTING_FRAMES = 15, 30  # on the scale
REPORTING_FRAMES = 12  # an item that is last seen this soon after the start of a loop belongs to the one before

Record = dict[str, Any]


def centred(names: Sequence[str]) -> list[np.ndarray]:
    return [frame.picture for frame in belt_frames(names)][FRAMES_PER_PART // 2 :: FRAMES_PER_PART]


def belt_loop() -> list[np.ndarray]:
    return [frame.picture for frame in crowded_belt(ON_BELT)]


def scale_loop() -> list[np.ndarray]:
    empty, *parts = centred([EMPTY, *ON_SCALE])
    return [picture for part in parts for picture in [empty] * EMPTY_FRAMES + [part] * RESTING_FRAMES]


def time_of(record: Record) -> float:
    return datetime.fromisoformat(record["timestamp"]).timestamp()


def when_seen(item: Record, frames: Sequence[Record]) -> float:
    """Return when an item was last seen, which is seconds before its `timestamp` if the site had stalled.

    `ended` counts from the start of a run. That is the run of the camera's frame before the item, or of the one after.
    """
    reported = time_of(item)
    after = bisect(frames, reported, key=time_of)
    moments = [time_of(one) - one["time"] + item["ended"] for one in frames[max(0, after - 1) : after + 1]]
    return max((moment for moment in moments if moment < reported + 1), default=reported)


class Loop(NamedTuple):
    start: float  # as Unix times
    end: float
    labels: list[str | None]  # of its items


@dataclass
class Score:
    shown: int = 0  # parts in the loops that the run saw from start to end
    missed: int = 0  # of those
    passed_defects: int = 0  # of those
    surplus: int = 0  # items that no part explains, in all loops
    wrong: list[Loop] = field(default_factory=list)


class LoopCamera(ThreadingHTTPServer):
    """Serves a loop of pictures as MJPEG. The loop goes on while the camera is away, as a real belt does."""

    def __init__(self, pictures: Iterable[np.ndarray], parts: Sequence[str], fps: int) -> None:
        super().__init__(("127.0.0.1", 0), _Viewer)
        self.url, self.parts, self.fps = f"http://127.0.0.1:{self.server_port}/video", parts, fps
        self.jpegs, self.position = list(map(to_jpeg, pictures)), 0
        self.failure: str | None = None  # "unplugged" ends connections, and "silent" keeps them open
        self.halted = False  # the belt stands still
        self._loop_starts = [time.time()]
        self._blind: list[tuple[float, float]] = []  # the spans in which the run could not see
        for work in (self.serve_forever, self._advance):
            threading.Thread(target=work, daemon=True).start()

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Parts may be missed in the loops that this block touches, but none may be counted twice."""
        start = time.time()
        yield
        self._blind.append((start, time.time()))

    def was_seen(self, start: float, end: float) -> bool:
        return not any(lost < end and start < back for lost, back in self._blind)

    def score(self, items: Iterable[Record], frames: Sequence[Record]) -> Score:
        by_loop, score, delay = defaultdict(list), Score(), REPORTING_FRAMES / self.fps
        for item in items:
            by_loop[max(0, bisect(self._loop_starts, when_seen(item, frames) - delay) - 1)].append(item["item"])
        truth = Counter(part.removeprefix(DAMAGED) for part in self.parts)
        for loop, (start, end) in enumerate(zip(self._loop_starts, [*self._loop_starts[1:], np.inf], strict=True)):
            found = by_loop[loop]
            labels = Counter(item["label"] for item in found)
            unknown, missing = labels.pop(None, 0), (truth - labels).total()
            surplus, missed = (labels - truth).total() + max(0, unknown - missing), 0
            passed = 0
            if end < np.inf and self.was_seen(start, end + delay):
                defects = sum(part.startswith(DAMAGED) for part in self.parts)
                score.shown, missed = score.shown + len(self.parts), max(0, missing - unknown)
                passed = max(0, defects - sum(item.get("defect") is True for item in found))
            score.surplus, score.missed = score.surplus + surplus, score.missed + missed
            score.passed_defects += passed
            if surplus or missed or passed:
                score.wrong.append(Loop(start, end + delay, [item["label"] for item in found]))
        return score

    def _advance(self) -> None:
        while True:
            time.sleep(1 / self.fps)
            if not self.halted:
                self.position = (self.position + 1) % len(self.jpegs)
                self._loop_starts += [] if self.position else [time.time()]


class _Viewer(BaseHTTPRequestHandler):
    server: LoopCamera

    def do_GET(self) -> None:
        camera = self.server
        if camera.failure == "unplugged":
            return
        self.send_response_only(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(ConnectionError):
            while camera.failure != "unplugged":
                jpeg = camera.jpegs[camera.position]
                if not camera.failure:
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    self.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(1 / camera.fps)


def to_jpeg(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=90)
    return file.getvalue()
