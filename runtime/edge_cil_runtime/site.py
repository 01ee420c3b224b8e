"""Several cameras in one process, on one engine for each network."""

import logging
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from queue import Queue

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.pipeline.streaming import Engines, StreamingModel
from edge_cil_runtime.results import Result
from edge_cil_runtime.running import outputs_attached
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.site_file import CameraPlan, SitePlan, at
from edge_cil_runtime.sources.frames import Source
from edge_cil_runtime.sources.opening import looped, open_source
from edge_cil_runtime.sources.patient import is_live, patient_camera

log = logging.getLogger("edge_cil")


class Site:
    """The cameras of a site file, with their models and outputs. Iterate over it once for all their results.

    Example:
        >>> with edge_cil.load_site("site.toml") as site:
        ...     for result in site:
        ...         print(result.camera, result.zone, result.label)
    """

    def __init__(self, plan: SitePlan, print_labels: bool = False) -> None:
        self.cameras: dict[str, Pipeline] = {}
        self._models: dict[tuple[str, LoadSettings], StreamingModel] = {}
        self._engines = Engines()
        with ExitStack() as self._opened, at(plan.path):
            for name, camera in plan.cameras.items():
                with at(f"cameras.{name}"):
                    self.cameras[name] = self._start(name, camera)
            if len(self.cameras) > 1:
                for model in self._models.values():
                    model.snapshot.encoder.save_memory()
            if any(pipeline.takes_turns for pipeline in self.cameras.values()):
                for pipeline in self.cameras.values():  # or one without a budget would make the others miss theirs
                    pipeline.takes_turns = True
            outputs = {self.cameras[name]: camera.outputs for name, camera in plan.cameras.items()}
            self.link = self._opened.enter_context(outputs_attached(outputs, plan.outputs, print_labels))
            self._opened = self._opened.pop_all()

    def __enter__(self) -> "Site":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Result]:
        results = together(list(self.cameras.values()))
        self._opened.callback(results.close)
        return results

    def stop(self) -> None:
        """End every camera's stream. Any thread or signal handler may call this.

        Example:
            >>> threading.Timer(60, site.stop).start()
        """
        for pipeline in self.cameras.values():
            pipeline.stop()

    def close(self) -> None:
        """Stop the cameras, finish the outputs and free the engines. Leaving a `with` block does this too.

        Example:
            >>> site.close()
        """
        self.stop()
        self._opened.close()

    def _start(self, name: str, camera: CameraPlan) -> Pipeline:
        zones = {key: replace(zone, model=self._load(zone.model, camera.loading)) for key, zone in camera.zones.items()}
        return Pipeline(next(iter(zones.values())).model, _open(camera), camera.streaming, zones, name=name)

    def _load(self, folder: str, settings: LoadSettings) -> StreamingModel:
        key = os.path.realpath(folder), settings
        if key not in self._models:
            self._models[key] = self._opened.enter_context(StreamingModel(folder, settings, self._engines))
        return self._models[key]


def _open(camera: CameraPlan) -> Source:
    """A camera that is away must not keep the others from starting."""
    opener = patient_camera if is_live(camera.source) else looped if camera.loop else open_source
    return opener(camera.source, camera.streaming.fps)


def together(pipelines: Sequence[Pipeline]) -> Generator[Result, None, None]:
    """Run each pipeline on a thread. One that fails is reported at once, and raised when the others have ended."""
    results: Queue[Result | None] = Queue(len(pipelines))  # None says that a pipeline has ended
    errors: list[BaseException] = []
    running = len(pipelines)

    def run(pipeline: Pipeline) -> None:
        try:
            with at(f"cameras.{pipeline.name}"):
                for result in pipeline:
                    results.put(result)
        except BaseException as error:
            errors.append(error)
            if not isinstance(error, EdgeCilError):  # such as a closed pipe, which concerns them all
                for other in pipelines:
                    other.stop()
            elif running > 1:
                log.warning("%s; the other cameras go on", error)
        results.put(None)

    for pipeline in pipelines:
        threading.Thread(target=run, args=(pipeline,), name="camera", daemon=True).start()
    try:
        while running:
            if result := results.get():
                yield result
            else:
                running -= 1
    finally:
        for pipeline in pipelines:
            pipeline.stop()
        while running:
            running -= results.get() is None
    if errors:
        unexpected = (error for error in errors if not isinstance(error, EdgeCilError))
        raise next(unexpected, None) or EdgeCilError("\n".join(map(str, errors)))
