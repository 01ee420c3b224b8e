"""Timing one backend, or the side-path. Each has a process of its own, so that its start-up and memory are its own."""

import logging
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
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
from edge_cil_runtime.backends.proof import prove
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.preprocess import enough_side, load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.settings import LoadSettings, StreamSettings
from edge_cil_runtime.stream.frames import Frame, Source
from edge_cil_runtime.stream.opencv import halved
from edge_cil_runtime.stream.sources import open_source

FLAT_OUT, PACED = "flat out", "camera rate"
WARM_UP_FRAMES = 5
FEWEST_SAMPLES = 5
SENSOR_INTERVAL = 0.1  # seconds


@dataclass(frozen=True)
class Span:
    stage: str
    start: float
    seconds: float
    nested: float = 0.0  # the seconds of it that count towards another stage


@dataclass
class Run:
    """All that was recorded at one pace. The readings are from while it answered whole frames."""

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
        store = Store(self.folder)
        classifier = Classifier(store.manifest(), store.get)
        with closing(self._open(store, classifier)) as backend:
            bench = _Bench(backend, classifier, self.settings, self.jetson, has_source=self.source is not None)
            bench.answer(Run(), probe_pictures(backend.network.preprocessing.size)[0])
            start_up = monotonic() - launched
            source = None if self.source is None else open_source(self.source, StreamSettings.fps)
            fps = self.settings.fps or (source.fps if source else StreamSettings.fps)
            pictures = _captured(source, self.source or "") if source else _drawn()
            with closing(pictures):
                held = list(islice(pictures, WARM_UP_FRAMES))
                for picture in held:
                    bench.answer(Run(), picture)
                live = source is not None and source.kind == "camera"
                captures = source is not None and source.kind != "folder"
                # A camera cannot go flat out, and keeps its own time.
                paced = bench.run(pictures, captures, 1 / fps, self_paced=live and not self.settings.fps)
                flat_out = bench.run(cycle(held) if live else pictures, captures and not live, 0)
            label = self.export.label if self.export else f"torch {backend.precision}"
        return Measurement(label, {FLAT_OUT: flat_out, PACED: paced}, peak_mb(), start_up, fps)

    def _open(self, store: Store, classifier: Classifier) -> Encoder:
        network = classifier.manifest.network
        if self.export is None:
            return open_encoder(store, network, classifier.norms, "torch")
        backend = open_graph(Graph(network, self.export, store.exports, store.cache))
        prove(backend, classifier.norms, self.export)  # with no fall back, which would time one form as the other
        return backend


@dataclass(frozen=True)
class AdaptationJob:
    folder: Path
    seconds: float

    def measure(self, launched: float) -> Measurement:
        from edge_cil_runtime.adapt.sidepath import time_step

        model, run = Model(self.folder, LoadSettings()), Run()
        for _ in _ticks(self.seconds, 0, fewest=3):
            seconds = time_step(model)
            run.spans.append(Span("adaptation step", perf_counter() - seconds, seconds))
        return Measurement("side-path", {FLAT_OUT: run}, peak_mb())


class _Bench:
    def __init__(
        self,
        backend: Encoder,
        classifier: Classifier,
        settings: ProfileSettings,
        jetson: Jetson | None,
        has_source: bool,
    ) -> None:
        self.backend, self.classifier, self.settings, self.jetson = backend, classifier, settings, jetson
        self.has_source, self.preprocessing = has_source, backend.network.preprocessing

    def _embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        return self.backend.encode([pixels] * len(adapters), norms, adapters)["embedding"]

    def answer(self, run: Run, picture: ImageLike) -> np.ndarray:
        """One frame, with the adapter passes that its method asks for. Returns its pixels."""
        classifier, in_passes = self.classifier, 0.0

        def adapter_passes(adapters: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            nonlocal in_passes
            with run.timing("adapter passes, as needed"):
                embeddings = self._embed(pixels, classifier.norms, adapters)
            in_passes += run.spans[-1].seconds
            return list(embeddings)

        with run.timing("frame"):
            with run.timing("preprocess"):
                if self.has_source and isinstance(picture, np.ndarray):
                    picture = halved(picture, enough_side(self.preprocessing))
                pixels = load_pixels(picture, self.preprocessing)
            with run.timing("first pass"):
                [embedding] = self._embed(pixels, classifier.norms, [classifier.first_adapter])
            start = perf_counter()
            classifier.answer(embedding, self.settings.top_k, adapter_passes)
            run.spans.append(Span("scoring", start, perf_counter() - start, in_passes))
        return pixels

    def run(self, pictures: Iterator[ImageLike], captures: bool, period: float, self_paced: bool = False) -> Run:
        run, started = Run(), perf_counter()
        with _sensing(self.jetson, run):
            for _ in _ticks(self.settings.seconds, 0 if self_paced else period):
                with (run if captures else Run()).timing("capture"):
                    picture = next(pictures)
                pixels = self.answer(run, picture)
                run.frames += 1
            run.seconds = perf_counter() - started
        for stage, work in self._forced_stages(pixels).items():
            work()
            for _ in _ticks(self.settings.seconds / 3, period):
                with run.timing(stage):
                    work()
        return run

    def _forced_stages(self, pixels: np.ndarray) -> dict[str, Callable[[], object]]:
        """What a frame may need, whether or not these frames did. Each call is a switch, as on a real stream."""
        classifier, embed = self.classifier, self._embed
        norms = classifier.norms
        counts = range(1, min(self.settings.top_k, len(classifier.specialists)) + 1)

        def adapter_passes(count: int) -> Callable[[], object]:
            adapters = [one.adapter for one in classifier.specialists[: count + 1]]
            if len(adapters) == count:
                adapters.append(adapters[0].copy())
            turns = cycle([adapters[:-1], adapters[1:]])
            return lambda: embed(pixels, norms, next(turns))

        return {
            **{adapter_stage(count): adapter_passes(count) for count in counts},
            "refit and pass": lambda: embed(pixels, norms.copy(), [classifier.first_adapter]),
        }


def adapter_stage(count: int) -> str:
    return f"adapter passes, K={count}"


def _ticks(seconds: float, period: float, fewest: int = FEWEST_SAMPLES) -> Iterator[None]:
    """A tick each period, or at once after one that ran late."""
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
    """Frames of 1280 x 720."""
    yield from cycle([picture[:180].repeat(4, axis=0).repeat(4, axis=1) for picture in probe_pictures(320)])


def _captured(source: Source, name: str) -> Generator[ImageLike, None, None]:
    """A file plays again when it ends."""
    while True:
        for item in source.read(Event()):
            if not isinstance(item, Frame):
                raise EdgeCilError(item["message"].removesuffix("; reconnecting"))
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
