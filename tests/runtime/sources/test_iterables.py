import io
import threading
from time import perf_counter

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.sources.opening import open_source
from tests.videos import read_all

BLACK = np.zeros((4, 6, 3), np.uint8)


@pytest.mark.parametrize("form", ["array", "grey", "image", "bytes", "path"])
def test_an_sdk_may_reuse_its_buffer_and_no_frame_is_lost(tmp_path, form):
    def camera():
        array, image, data, path = BLACK.copy(), Image.fromarray(BLACK), bytearray(), tmp_path / "frame.png"
        for value in range(50):
            array[:] = value
            image.paste(Image.fromarray(array))
            image.save(path)
            data[:] = path.read_bytes()
            yield {"array": array, "grey": array[..., 0], "image": image, "bytes": data, "path": path}[form]

    frames, events = read_all(camera())
    assert not events and [(frame.index, frame.time) for frame in frames] == [(n, n / 30) for n in range(50)]
    assert all(np.array_equal(frame.picture, BLACK + frame.index) for frame in frames)


def test_only_an_iterator_that_is_declared_live_is_a_camera(tmp_path):
    Image.fromarray(BLACK).save(photo := tmp_path / "photo.png")
    for live, last in ((False, "video"), (True, "camera")):
        sources = [photo], [BLACK], BLACK[None], iter([BLACK])
        assert [open_source(one, 30, live).kind for one in sources] == ["folder", "video", "video", last]
    assert open_source(tmp_path.glob("*.png"), 30).kind == "folder"
    [frame], _ = read_all(iter([BLACK]), live=True)
    assert frame.captured < perf_counter() - 1 / 30


def test_a_damaged_picture_is_an_event_and_the_sdks_own_error_is_raised():
    frames, [event] = read_all([BLACK, b"", BLACK])
    assert [frame.index for frame in frames] == [0, 2] and "frame 1" in event.message
    with pytest.raises(ZeroDivisionError):
        read_all(BLACK + 1 // divisor for divisor in (1, 0))


@pytest.mark.parametrize(
    "source",
    [
        *(None, True, -1, 0.5, "", "a\0b", b"bytes", object(), {"a": BLACK}, io.BytesIO(b"a"), BLACK, []),
        *(Image.fromarray(BLACK), [1, 2], [BLACK / 255], [BLACK, None], [(True, BLACK)]),
    ],
)
def test_a_wrong_argument_is_refused(source):
    with pytest.raises(EdgeCilError):
        read_all(source)


def test_reading_stops_while_the_sdk_is_blocked():
    def camera():
        yield BLACK
        stop.set()
        release.wait()

    stop, release = threading.Event(), threading.Event()
    assert len(list(open_source(camera(), 30).read(stop))) <= 1
    release.set()


@pytest.mark.parametrize("realtime", [False, True])
def test_a_model_answers_a_generator(exported, photos, realtime):
    picture = np.asarray(Image.open(min((photos / "first" / "gear").iterdir())))
    with edge_cil.load(exported) as model:
        results = list(model.stream((picture for _ in range(9)), adapt="off", realtime=realtime))
    assert results[-1].frame == 8 and (realtime or len(results) == 9)
    assert {result.top[0].label for result in results} == {"gear"}
