"""The model that `edge_cil.load` returns: one that also starts pipelines."""

import os
import threading
import weakref
from collections.abc import Iterable
from numbers import Real
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.settings import LoadSettings, PlasticSettings, StreamSettings
from edge_cil_runtime.sources.frames import Roi, Source
from edge_cil_runtime.sources.opening import open_source


class StreamingModel(Model):
    """A loaded model. It answers photos and streams, and learns classes.

    Example:
        >>> with edge_cil.load("shop") as model:
        ...     print(model.predict("apple.jpg").label)
    """

    def __init__(self, folder: str | os.PathLike[str], settings: LoadSettings) -> None:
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
            **options: `adapt`, `realtime`, `reuse`, `smooth` and `fps`, as for `edge-cil run`.

        Returns:
            An iterable of results, one for each answered frame. Its `stop()` ends it.

        Example:
            >>> for result in model.stream("belt.mp4"):
            ...     print(result.frame, result.label, result.confidence)
        """
        settings = StreamSettings(**options)
        if not isinstance(plastic, PlasticSettings | None):
            raise EdgeCilError(f"plastic must be an edge_cil.PlasticSettings, not {plastic!r}")
        roi = None if roi is None else _four_numbers(roi)
        self.refresh()
        source = source if isinstance(source, Source) else open_source(source, settings.fps, settings.realtime)
        pipeline = Pipeline(self, source, settings, roi, plastic, pictures, one_at_a_time)
        with self._pipelines_lock:
            self._pipelines.add(pipeline)
        return pipeline

    def freeze(self, frozen: bool = True) -> None:
        """Make every stream keep what its adaptation has learned, and learn no more.

        Args:
            frozen: False lets them learn again.

        Example:
            >>> model.freeze()
        """
        for pipeline in self._open_pipelines():
            pipeline.adaptation.freeze(frozen)

    def reset(self) -> None:
        """Make every stream drop what its adaptation has learned, and unfreeze it.

        Example:
            >>> model.reset()
        """
        for pipeline in self._open_pipelines():
            pipeline.adaptation.reset()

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


def _four_numbers(roi: Any) -> Roi:
    values = tuple(roi) if isinstance(roi, Iterable) else ()
    if len(values) != 4 or not all(isinstance(value, Real) for value in values):
        raise EdgeCilError(f"roi must be four numbers (x, y, width, height), not {roi!r}")
    x, y, width, height = map(float, values)
    return x, y, width, height
