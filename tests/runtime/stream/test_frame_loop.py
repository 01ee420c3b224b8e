import gc
import shutil
import threading
import weakref
from dataclasses import replace
from itertools import groupby, islice

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.stream import sinks, sources
from edge_cil_runtime.stream.frames import Frame, Source
from edge_cil_runtime.stream.live import newest
from edge_cil_runtime.stream.sinks import Background, Sink
from tests.rig import StandInCamera, running, until


class Recorder(Sink):
    def __init__(self, gate=None):
        super().__init__()
        self.frames, self.events, self.gate = [], [], gate

    def answer(self, shot, prediction):
        if self.gate:
            self.gate.wait()
        self.frames.append(prediction.frame)

    def notice(self, notice):
        self.events.append(notice["event"])


def played(pictures, fps=10):
    frames = [Frame("clip", index, index / fps, np.asarray(picture)) for index, picture in enumerate(pictures)]
    return Source("clip", "video", fps, lambda _: iter(frames))


def test_a_slow_consumer_gets_the_newest_frame_and_none_twice():
    allowed, offered = threading.Semaphore(0), threading.Semaphore(0)

    def camera():
        for burst in range(5):
            allowed.acquire()
            yield from (Frame("", 6 * burst + n, 0, b"") for n in range(6))
            offered.release()

    def six_frames_pass():
        allowed.release()
        offered.acquire()

    def after_a_first_frame():
        yield Frame("", -1, 0, b"")
        yield from camera()

    taken = []
    for frame in newest(after_a_first_frame(), threading.Event()):
        taken.append(frame.index)
        if len(taken) <= 5:
            six_frames_pass()
    assert taken == [-1, 5, 11, 17, 23, 29]


def test_a_frame_that_comes_while_the_engine_is_awaited_is_the_one_taken():
    waiting, offered = threading.Event(), threading.Event()

    def camera():
        yield Frame("", 0, 0, b"")
        waiting.wait()
        yield Frame("", 1, 0, b"")
        offered.set()

    def get_ready():
        waiting.set()
        offered.wait()

    assert [frame.index for frame in newest(camera(), threading.Event(), get_ready)] == [1]


def test_an_unplugged_camera_gives_an_event_and_is_opened_again_with_back_off(monkeypatch):
    class Capture:
        def __init__(self, *sizes):
            self.reads, self.released = [(True, np.zeros((*size, 3), np.uint8)) for size in sizes], False

        def read(self):
            return self.reads.pop(0) if self.reads else (False, None)

        def get(self, _):
            return 30

        def release(self):
            self.released = True

    class Clock(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)

    def open_camera(_):
        if (capture := attempts.pop(0)) is None:
            raise EdgeCilError("unplugged")
        return capture

    first, waits = Capture((4, 4)), []
    attempts = [first, *[None] * 4, Capture(), Capture((8, 6))]
    monkeypatch.setattr(sources, "open_camera", open_camera)
    before, lost, back, after = islice(sources.open_source(0, 30).read(Clock()), 4)
    assert (lost["event"], back["event"], first.released) == ("camera_lost", "camera_back", True)
    assert (before.index, after.index, after.picture.shape) == (0, 1, (8, 6, 3))
    assert waits == [0.1, 0.2, 0.4, 0.8, 1, 1]


def test_a_video_is_read_whole_and_repeats_exactly(real, video):
    def answers(parallel):
        stream = model.stream(video, adapt="off")
        stream.parallel = parallel
        return [replace(prediction, latency_ms=0, age_ms=0) for prediction in stream]

    with edge_cil.load(real) as model:
        first, second, serial = answers(True), answers(True), answers(False)
    assert first == second and [one.label for one in serial] == [one.label for one in first]
    assert [(one.frame, one.time) for one in first] == [(n, pytest.approx(n / 15, abs=1e-3)) for n in range(48)]
    assert [label for label, _ in groupby(one.label for one in first[6:19] + first[30:43])] == ["gear", "fuse"]


def test_a_folder_goes_by_name_with_no_smoothing_or_reuse(exported, photos):
    files = sorted((photos / "test").glob("*/*.jpg"))
    with edge_cil.load(exported) as model:
        expected = [(str(file), model.predict(file).label) for file in files]
        predictions = list(model.stream(photos / "test"))
    assert [(one.source, one.label) for one in predictions] == expected and all(one.passes for one in predictions)


