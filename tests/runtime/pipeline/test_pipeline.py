import gc
import shutil
import threading
import weakref
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.pipeline import smoothing
from edge_cil_runtime.sinks import base as sinks
from edge_cil_runtime.sinks.base import Background, Sink
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.sources.live import newest
from tests.rig import PATIENCE, StandInCamera, played, prepared_samples, running, until
from tests.stored import copy_stored


class Recorder(Sink):
    def __init__(self, gate=None):
        self.frames, self.events, self.gate, self.needs_pictures = [], [], gate, bool(gate)

    def on_result(self, result):
        if self.gate:
            self.gate.wait()
        self.frames.append(result.frame)

    def on_event(self, event):
        self.events.append(event.kind)


def replace_network(model, other):
    for folder in ("blobs", "exports"):
        shutil.copytree(other / folder, model / folder, dirs_exist_ok=True)
    (other / "model.json").replace(model / "model.json")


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


def test_a_video_is_read_whole_and_repeats_exactly(real, video):
    def answers(one_at_a_time):
        stream = model.stream(video, one_at_a_time=one_at_a_time, adapt="off")
        return [replace(result, latency_ms=0, age_ms=0, timestamp="") for result in stream]

    with edge_cil.load(real) as model:
        first, second, serial = answers(False), answers(False), answers(True)
    assert first == second == serial
    assert [(one.frame, one.time) for one in first] == [(n, pytest.approx(n / 15, abs=1e-3)) for n in range(48)]
    assert [label for label, _ in groupby(one.label for one in first[6:19] + first[30:43])] == ["gear", "fuse"]


def test_a_folder_goes_by_name_with_no_smoothing_or_reuse(exported, photos):
    files = sorted((photos / "test").glob("*/*.jpg"))
    with edge_cil.load(exported) as model:
        expected = [(str(file), model.predict(file).label) for file in files]
        predictions = list(model.stream(photos / "test"))
    assert [(one.source, one.label) for one in predictions] == expected and all(one.passes for one in predictions)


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
    stalled, healthy, results = Recorder(threading.Event()), Recorder(), []
    with edge_cil.load(exported) as model:
        stream = model.stream(StandInCamera(photos / "test/gear/000.jpg", fps=500).source, adapt="off")
        stream.sinks += [Background(stalled, live=True, backlog=8, emit=stream.emit), healthy]
        for result in stream:
            results.append(weakref.ref(result))
            if len(results) == 200:
                stream.stop()
    gc.collect()
    assert sum(result() is not None for result in results) <= 12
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
        [sample] = prepared_samples(model.stream(played([picture]), adapt="off"))
        photo = load_pixels(picture, model.classifier.manifest.network.preprocessing)
    assert np.abs(sample.pixels - photo.astype(int)).mean() < 1


def test_a_failing_sink_is_reported_and_a_live_stream_goes_on(exported, photos):
    class Failing(Sink):
        def on_result(self, result):
            raise EdgeCilError("the disk is full")

    healthy = Recorder()
    with edge_cil.load(exported) as model, pytest.raises(EdgeCilError, match="disk is full"):
        stream = model.stream(StandInCamera(photos / "test/gear/000.jpg", fps=200).source, adapt="off")
        stream.sinks += [Background(Failing(), live=True, backlog=10_000, emit=stream.emit), healthy]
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


@pytest.mark.parametrize("kind", ["camera", "video"])
def test_a_running_stream_survives_another_network(tmp_path, model, photos, kind):
    other = copy_stored(tmp_path / "other")  # its input size and its width both differ
    with edge_cil.load(model) as loaded:
        old_engine = weakref.ref(loaded.snapshot.queue)
        source = replace(StandInCamera(photos / "test/gear/000.jpg", fps=200).source, kind=kind)
        with running(loaded.stream(source, reuse=False)) as results:
            until(lambda: len(results) > 3)
            replace_network(model, other)
            until(lambda: sum("red" in result.answer.names for result in results) > 20)
        assert results[0].top[0].label == "gear" and results[-1].adaptation != "failed"
        gc.collect()
        assert old_engine() is None


def test_freeze_reset_and_close_reach_every_stream(exported, photos):
    with edge_cil.load(exported) as model:
        streams = [model.stream(StandInCamera(photos / "test/gear/000.jpg").source) for _ in range(2)]
        model.freeze()
        assert [stream.adaptation.state for stream in streams] == ["frozen"] * 2
        model.reset()
        assert [stream.adaptation.state for stream in streams] == ["watching"] * 2
        iterators = list(map(iter, streams))
        assert all(next(results).top for results in iterators)
    assert [list(results) for results in iterators] == [[], []]


def test_a_closed_model_is_not_opened_again_by_its_streams(exported):
    def read(_):
        model.close()  # after the stream has checked for a stop, and before it takes this frame
        yield Frame("clip", 0, 0, np.zeros((48, 64, 3), np.uint8))

    model = edge_cil.load(exported)
    stream = model.stream(Source("clip", "video", 10, read), one_at_a_time=True)
    stream.stop = lambda: None
    assert list(stream) == []
    model.watch(threading.Event(), print)
    with pytest.raises(EdgeCilError, match="closed"):
        model.open_snapshot  # noqa: B018


