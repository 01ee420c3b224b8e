"""A model in use."""

import logging
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from edge_cil_runtime.adapt import create_adaptation
from edge_cil_runtime.backends import open_encoder
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.classify.engine import Engine, View
from edge_cil_runtime.classify.prediction import Prediction
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.images import ImageLike, describe
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.settings import LoadSettings, PlasticSettings, StreamSettings
from edge_cil_runtime.stream.frames import Source
from edge_cil_runtime.stream.loop import Roi, Stream
from edge_cil_runtime.stream.sources import open_source
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.report import TeachReport

log = logging.getLogger("edge_cil")

TIMED_PASSES = 12  # before the first frame under a budget
HEADROOM = 1.3  # over a pass, for preprocessing and the odd slow one


@dataclass(frozen=True)
class _State:
    """Replaced as a whole, so that no frame sees half of a change."""

    stamp: tuple[int, ...]
    classifier: Classifier
    engines: dict[bool, Engine] = field(default_factory=dict)  # by whether they are parallel


class Model:
    """Answers images and streams, and takes up every change to its folder. Threads may share it."""

    def __init__(self, folder: str | os.PathLike[str], settings: LoadSettings) -> None:
        self.store, self.settings = Store(folder), settings
        self.budget = None if settings.budget_ms is None else settings.budget_ms / 1000
        self._loading = threading.RLock()
        self._state = self._read()
        self._stream: Stream | None = None
        editor = self.editor = Editor(self.store)
        self.classes, self.history, self.pack, self.merge = editor.classes, editor.history, editor.pack, editor.merge
        self.rename, self.forget, self.undo, self.purge = editor.rename, editor.forget, editor.undo, editor.purge

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._stream:
            self._stream.stop()
        engines = set(self._state.engines.values())
        self._state.engines.clear()
        for engine in engines:
            engine.close()

    @property
    def classifier(self) -> Classifier:
        return self._state.classifier

    def predict(self, image: ImageLike, name: str | None = None) -> Prediction:
        """Answer a path, a file's bytes, a PIL image or an RGB array, always with the unadapted network."""
        self.refresh()
        self.warm_up()
        started = perf_counter()
        pixels = load_pixels(image, self.classifier.manifest.network.preprocessing, name)
        answer = self.answer(View(pixels), started)
        return self.describe(answer, name or describe(image), perf_counter() - started)

    def stream(
        self,
        source: int | str | os.PathLike[str] | Source,
        roi: Roi | None = None,
        plastic: PlasticSettings | None = None,
        **options: Any,
    ) -> Stream:
        """A camera's, video's or folder's predictions, to iterate over. `options` are `StreamSettings`."""
        settings = StreamSettings(**options)
        self.refresh()
        source = source if isinstance(source, Source) else open_source(source, settings.fps)
        mode = settings.adapt or ("off" if source.kind == "folder" else "continual")
        live = source.is_live(settings.realtime)
        self._stream = Stream(self, source, settings, create_adaptation(mode, self, live, plastic), roi)
        return self._stream

    def teach(self, name: str, photos: ImageLike | Sequence[ImageLike], dry_run: bool = False) -> TeachReport:
        """Add photos, or folders of them, to a class, new or not."""
        self.refresh()
        return self.editor.teach(name, photos, self.classifier, self.warm_up(), dry_run)

    def freeze(self, frozen: bool = True) -> None:
        """Keep the running stream's adaptation as it stands."""
        if self._stream:
            self._stream.adaptation.freeze(frozen)

    def reset(self) -> None:
        """Return the running stream to the stored values."""
        if self._stream:
            self._stream.adaptation.reset()

    def answer(self, view: View, started: float, parallel: bool = False) -> Answer:
        state = self._state
        deadline = None if self.budget is None else started + self.budget
        return self._engine(state, parallel).answer(state.classifier, view, self.settings.top_k, deadline)

    def loaded_engine(self) -> Engine:
        """Whichever is loaded already, for the odd pass that is not worth a second one."""
        state = self._state
        return self._engine(state, min(state.engines, default=False))

    def describe(self, answer: Answer, source: str, seconds: float) -> Prediction:
        return Prediction.of(answer, source, self.settings.top_k, seconds, self.settings.budget_ms)

    def warm_up(self, parallel: bool = False) -> Engine:
        """Load the engine now, instead of for the first frame."""
        return self._engine(self._state, parallel)

    def refresh(self) -> None:
        """Take up the folder's newest revision."""
        if self.store.stamp() in (self._state.stamp, None):
            return
        with self._loading:
            old = self._state
            if self.store.stamp() == old.stamp:
                return
            new = self._read(old.classifier)
            same = new.classifier.manifest.network == old.classifier.manifest.network
            for parallel, engine in list(old.engines.items()):
                new.engines[parallel] = engine if same else self._engine(new, parallel)
            self._state = new

    def _read(self, before: Classifier | None = None) -> _State:
        stamp = self.store.stamp()
        return _State(stamp or (), Classifier(self.store.manifest(), self.store.get, before))

    def _engine(self, state: _State, parallel: bool) -> Engine:
        if parallel not in state.engines:
            with self._loading:
                if parallel not in state.engines:
                    other = state.engines.get(not parallel)
                    shared = other
                    state.engines[parallel] = shared or self._start_engine(state.classifier, parallel)
        return state.engines[parallel]

    def _start_engine(self, classifier: Classifier, parallel: bool) -> Engine:
        network = classifier.manifest.network
        engine = Engine(open_encoder(self.store, network, classifier.norms, self.settings.backend))
        if self.budget:
            pixels = probe_pictures(network.preprocessing.size)[0]
            for _ in range(TIMED_PASSES):
                engine.embed(pixels, classifier.norms, [classifier.first_adapter])
            if engine.cost.typical > self.budget:
                log.warning("%s", _over_budget(engine, self.budget))
        return engine


def _over_budget(engine: Engine, budget: float) -> str:
    backend, single = engine.backend, engine.cost.typical
    cures = [f"a budget of {math.ceil(1000 * HEADROOM * single)} ms"]
    if backend.name == "torch":
        cures.append("an exported model")
    if backend.network.backbone.width > 192 and single / 3 < budget:
        cures.append("a model trained on vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    return (
        f"one pass takes {1000 * single:.1f} ms on {backend.name} {backend.precision}, so every answer will miss the "
        f"budget of {1000 * budget:g} ms; what would meet it: {', or perhaps '.join(cures)}"
    )
