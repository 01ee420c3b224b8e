"""Timing one backend, or the adaptation step. Each runs in a new process, to measure its start-up and memory."""

import logging
import pickle
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count, cycle, islice
from pathlib import Path
from threading import Event, Thread
from time import monotonic, perf_counter, sleep
from typing import Any

import numpy as np

from edge_cil.demo.belt import FPS as BELT_FPS
from edge_cil.demo.belt import PARTS, crowded_belt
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
from edge_cil_runtime.results import Result
from edge_cil_runtime.settings import LoadSettings, StreamSettings
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.lines import JsonLines
from edge_cil_runtime.sinks.video import AnnotatedVideo
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.opening import open_source
from edge_cil_runtime.teach.draft import load_classifier
from edge_cil_runtime.zones import Zone

FLAT_OUT, PACED = "flat out", "camera rate"
WARM_UP_FRAMES = 5
FEWEST_SAMPLES = 5
SENSOR_INTERVAL = 0.1  # seconds

Pictures = Generator[ImageLike, None, None]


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

    def add_frames(self, results: Iterable[Result], prefix: str = "", stages: bool = True) -> int:
        """Record each frame's time and that of its stages, and return the number of frames."""
        frames = 0
        for result in results:
            start, frames = result.captured, frames + 1
            self.spans.append(Span(f"{prefix}frame", start, perf_counter() - start))
            for stage, seconds in result.answer.seconds.items() if stages else ():
                self.spans.append(Span(prefix + stage, start, seconds))
                start += seconds
        return frames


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
                Run().add_frames(_answers(model, held))
                live = source is not None and source.kind == "camera"
                captures = source is not None and source.kind != "folder"
                # A camera cannot go flat out, and keeps its own time.
                paced = self._run(model, pictures, captures, 1 / fps, self_paced=live and not self.settings.fps)
                if live:
                    pictures.close()  # or the camera's thread would go on decoding
                flat_out = self._run(model, cycle(held) if live else pictures, captures and not live, 0)
            peak = peak_mb()  # before the features' libraries are loaded
            for run, period in ((paced, 1 / fps), (flat_out, 0)):
                self._time_features(model, run, fps, period)
            label = self.export.label if self.export else f"torch {model.snapshot.encoder.precision}"
        return Measurement(label, {FLAT_OUT: flat_out, PACED: paced}, peak, start_up, fps)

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
            run.frames = run.add_frames(_answers(model, on_each_tick()))
            run.seconds = perf_counter() - started
        for stage, work in _forced_stages(model.snapshot, self.settings.top_k).items():
            work()
            for _ in _ticks(self.settings.seconds / 3, period):
                with run.timing(stage):
                    work()
        return run

    def _time_features(self, model: Model, run: Run, fps: float, period: float) -> None:
        """Time zones, outputs and items. Those whose extra is not installed are left out."""
        settings = self.settings

        def pictures(drawn: Callable[[], Pictures], seconds: float = settings.seconds / 3) -> Iterator[ImageLike]:
            with closing(_captured(open_source(self.source, fps), self.source) if self.source else drawn()) as endless:
                for _ in _ticks(seconds, period):
                    yield next(endless)

        zones = {
            str(number): Zone((number / settings.zones, 0, 1 / settings.zones, 1)) for number in range(settings.zones)
        }
        last_zones = islice(_answers(model, pictures(_drawn), zones), settings.zones - 1, None, settings.zones)
        run.add_frames(last_zones, f"{settings.zones} zones: ", stages=False)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            outputs: dict[str, Sink] = {"output: record": JsonLines(f"{folder}/records.jsonl")}
            if find_spec("av"):
                outputs["output: saved video"] = AnnotatedVideo(f"{folder}/video.mp4", fps)
            for sink in outputs.values():
                stack.callback(sink.close)
            for result in _answers(model, pictures(_drawn), fps=fps):
                for stage, sink in outputs.items():
                    with run.timing(stage):
                        sink.on_frame([result])
        if find_spec("cv2"):
            counting = {None: Zone(items=settings.items)}
            belt = pictures(_drawn_belt, settings.seconds)  # items are named only now and then
            run.add_frames(_answers(model, belt, counting, fps if self.source else BELT_FPS), "items: ")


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


def _answers(
    model: Model, pictures: Iterable[ImageLike], zones: Mapping[Any, Zone] = {}, fps: float = StreamSettings.fps
) -> Pipeline:
    """Put the pictures through the pipeline that `run` uses, with no reuse and no adaptation."""

    def read(_: Event) -> Iterator[Frame]:
        return (Frame("profile", index, index / fps, picture) for index, picture in enumerate(pictures))

    # A folder's frames are answered each by itself, and a video's can be counted.
    source = Source("profile", "video" if any(zone.items for zone in zones.values()) else "folder", fps, read)
    return Pipeline(model, source, StreamSettings(adapt="off", reuse=False), zones, one_at_a_time=True)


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


def _drawn() -> Pictures:
    """Yield drawn frames of 1280x720."""
    yield from cycle([picture[:180].repeat(4, axis=0).repeat(4, axis=1) for picture in probe_pictures(320)])


def _drawn_belt() -> Pictures:
    """Yield the demo's belt, with up to six parts in view, from the moment at which the first arrives."""
    while True:
        yield from (frame.picture for frame in islice(crowded_belt(list(PARTS)), BELT_FPS, None))


def _captured(source: Source, name: str) -> Pictures:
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
