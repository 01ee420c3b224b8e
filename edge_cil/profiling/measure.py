"""Timing one backend, or the adaptation step. Each runs in a new process, to measure its start-up and memory."""

import logging
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from pathlib import Path
from threading import Event, Thread
from time import monotonic, perf_counter, sleep

import numpy as np

from edge_cil.jetson import Jetson, Reading
from edge_cil.profiling.memory import peak_mb
from edge_cil.profiling.settings import ProfileSettings
from edge_cil_runtime.backends import open_encoder, open_graph
from edge_cil_runtime.backends.base import Encoder, Graph
from edge_cil_runtime.backends.parity import check_parity
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.inference import Job, Priority
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.settings import LoadSettings, StreamSettings
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.opening import open_source
from edge_cil_runtime.teach.draft import load_classifier

FLAT_OUT, PACED = "flat out", "camera rate"
WARM_UP_FRAMES = 5
FEWEST_SAMPLES = 5
SENSOR_INTERVAL = 0.1  # seconds


@dataclass(frozen=True)
class Span:
    stage: str
    start: float
    seconds: float


@dataclass
class Run:
    """Everything that was recorded at one pace. The sensors were read while frames were being answered."""

    spans: list[Span] = field(default_factory=list)
    readings: list[tuple[float, Reading]] = field(default_factory=list)
    frames: int = 0
    seconds: float = 0.0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.spans.append(Span(stage, start, perf_counter() - start))


@dataclass(frozen=True)
class Measurement:
    label: str
    runs: dict[str, Run]  # by pace
    peak_mb: float | None
    start_up: float | None = None  # seconds from launch to the first answer
    fps: float | None = None  # the camera's rate


@dataclass(frozen=True)
class BackendJob:
    folder: Path
    export: Export | None  # None is torch
    source: str | None
    settings: ProfileSettings
    jetson: Jetson | None

    def measure(self, launched: float) -> Measurement:
        with Model(self.folder, LoadSettings(top_k=self.settings.top_k), self._open) as model:
            model.predict(probe_pictures(model.snapshot.preprocessing.size)[0])
            start_up = monotonic() - launched
            source = None if self.source is None else open_source(self.source, StreamSettings.fps)
            fps = self.settings.fps or (source.fps if source else StreamSettings.fps)
            pictures = _captured(source, self.source or "") if source else _drawn()
            with closing(pictures):
                held = list(islice(pictures, WARM_UP_FRAMES))
                _answer(model, held, Run())
                live = source is not None and source.kind == "camera"
                captures = source is not None and source.kind != "folder"
                # A camera cannot go flat out, and keeps its own time.
                paced = self._run(model, pictures, captures, 1 / fps, self_paced=live and not self.settings.fps)
                if live:
                    pictures.close()  # or the camera's thread would go on decoding
                flat_out = self._run(model, cycle(held) if live else pictures, captures and not live, 0)
            label = self.export.label if self.export else f"torch {model.snapshot.encoder.precision}"
        return Measurement(label, {FLAT_OUT: flat_out, PACED: paced}, peak_mb(), start_up, fps)

    def _open(self, store: Store, network: Network, norms: np.ndarray, _backend: str) -> Encoder:
        if self.export is None:
            return open_encoder(store, network, norms, "torch")
        encoder = open_graph(Graph(network, self.export, store.exports, store.cache))
        check_parity(encoder, norms, self.export)  # a fallback here would time one form of the engine as another
        return encoder

    def _run(
        self, model: Model, pictures: Iterator[ImageLike], captures: bool, period: float, self_paced: bool = False
    ) -> Run:
        run, started = Run(), perf_counter()

        def on_each_tick() -> Iterator[ImageLike]:
            for _ in _ticks(self.settings.seconds, 0 if self_paced else period):
                with (run if captures else Run()).timing("capture"):
                    picture = next(pictures)
                yield picture

        with _sensing(self.jetson, run):
            _answer(model, on_each_tick(), run)
            run.seconds = perf_counter() - started
        for stage, work in _forced_stages(model.snapshot, self.settings.top_k).items():
            work()
            for _ in _ticks(self.settings.seconds / 3, period):
                with run.timing(stage):
                    work()
        return run