def test_a_looped_video_counts_on(video):
    frames = list(islice(sources.looped(str(video), 30).read(threading.Event()), 100))
    assert [(one.index, one.time) for one in frames] == [(n, pytest.approx(n / 15, abs=1e-3)) for n in range(100)]
    assert np.array_equal(frames[0].picture, frames[96].picture)


def test_a_region_keeps_its_place_when_the_frame_changes_size(real, photos):
    both = Image.fromarray(np.hstack([Image.open(photos / f"test/{part}/000.jpg") for part in ("gear", "fuse")]))
    clip = [both, both.resize((480, 180)), both.resize((1920, 720))]
    with edge_cil.load(real) as model:
        for roi, part in (((0, 0, 480, 360), "gear"), ((480, 0, 480, 360), "fuse"), ((0.5, 0, 0.5, 1), "fuse")):
            assert [one.label for one in model.stream(played(clip), roi, smooth=False, adapt="off")] == [part] * 3
        with pytest.raises(EdgeCilError, match="900,0,480,360 in 960x360"):
            list(model.stream(played(clip), (900, 0, 480, 360), adapt="off"))


def test_a_stalled_sink_holds_up_no_frame_and_keeps_few(exported, photos, monkeypatch):
    monkeypatch.setattr(sinks, "CLOSE_WAIT", 0.1)
    stalled, healthy, shots = Recorder(threading.Event()), Recorder(), []
    with edge_cil.load(exported) as model:
        stream = model.stream(StandInCamera(photos / "test/gear/000.jpg", fps=500).source, adapt="off")
        stream.sinks += [Background(stalled, live=True, backlog=8), healthy]
        for shot, _ in stream.results():
            shots.append(weakref.ref(shot))
            if len(shots) == 200:
                stream.stop()
    gc.collect()
    assert sum(shot() is not None for shot in shots) <= 12
    assert (len(healthy.frames), healthy.events, stalled.frames) == (200, ["sink_behind"], [])
    stalled.gate.set()


def test_a_videos_large_frames_are_let_go_at_once(exported):
    def read(_):
        for index in range(20):
            picture = np.full((720, 1280, 3), 10 * index, np.uint8)
            pictures.append(weakref.ref(picture))
            yield Frame("clip", index, index / 10, picture)

    pictures = []
    with edge_cil.load(exported) as model:
        held = [sum(one() is not None for one in pictures) for _ in model.stream(Source("clip", "video", 10, read))]
    assert max(held) <= 1


@pytest.mark.parametrize("size", [(480, 360), (1280, 720), (1921, 1081), (3840, 2160), (700, 4000), (9, 1)])
def test_a_frame_of_any_size_gives_the_pixels_of_the_same_photo(exported, photos, size):
    picture = Image.open(photos / "test/gear/000.jpg").resize(size)
    with edge_cil.load(exported) as model:
        [(shot, _)] = model.stream(played([picture]), adapt="off").results()
        photo = load_pixels(picture, model.classifier.manifest.network.preprocessing)
    assert np.abs(shot.pixels - photo.astype(int)).mean() < 1


def test_a_failing_sink_is_reported_and_a_live_stream_goes_on(exported, photos):
    class Failing(Sink):
        def answer(self, shot, prediction):
            raise EdgeCilError("the disk is full")

    healthy = Recorder()
    with edge_cil.load(exported) as model, pytest.raises(EdgeCilError, match="disk is full"):
        stream = model.stream(StandInCamera(photos / "test/gear/000.jpg", fps=200).source, adapt="off")
        stream.sinks += [Background(Failing(), live=True, backlog=10_000), healthy]
        for prediction in stream:
            if healthy.events and prediction.frame > 20:
                stream.stop()
    assert healthy.events == ["sink_failed"] and healthy.frames[-1] > 20


def test_a_running_stream_takes_up_a_teach_with_no_frame_dropped(tmp_path, real, photos):
    folder, recorder = shutil.copytree(real, tmp_path / "model"), Recorder()
    camera = StandInCamera(photos / "test/key/000.jpg")
    every_frame = replace(camera.source, kind="video")  # so a frame can be lost only by a fault, not by a busy machine
    with edge_cil.load(folder) as model, edge_cil.load(folder) as teacher:
        stream = model.stream(every_frame, adapt="off")
        stream.sinks.append(recorder)
        with running(stream) as predictions:
            until(lambda: predictions)
            revision = teacher.teach("key", photos / "extra/key").revision
            until(lambda: predictions[-1].label == "key")
    assert [one.frame for one in predictions] == list(range(len(predictions))) and not recorder.events
    assert all((one.label == "key") == (one.revision == revision) for one in predictions)
