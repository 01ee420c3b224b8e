"""What the frame loop asks of an adaptation. This base changes nothing."""

from collections.abc import Iterable, Iterator

from edge_cil_runtime.classify.engine import View
from edge_cil_runtime.stream.frames import Notice, Shot


class Adaptation:
    def __init__(self) -> None:
        self.state = "off"
        self.drift = 0.0  # the share of recent frames that look unlike the training images
        self.frozen = False
        self.notices: list[Notice] = []  # the loop takes these away

    def viewed(self, shots: Iterable[Shot]) -> Iterator[Shot]:
        """Give each shot that has pixels the view that the network is to see."""
        for shot in shots:
            if shot.pixels is not None:
                shot.view = View(shot.pixels)
            yield shot

    def observe(self, shot: Shot) -> None:
        """Learn from a shot that has been answered."""

    def rest(self, seconds: float) -> None:
        """A live loop can spare this long. Wait, if a step could use the time."""

    def freeze(self, frozen: bool = True) -> None:
        """Keep what has been learned so far, and learn no more."""
        self.frozen = frozen

    def reset(self) -> None:
        """Return to the stored values, and unfreeze."""
        self.frozen = False

    def close(self) -> None:
        pass
