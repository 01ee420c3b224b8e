"""An open model, which answers photos and learns classes."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

from edge_cil_runtime.backends import open_encoder
from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.images import ImageLike, describe
from edge_cil_runtime.inference import InferenceQueue, Priority
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.results import Result
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.snapshot import Sample, Snapshot
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")

WATCH_INTERVAL = 0.2  # seconds between checks for a new revision
CALIBRATION_PASSES = 12  # timed before the first frame, when there is a budget
HEADROOM = 1.3  # a suggested budget is this many passes, which leaves time for preprocessing

Self = TypeVar("Self", bound="Model")


class Model:
    """Threads may share it, and it picks up every change that is made to its folder."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: LoadSettings,
        open_encoder: Callable[..., Encoder] = open_encoder,
    ) -> None:
        self.store, self.settings, self._open_encoder = Store(folder), settings, open_encoder
        self.budget = None if settings.budget_ms is None else settings.budget_ms / 1000
        self._loading = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._stamp: tuple[int, ...] | None = None
        self.refresh()
        editor = self.editor = Editor(self.store)
        self.classes, self.history, self.pack, self.merge = editor.classes, editor.history, editor.pack, editor.merge
        self.rename, self.forget, self.undo, self.purge = editor.rename, editor.forget, editor.undo, editor.purge

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def snapshot(self) -> Snapshot:
        """The newest revision that has been loaded. A closed model opens again."""
        return self._snapshot or self.refresh()

    @property
    def classifier(self) -> Classifier:
        return self.snapshot.classifier

    def predict(self, image: ImageLike, name: str | None = None) -> Result:
        """Classify one image, always with the unadapted network.

        Args:
            image: A path, a file's bytes, a PIL image or an RGB array.
            name: What to call the image in the result and in errors. By default it is the path.

        Returns:
            The result, whose `label` is None for an unknown thing.

        Example:
            >>> model.predict("apple.jpg").label
            'apple'
        """
        snapshot, top_k, started = self.refresh(), self.settings.top_k, perf_counter()
        sample = Sample(load_pixels(image, snapshot.preprocessing, name), seconds=perf_counter() - started)
        [answer] = snapshot.answer([sample], top_k, Priority.REQUEST, self.deadline(started))
        path = image if isinstance(image, str | os.PathLike) else None  # the caller already holds any other kind
        return Result.of(answer, name or describe(image), top_k, perf_counter() - started, self.budget, image=path)

    def teach(self, name: str, photos: ImageLike | Sequence[ImageLike], dry_run: bool = False) -> TeachReport:
        """Add photos to a class, and create the class if it is new.

        Args:
            name: The class's name.
            photos: One image or several, in any form that `predict` takes, or folders of them.
            dry_run: Only report, and change nothing.

        Returns:
            A report on how well the class is recognised, and on what it may be confused with.

        Example:
            >>> model.teach("kiwi", ["kiwi1.jpg", "more-kiwis/"]).advice
        """
        return self.editor.teach(name, photos, self.refresh(), dry_run)

    def close(self) -> None:
        """Free the engine. Leaving a `with` block does this too.

        Example:
            >>> model.close()
        """
        with self._loading:
            snapshot, self._snapshot = self._snapshot, None
            if snapshot:
                snapshot.queue.close()
                self._close_encoder()

    def deadline(self, started: float) -> float | None:
        return None if self.budget is None else started + self.budget

    def refresh(self) -> Snapshot:
        """Load the folder's newest revision, unless it is loaded, and return it."""
        stamp, snapshot = self._stamp, self._snapshot
        if snapshot and self.store.stamp() in (stamp, None):
            return snapshot
        with self._loading:
            stamp, old = self.store.stamp(), self._snapshot
            if old and stamp == self._stamp:
                return old
            classifier = Classifier(self.store.manifest(), self.store.get, old.classifier if old else None)
            if old and old.manifest.network == classifier.manifest.network:
                self._snapshot = Snapshot(classifier, old.queue)
            else:
                self._snapshot = self._start_engine(classifier)
            self._stamp = stamp
            return self._snapshot

    def watch(self, stop: threading.Event, emit: Emit) -> None:
        """Load each new revision until `stop` is set. Run it beside a camera, so that no frame waits for one."""
        failure = ""
        while not stop.wait(WATCH_INTERVAL):
            try:
                self.refresh()
            except EdgeCilError as error:
                if failure != (failure := str(error)):
                    emit(Event("model_unreadable", f"keeping the loaded model: {error}"))

    def _start_engine(self, classifier: Classifier) -> Snapshot:
        encoder = self._open_encoder(self.store, classifier.manifest.network, classifier.norms, self.settings.backend)
        snapshot = Snapshot(classifier, InferenceQueue(encoder))
        # An engine that another network replaces is closed when the last frame that uses it is done.
        self._close_encoder = weakref.finalize(snapshot.queue, encoder.close)
        if self.budget:
            pictures = [probe_pictures(snapshot.preprocessing.size)[0]]
            for _ in range(CALIBRATION_PASSES):
                snapshot.embed(pictures)
            if (single := snapshot.queue.times.typical) > self.budget:
                log.warning("%s", _over_budget(encoder, single, self.budget))
        return snapshot


def _over_budget(encoder: Encoder, single: float, budget: float) -> str:
    remedies = [f"a budget of {math.ceil(1000 * HEADROOM * single)} ms"]
    if encoder.name == "torch":
        remedies.append("an exported model")
    if encoder.network.backbone.width > 192 and single / 3 < budget:
        remedies.append("a model trained on vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    return (
        f"one pass takes {1000 * single:.1f} ms on {encoder.name} {encoder.precision}, so every answer will miss the "
        f"budget of {1000 * budget:g} ms; what would meet it: {', or perhaps '.join(remedies)}"
    )
