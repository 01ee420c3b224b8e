"""What a pipeline asks of an adaptation, and what all modes share. This base class changes nothing."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TypeVar

from edge_cil_runtime.adapt.jobs import JobRunner
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.model.manifest import Backbone
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.snapshot import Sample, Snapshot


def obstacle_to_steps(backbone: Backbone) -> str | None:
    """Return why LayerNorm cannot adapt here, if it cannot."""
    if not backbone.is_tunable:
        return backbone.limitation
    missing = [name for name in ("torch", "timm")[: 2 if backbone.timm else 1] if not is_installed(name)]
    return f"{missing[0]} is not installed, so LayerNorm is not adapting" if missing else None


Value = TypeVar("Value")


@dataclass(frozen=True)
class Context:
    """What an adaptation knows of the pipeline that it runs in."""

    store: Store
    live: bool  # whether frames come on a clock, so that slow work must run beside them
    budget: float | None  # in seconds
    emit: Emit
    stop: threading.Event  # once it is set, slow work should give up


class Adaptation:
    """Any thread may call `freeze` and `reset`. Only the pipeline's thread calls the rest."""

    batch_size: int | None = None  # the number of frames that `prepare` needs at once, if it matters
    sees_crops = False  # whether its samples are the crops of objects, and not whole frames

    def __init__(self, context: Context, *runners: JobRunner) -> None:
        self._context, self._runners = context, runners
        self._frozen = self._failed = self._reset_wanted = False

    @property
    def drift(self) -> float:
        """The fraction of recent frames that look unlike the training images."""
        return 0.0

    @property
    def state(self) -> str:
        return "failed" if self._failed else "frozen" if self._frozen else self._activity()

    def prepare(self, snapshot: Snapshot, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples as the network is to see them. A camera has reserved the engine, so do not use it here."""
        started, prepared = perf_counter(), samples
        if self._reset_wanted:
            self._reset_wanted = self._failed = False
            self._forget()
        if not self._frozen:
            for runner in self._runners:
                self._guarded(runner.collect)
        if samples and not self._failed:
            prepared = self._guarded(lambda: self._prepare(snapshot, samples)) or samples
        each = (perf_counter() - started) / max(1, len(samples))
        return [replace(one, seconds=original.seconds + each) for one, original in zip(prepared, samples, strict=True)]

    def observe(self, snapshot: Snapshot, sample: Sample, answer: Answer) -> None:
        """Take note of a prepared sample's answer, and unless frozen, learn from it."""
        if not self._failed:
            self._guarded(lambda: self._learn(snapshot, sample, answer))

    def freeze(self, frozen: bool = True) -> None:
        """Keep what has been learned so far, and learn no more."""
        self._frozen = frozen

    def reset(self) -> None:
        """Return to the stored values by the next frame, and unfreeze."""
        self._frozen, self._reset_wanted = False, True

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _activity(self) -> str:
        return "off"

    def _prepare(self, snapshot: Snapshot, samples: Sequence[Sample]) -> Sequence[Sample]:
        return samples

    def _learn(self, snapshot: Snapshot, sample: Sample, answer: Answer) -> None:
        pass

    def _forget(self) -> None:
        pass

    def _guarded(self, action: Callable[[], Value]) -> Value | None:
        try:
            return action()
        except Exception as error:  # whatever happens to adaptation, the camera must go on
            self._failed = True
            self._forget()
            if not self._context.stop.is_set():
                message = f"adaptation stopped, and the stream goes on unadapted: {error}"
                self._context.emit(Event("adaptation_failed", message))
            return None
