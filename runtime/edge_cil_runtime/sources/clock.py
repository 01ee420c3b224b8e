"""When a network camera sent each frame."""

from collections import deque
from math import inf


class StreamClock:
    """Maps a stream's timestamps to this machine's clock, so that a frame that waited in a queue is known to be old.

    The packet with the smallest delay sets the offset between the two clocks. That delay itself cannot be measured.
    """

    WINDOW_SECONDS = 10.0  # older packets are forgotten, because the two clocks drift apart
    RESTART_SECONDS = 2.0  # timestamps that go back by more have started again; B-frames go back by less
    WAIT_SECONDS = 0.002  # a read that takes longer found the queues empty

    def __init__(self, requested: float) -> None:
        self._requested = requested
        self._offsets: deque[tuple[float, float]] = deque()  # (arrival, arrival - stamp), with increasing offsets
        self._caught_up, self._last_stamp = False, 0.0
        self._arrivals = deque([requested], maxlen=2)  # without timestamps, the earlier one dates a frame

    def observe(self, stamp: float | None, asked: float, arrived: float) -> float:
        """Record a packet's arrival. Return by how many seconds a backlog on this machine has delayed it."""
        waited = arrived - asked > self.WAIT_SECONDS
        self._caught_up |= waited
        if waited:
            self._arrivals.append(arrived)
        if stamp is None:
            return 0.0
        if stamp < self._last_stamp - self.RESTART_SECONDS:
            self._offsets.clear()
        self._last_stamp = stamp
        while self._offsets and self._offsets[-1][1] >= arrived - stamp:
            self._offsets.pop()
        self._offsets.append((arrived, arrived - stamp))
        while waited and self._offsets[0][0] < arrived - self.WINDOW_SECONDS:
            self._offsets.popleft()
        return 0.0 if waited else arrived - stamp - self._offsets[0][1]

    def sent(self, stamp: float | None) -> float:
        """Return when the frame with this timestamp left the camera, erring on the early side."""
        if not self._caught_up:  # these frames were buffered while the stream was being opened
            return self._requested
        return self._arrivals[0] if stamp is None or not self._offsets else stamp + self._offsets[0][1]


class StallFilter:
    """Finds the old pictures that arrive in a burst after a stall.

    A frame's `time` is that of its arrival. With such a picture, things would seem to rest during the stall and to
    jump after it, and a counter would take each for its neighbour.
    """

    STALL_SECONDS, STALL = 1.0, 4  # a stall lasts this long, and this many times the interval before it
    BURST_SECONDS = 1.0  # pictures that are still old after this long are from a stream that stays behind

    def __init__(self) -> None:
        self._last, self._interval, self._burst_end = inf, inf, -inf

    def is_held_back(self, captured: float, now: float) -> bool:
        if now - self._last > max(self.STALL_SECONDS, self.STALL * self._interval):
            self._burst_end = now + self.BURST_SECONDS
        self._last, self._interval = now, abs(now - self._last)
        return now < self._burst_end and now - captured > self.STALL_SECONDS
