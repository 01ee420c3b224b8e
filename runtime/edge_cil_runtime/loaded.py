"""An open model, which answers photos and learns classes."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from numbers import Real
from time import perf_counter
from typing import TypeVar

from edge_cil_runtime.backends import open_encoder
from edge_cil_runtime.backends.base import Encoder
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.preprocess import cut_out, picture_size
from edge_cil_runtime.detect.detector import DETECTOR
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Emit, Event
from edge_cil_runtime.found import placed
from edge_cil_runtime.images import ImageLike, describe, open_image
from edge_cil_runtime.inference import InferenceQueue, ModelClosed, Priority
from edge_cil_runtime.inspecting import Inspectors
from edge_cil_runtime.limits import DEFAULT_THRESHOLD
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.results import Result
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Roi
from edge_cil_runtime.sync.exchange import SyncReport, sync
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.peer import Peer
from edge_cil_runtime.sync.remote import RemotePeer
from edge_cil_runtime.teach.boxed import BoxedPhoto
from edge_cil_runtime.teach.draft import load_classifier
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")

WATCH_INTERVAL = 0.2  # seconds between checks for a new revision
CALIBRATION_PASSES = 12  # timed before the first frame, when there is a budget
HEADROOM = 1.3  # a suggested budget is this many times the passes, which leaves time for preprocessing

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
        self._hint: str | None = None  # the last one that was logged
        self._stamp: tuple[int, ...] | None = None
        self.refresh()
        editor = self.editor = Editor(self.store, self.refresh)
        self.classes, self.history, self.pack, self.merge = editor.classes, editor.history, editor.pack, editor.merge
        self.rename, self.forget, self.undo, self.purge = editor.rename, editor.forget, editor.undo, editor.purge
        self.photos, self.photo, self.write_photos = editor.photos, editor.photo, editor.write_photos
        self.configure, self.teach_boxes = editor.configure, editor.teach_boxes

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def snapshot(self) -> Snapshot:
        """The newest revision that has been loaded. A closed model opens again."""
        return self._snapshot or self.refresh()

    @property
    def open_snapshot(self) -> Snapshot:
        """The same, but a closed model raises ModelClosed. A stream's last frames must not open it again."""
        if snapshot := self._snapshot:
            return snapshot
        raise ModelClosed

    @property
    def classifier(self) -> Classifier:
        return self.snapshot.classifier

    def predict(
        self, image: ImageLike, name: str | None = None, roi: Roi | None = None, threshold: float = DEFAULT_THRESHOLD
    ) -> Result:
        """Classify one image, always with the unadapted network. A model that was taught boxes also finds `objects`.

        A model that inspects also gives `defect`, `anomaly_score`, `defects` and `heat_map()`.

        Args:
            image: A path, a file's bytes, a PIL image or an RGB array.
            name: What to call the image in the result and in errors. By default it is the path.
            roi: The part to look at, as x, y, width and height: in pixels, or in fractions if none is above 1.
            threshold: How certain the detector must be that something is an object, between 0 and 1.

        Returns:
            The result, whose `label` is None for an unknown thing.

        Example:
            >>> model.predict("apple.jpg").label
            'apple'
        """
        snapshot, top_k, started = self.refresh(), self.settings.top_k, perf_counter()
        if not (isinstance(threshold, Real) and 0 < threshold < 1):
            raise EdgeCilError(f"the threshold must be above 0 and below 1, not {threshold!r}")
        picture, region, corner = (image, None, (0, 0)) if roi is None else cut_out(image, roi, name)
        if snapshot.finds_objects:
            picture = open_image(picture, name=name)
        sample = replace(snapshot.sample(picture, name), seconds=perf_counter() - started)
        deadline = self.deadline(started)
        [answer] = snapshot.answer([sample], top_k, Priority.REQUEST, deadline)
        path = image if isinstance(image, str | os.PathLike) else None  # the caller already holds any other kind
        found = snapshot.find(picture, Priority.REQUEST, threshold, deadline) if snapshot.finds_objects else None
        if answer.label is None and not found and (hint := snapshot.region_hint(region)) and hint != self._hint:
            log.warning("%s", hint)
            self._hint = hint
        size = picture_size(image) if region and snapshot.inspectors else None
        answer, objects = placed(answer, corner, size), found and [one.moved(*corner, size) for one in found]
        passes = answer.passes + (0 if found is None else snapshot.passes_to_find(found))
        name, seconds = name or describe(image), perf_counter() - started
        return Result.of(
            answer, name, top_k, seconds, self.budget, image=path, region=region, objects=objects, passes=passes
        )

    def teach(
        self,
        name: str,
        photos: ImageLike | BoxedPhoto | Sequence[ImageLike | NamedImage | BoxedPhoto],
        dry_run: bool = False,
        keep_photos: bool | None = None,
        reject_rate: float | None = None,
        *,
        roi: Roi | None = None,
        empty: bool | None = None,
        inspect: bool | None = None,
        defective: bool = False,
        view: View | None = None,
    ) -> TeachReport:
        """Add photos to a class, and create the class if it is new.

        Args:
            name: The class's name.
            photos: One image or several, in any form that `predict` takes, or folders of them. Of a
                `BoxedPhoto`, this class's boxes are taught, and the model then finds objects.
            dry_run: Only report, and change nothing.
            keep_photos, reject_rate: Change these settings of the model, as `configure` does.
            roi: Teach only this part of each photo, given as for `predict`. The class remembers it.
            empty: Whether this class means that nothing is there. By default that stays as it was.
            inspect: Whether this class's photos are good parts, against which new pictures are inspected.
                By default that stays as it was.
            defective: These photos show defects of an inspected class. They sharpen its threshold.
            view: The region or zone to remember, for pictures that are already cut out of their frames.

        Returns:
            A report on how well the class is recognised, and on what it may be confused with.

        Example:
            >>> model.teach("kiwi", ["kiwi1.jpg", "more-kiwis/"]).advice
        """
        given = [photos] if isinstance(photos, BoxedPhoto) else photos
        return self.editor.teach(
            name,
            given,
            self.refresh(),
            dry_run,
            keep_photos,
            reject_rate,
            roi=roi,
            view=view,
            marks={"empty": empty, "inspect": inspect},
            defective=defective,
        )

    def sync(self, other: str | os.PathLike[str], dry_run: bool = False, token: str | None = None) -> SyncReport:
        """Bring this model and another to the same classes.

        Args:
            other: A model's folder, or the URL of a running device.
            dry_run: Only report the difference, and change nothing.
            token: The token of the device.

        Returns:
            What changed `here` and `there`.

        Example:
            >>> for change in model.sync("http://hub:8080", token="a-long-secret").here.changes:
            ...     print(change)
        """
        with open_peer(other, token) as peer:
            return sync(LocalPeer(self.editor).checked(), peer, dry_run)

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

    def refresh(self, reopen: bool = True) -> Snapshot:
        """Load the folder's newest revision, unless it is loaded, and return it."""
        stamp, snapshot = self._stamp, self._snapshot
        if snapshot and self.store.stamp() in (stamp, None):
            return snapshot
        with self._loading:
            stamp, old = self.store.stamp(), self._snapshot if reopen else self.open_snapshot
            if old and stamp == self._stamp:
                return old
            classifier = load_classifier(self.store, old.classifier if old else None)
            digests = {one.blob for name, one in classifier.manifest.fitted.items() if name == DETECTOR}
            blobs = {digest: (old and old.blobs.get(digest)) or self.store.get(digest) for digest in digests}
            inspectors = Inspectors(classifier.manifest, self.store.get, old.inspectors if old else None)
            same_network = old and old.manifest.network == classifier.manifest.network
            queue = old.queue if old and same_network else self._start_engine(classifier).queue
            self._snapshot = Snapshot(classifier, queue, blobs, inspectors or None)
            self._stamp = stamp
            return self._snapshot

    def watch(self, stop: threading.Event, emit: Emit) -> None:
        """Load each new revision until `stop` is set. Run it beside a camera, so that no frame waits for one."""
        failure = ""
        while not stop.wait(WATCH_INTERVAL):
            try:
                self.refresh(reopen=False)
            except ModelClosed:
                return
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
            passes = snapshot.passes_to_find(()) if snapshot.finds_objects else 1
            if (least := passes * snapshot.queue.times.typical) > self.budget:
                log.warning("%s", _over_budget(encoder, passes, least, self.budget))
        return snapshot


