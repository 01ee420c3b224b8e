"""The model that `edge_cil.load` returns: one that also starts pipelines."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from edge_cil_runtime.adapt.base import Adaptation
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.inference import InferenceQueue
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.settings import LoadSettings, PlasticSettings, StreamSettings
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Roi, Source
from edge_cil_runtime.sources.opening import open_source
from edge_cil_runtime.zones import FourNumbers, Zone, all_zones

Engines = weakref.WeakValueDictionary[tuple[str, str], InferenceQueue]  # by backend and the network's digest


class StreamingModel(Model):
    """A loaded model. It answers photos and streams, and learns classes.

    Example:
        >>> with edge_cil.load("shop") as model:
        ...     print(model.predict("apple.jpg").label)
    """

    def __init__(self, folder: str | os.PathLike[str], settings: LoadSettings, engines: Engines | None = None) -> None:
        """Models that are given the same `engines` share one for each network, and must be closed together."""
        self._engines = engines
        super().__init__(folder, settings)
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self._pipelines_lock = threading.Lock()

    def stream(
        self,
        source: int | str | os.PathLike[str] | Iterable[ImageLike] | Source,
        roi: Roi | None = None,
        plastic: PlasticSettings | None = None,
        pictures: bool = False,
        one_at_a_time: bool = False,
        zones: Mapping[str, Zone | Roi] | None = None,
        line: FourNumbers | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Pipeline:
        """Classify the frames of a camera, a video, a folder or any iterable of images.

        Args:
            source: A camera's number or name, a URL, a path, or an iterable of images. Every image is answered,
                unless `realtime=True` says that a generator is a live camera.
            roi: The part of the frame to classify, as x, y, width and height: in pixels, or in fractions if none is
                above 1. For a camera, the default is the region that was set on the page.
            plastic: The settings for `adapt="plastic"`.
            pictures: Keep each frame with its result, for `result.picture()`.
            one_at_a_time: Do not overlap a file's frames. That gives a camera's latency, but fewer frames a second.
            zones: Several regions by name, in place of `roi`. A `Zone` can have a model and settings of its own.
            line: Count only the items that cross this line, given as x1, y1, x2 and y2.
            name: What records call the camera. By default it is the source's name.
            **options: `adapt`, `realtime`, `reuse`, `smooth`, `fps`, `dwell` and `items`, as for `edge-cil run`.

        Returns:
            An iterable of results, one for each zone of each answered frame. Its `stop()` ends it.

        Example:
            >>> for result in model.stream("belt.mp4"):
            ...     print(result.frame, result.label, result.confidence)
        """
        settings = StreamSettings(**options)
        if not isinstance(plastic, PlasticSettings | None):
            raise EdgeCilError(f"plastic must be an edge_cil.PlasticSettings, not {plastic!r}")
        filled = all_zones(zones, Zone(roi, None, settings.dwell, settings.items, line))
        models = [zone.model or self for zone in filled.values()]
        for model in models:
            if not isinstance(model, StreamingModel):
                raise EdgeCilError(f"a zone's model must come from edge_cil.load, but it is {model!r}")
            model.refresh()
        source = source if isinstance(source, Source) else open_source(source, settings.fps, settings.realtime)
        pipeline = Pipeline(self, source, settings, filled, plastic, pictures, one_at_a_time, name)
        for model in models:
            with model._pipelines_lock:
                model._pipelines.add(pipeline)
        return pipeline

    def freeze(self, frozen: bool = True) -> None:
        """Make every stream keep what its adaptation has learned, and learn no more.

        Args:
            frozen: False lets them learn again.

        Example:
            >>> model.freeze()
        """
        for adaptation in self._adaptations():
            adaptation.freeze(frozen)

    def reset(self) -> None:
        """Make every stream drop what its adaptation has learned, and unfreeze it.

        Example:
            >>> model.reset()
        """
        for adaptation in self._adaptations():
            adaptation.reset()

    def close(self) -> None:
        """Stop every stream, and free the engine. Leaving a `with` block does this too.

        Example:
            >>> model.close()
        """
        for pipeline in self._open_pipelines():
            pipeline.stop()
        super().close()

    def _open_pipelines(self) -> list[Pipeline]:
        with self._pipelines_lock:
            return list(self._pipelines)

    def _adaptations(self) -> list[Adaptation]:
        return [zone.adaptation for pipeline in self._open_pipelines() for zone in pipeline.zones if zone.model is self]

    def _start_engine(self, classifier: Classifier) -> Snapshot:
        if self._engines is None:
            return super()._start_engine(classifier)
        key = self.settings.backend, classifier.manifest.network.digest()
        if queue := self._engines.get(key):
            self._close_encoder = weakref.finalize(queue, queue.encoder.close)
            snapshot = Snapshot(classifier, queue)
            if self.budget:  # it needs a pass's time, which a model without a budget has not measured
                snapshot.embed(list(probe_pictures(snapshot.preprocessing.size)[:1]))
            return snapshot
        snapshot = super()._start_engine(classifier)
        self._engines[key] = snapshot.queue
        return snapshot
