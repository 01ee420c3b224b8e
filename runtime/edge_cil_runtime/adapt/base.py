"""What the frame loop asks of an adaptation, and what all modes share. This base changes nothing."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter

from edge_cil_runtime.adapt.worker import Worker
from edge_cil_runtime.classify.engine import View
from edge_cil_runtime.stream.frames import Notice, Shot

NO_TORCH = "torch is not installed, so LayerNorm is not adapting"


class Adaptation:
    """`freeze` and `reset` may be called from any thread; all else runs on the loop's."""

    def __init__(self, background: bool = False) -> None:
        self.notices: list[Notice] = []  # the loop takes these away
        self._worker = Worker(background)
        self._frozen = self._failed = self._reset_wanted = False

    @property
    def drift(self) -> float:
        """The share of recent frames that look unlike the training images."""
        return 0.0

    @property
    def state(self) -> str:
        return "failed" if self._failed else "frozen" if self._frozen else self._activity()

    def viewed(self, shots: Iterable[Shot]) -> Iterator[Shot]:
        """Give each shot that has pixels the view that the network is to see."""
        for shot in shots:
            started = perf_counter()
            self._between_frames()
            if shot.pixels is not None:
                shot.view = View(shot.pixels) if self._failed else self._view(shot)
            shot.seconds += perf_counter() - started
            yield shot

    def observe(self, shot: Shot) -> None:
        """Take note of a shot that has been answered, and unless frozen, learn from it."""
        if not self._failed:
            self._guarded(lambda: self._learn(shot))

    def rest(self, shot: Shot, seconds: float) -> None:
        """A live loop can spare this long. Wait, if a step could use the time; a reused frame left it that already."""
        if not shot.reused:
            self._worker.rest(seconds)

    def freeze(self, frozen: bool = True) -> None:
        """Keep what has been learned so far, and learn no more."""
        self._frozen = frozen

    def reset(self) -> None:
        """Return to the stored values by the next frame, and unfreeze."""
        self._frozen, self._reset_wanted = False, True

    def close(self) -> None:
        self._worker.close()

    def _activity(self) -> str:
        return "off"

    def _view(self, shot: Shot) -> View:
        assert shot.pixels is not None
        return View(shot.pixels)

    def _learn(self, shot: Shot) -> None:
        pass

    def _forget(self) -> None:
        pass

    def _between_frames(self) -> None:
        if self._reset_wanted:
            self._reset_wanted = self._failed = False
            self._worker.abandon()
            self._forget()
        if not self._frozen:
            self._guarded(self._worker.collect)

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # whatever befalls the side-path, the camera must go on
            self._failed = True
            message = f"adaptation stopped, and the stream goes on unadapted: {error}"
            self.notices.append({"event": "adaptation_failed", "message": message})