@contextmanager
def open_editor(folder: str | os.PathLike[str]) -> Iterator[Editor]:
    """Give an editor that starts an engine only if a change has photos to embed."""
    with ExitStack() as stack:
        open_model = cache(lambda: stack.enter_context(Model(folder, LoadSettings())))
        yield Editor(Store(folder), lambda: open_model().refresh())


@contextmanager
def open_peer(other: str | os.PathLike[str], token: str | None = None) -> Iterator[Peer]:
    """Give the other side of a sync: a running device for a URL, and else a model's folder."""
    if isinstance(other, str) and "://" in other:
        yield RemotePeer(other, token)
    elif not isinstance(other, str | os.PathLike):
        raise EdgeCilError(f"a sync needs a folder or a URL, not {other!r}")
    else:
        with open_editor(other) as editor:
            yield LocalPeer(editor).checked()


def _over_budget(encoder: Encoder, passes: int, least: float, budget: float) -> str:
    remedies = [f"a budget of {math.ceil(1000 * HEADROOM * least)} ms"]
    if encoder.name == "torch":
        remedies.append("an exported model")
    remedies.append("a faster backbone (to compare some, run: edge-cil backbones MODEL)")
    work, late = ("one pass takes", "answer") if passes == 1 else (f"the detector's {passes} passes take", "detection")
    return (
        f"{work} {1000 * least:.1f} ms on {encoder.name} {encoder.precision}, so every {late} will miss the "
        f"budget of {1000 * budget:g} ms; what would meet it: {', or perhaps '.join(remedies)}"
    )