@pytest.mark.parametrize("realtime", [False, True])
def test_an_error_ends_any_stream_loudly_and_after_the_earlier_answers(exported, realtime):
    black = np.zeros((48, 64, 3), np.uint8)

    def failing(error):
        yield from [black] * 10
        raise error

    with edge_cil.load(exported) as model:
        with pytest.raises(EdgeCilError, match="900,0,90,90 in 64x48"):
            list(model.stream(iter([black]), (900, 0, 90, 90), realtime=realtime))
        for error in (EdgeCilError("the SDK failed"), OSError("the SDK failed")):
            results = []
            with pytest.raises(type(error), match="the SDK failed"):
                results.extend(model.stream(failing(error), realtime=realtime))
            assert results[-1].frame == 9 and (realtime or len(results) == 10)
        with pytest.raises(SystemExit):
            list(model.stream(failing(SystemExit()), realtime=realtime))


@pytest.mark.parametrize("realtime", [False, True])
def test_leaving_a_stream_releases_the_users_camera(exported, realtime):
    released = threading.Event()

    def camera():
        try:
            while True:
                yield np.zeros((48, 64, 3), np.uint8)
        finally:
            released.set()

    with edge_cil.load(exported) as model:
        for _ in (stream := model.stream(camera(), realtime=realtime)):
            break
        assert released.wait(PATIENCE) and stream.counts["answered"] == 1


def test_a_label_is_not_held_across_a_change_of_model(tmp_path, model, photos, monkeypatch):
    def read(_):
        for index in range(20):
            if index == 15:
                replace_network(model, copy_stored(tmp_path / "other"))
                loaded.refresh()
            yield Frame("clip", index, index / 10, picture)

    monkeypatch.setattr(smoothing, "_is_clear_change", lambda *_: False)
    picture = np.asarray(Image.open(photos / "test/gear/000.jpg"))
    with edge_cil.load(model) as loaded:
        stream = loaded.stream(Source("clip", "video", 10, read), one_at_a_time=True, adapt="off")
        labels = [result.label for result in stream]
    assert labels[:15] == ["gear"] * 15 and "gear" not in labels[15:]


def test_a_result_has_its_time_its_camera_and_on_request_its_picture(exported, photos):
    picture, before = np.asarray(Image.open(photos / "test/gear/000.jpg")), datetime.now(timezone.utc)
    with edge_cil.load(exported) as model:
        [plain], [kept] = (model.stream(played([picture]), pictures=keep, adapt="off") for keep in (False, True))
        assert np.array_equal(model.predict(photos / "test/gear/000.jpg").picture(), picture)
    assert np.array_equal(kept.picture(), picture)
    with pytest.raises(EdgeCilError, match="pictures=True"):
        plain.picture()
    record = plain.to_dict()
    assert (record["camera"], record["corrected"]) == ("clip", False)
    assert -0.01 < (datetime.fromisoformat(record["timestamp"]) - before).total_seconds() < 90


@pytest.mark.parametrize("fps, frames", [(30, 1), (30, 2), (1, 2)])
def test_a_part_that_is_briefly_in_view_is_reported(real, photos, fps, frames):
    gear, fuse = (Image.open(photos / f"test/{part}/000.jpg") for part in ("gear", "fuse"))
    with edge_cil.load(real) as model:
        results = model.stream(played([gear] * 30 + [fuse] * frames + [gear] * 3, fps))
        assert [result.label for result in results] == ["gear"] * 30 + ["fuse"] * frames + ["gear"] * 3


def test_a_wrong_argument_is_named(exported, photos):
    folder = photos / "test/gear"
    with edge_cil.load(exported) as model:
        spent = model.stream(folder)
        list(spent)
        for words, call in {
            "no option 'budget'": lambda: edge_cil.load(exported, budget=5),
            "top_k must be a whole number": lambda: edge_cil.load(exported, top_k="5"),
            "model must be a path": lambda: edge_cil.load(None),
            "no option 'smoth'": lambda: model.stream(folder, smoth=False),
            "reuse must be True or False": lambda: model.stream(folder, reuse="no"),
            "roi must be four numbers": lambda: model.stream(folder, roi="0,0,1,1"),
            "plastic must be": lambda: model.stream(folder, plastic={"views": 2}),
            "no option 'view'": lambda: edge_cil.PlasticSettings(view=2),
            "must come from edge_cil.load": lambda: edge_cil.evaluate(exported, photos / "test"),
            "it must be a path": lambda: model.predict(5),
            "an image or a list of them": lambda: model.teach("kiwi", 5),
            "backbone must be a path": lambda: edge_cil.rebuild(exported, backbone=5),
            "only once": lambda: list(spent),
        }.items():
            with pytest.raises(EdgeCilError, match=words):
                call()