@dataclass(frozen=True)
class AdaptationJob:
    folder: Path
    seconds: float

    def measure(self, launched: float) -> Measurement:
        from edge_cil_runtime.adapt.gradients import time_step

        store, run = Store(self.folder), Run()
        classifier = load_classifier(store)
        for _ in _ticks(self.seconds, 0, fewest=3):
            seconds = time_step(store, classifier)
            run.spans.append(Span("adaptation step", perf_counter() - seconds, seconds))
        return Measurement("adaptation", {FLAT_OUT: run}, peak_mb())


def _answer(model: Model, pictures: Iterable[ImageLike], run: Run) -> None:
    """Put the pictures through the pipeline that `run` uses, and record the time that it spent on each stage."""

    def read(_: Event) -> Iterator[Frame]:
        return (Frame("profile", index, 0, picture) for index, picture in enumerate(pictures))

    source = Source("profile", "folder", StreamSettings.fps, read)  # a folder's frames are neither reused nor adapted
    for result in Pipeline(model, source, StreamSettings(), one_at_a_time=True):
        start = result.captured
        run.spans.append(Span("frame", start, perf_counter() - start))
        for stage, seconds in result.answer.seconds.items():
            run.spans.append(Span(stage, start, seconds))
            start += seconds
        run.frames += 1


def _forced_stages(snapshot: Snapshot, top_k: int) -> dict[str, Callable[[], object]]:
    """Return the work that a frame may need, whether or not these frames did. Each call switches, as a stream does."""
    classifier, pixels = snapshot.classifier, probe_pictures(snapshot.preprocessing.size)[0]

    def adapter_passes(count: int) -> Callable[[], object]:
        adapters = [classifier.adapters[task.adapter] for task in classifier.tasks[: count + 1]]
        if len(adapters) == count:
            adapters.append(adapters[0].copy())
        jobs = [Job(pixels, classifier.norms, adapter) for adapter in adapters]
        turns = cycle([jobs[:-1], jobs[1:]])
        return lambda: snapshot.queue.encode(next(turns), Priority.CAMERA)

    counts = range(1, min(top_k, len(classifier.tasks)) + 1)
    return {
        **{adapter_stage(count): adapter_passes(count) for count in counts},
        "refit and pass": lambda: snapshot.embed([pixels], norms=classifier.norms.copy()),
    }


def adapter_stage(count: int) -> str:
    return f"adapter passes, K={count}"


def _ticks(seconds: float, period: float, fewest: int = FEWEST_SAMPLES) -> Iterator[None]:
    """Yield once every period, or at once after a tick that ran late."""
    end = perf_counter() + seconds
    for number in count():
        tick = perf_counter()
        if tick >= end and number >= fewest:
            return
        yield
        if (left := tick + period - perf_counter()) > 0:
            sleep(left)


@contextmanager
def _sensing(jetson: Jetson | None, run: Run) -> Iterator[None]:
    stop = Event()

    def sense() -> None:
        while jetson:
            run.readings.append((perf_counter(), jetson.read()))
            if stop.wait(SENSOR_INTERVAL):
                return

    thread = Thread(target=sense, name="sensors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _drawn() -> Generator[ImageLike, None, None]:
    """Yield drawn frames of 1280x720."""
    yield from cycle([picture[:180].repeat(4, axis=0).repeat(4, axis=1) for picture in probe_pictures(320)])


def _captured(source: Source, name: str) -> Generator[ImageLike, None, None]:
    """Yield a source's pictures. A file starts again when it ends."""
    while True:
        for item in source.read(Event()):
            if not isinstance(item, Frame):
                raise EdgeCilError(item.message.removesuffix("; reconnecting"))
            yield item.picture
        source = open_source(name, source.fps)


def work(exchange: str) -> None:
    """In the new process: replace the job in this file by its measurement, or its error's message."""
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    logging.getLogger("edge_cil").setLevel(logging.INFO)
    job, launched = pickle.loads(Path(exchange).read_bytes())
    try:
        result = job.measure(launched)
    except (EdgeCilError, OSError) as error:
        result = str(error)
    except KeyboardInterrupt:
        result = "stopped"
    Path(exchange).write_bytes(pickle.dumps(result))
