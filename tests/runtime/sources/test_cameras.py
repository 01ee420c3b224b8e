import os
import subprocess
import threading
import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sources import cameras
from edge_cil_runtime.sources.frames import Frame
from edge_cil_runtime.sources.opencv import opencv
from edge_cil_runtime.sources.opening import open_source
from tests.conftest import SOURCE_PATH, json_lines
from tests.rig import free_port

CAMERAS = [
    *("0", "12", "0:1920x1080@30", "/dev/video2", "/dev/v4l/by-id/usb-cam", "csi:0", "CSI:1"),
    *("videotestsrc ! appsink", "videotestsrc!appsink", " v4l2src device=/dev/video1 ! jpegdec", "a x=1\n  ! b"),
]
OTHERS = ["1.mp4", "wow!.mp4", "look! here.mp4", "photos/csi:0", "appsink.avi", "rtsp://user:pa!ss@camera/1"]


@pytest.mark.parametrize("source", CAMERAS + OTHERS)
def test_cameras_are_told_from_files_and_urls(source):
    assert cameras.is_camera(source) == (source in CAMERAS)


@pytest.fixture
def driver(monkeypatch):
    """A stand-in for OpenCV's VideoCapture, because the tests have no USB or CSI camera."""
    cv2 = opencv()

    class Driver:
        def __init__(self, *arguments):
            self.arguments, self.properties, self.released = arguments, {}, False
            Driver.opened.append(self)

        def isOpened(self):
            return True

        def set(self, key, value):
            self.properties[key] = min(value, 1920) if key == cv2.CAP_PROP_FRAME_WIDTH else value

        def get(self, key):
            return 1000 * (time.monotonic() - 2) if key == cv2.CAP_PROP_POS_MSEC else self.properties.get(key, 0)

        def read(self):
            time.sleep(0.005)
            fault = Driver.faults.pop(0) if Driver.faults else None
            if fault == "empty":
                cv2.imdecode(np.zeros(0, np.uint8), cv2.IMREAD_COLOR)  # raises, as it does inside OpenCV's reader
            return (False, None) if fault or Driver.unplugged else (True, np.full((4, 6, 3), (255, 0, 0), np.uint8))

        def release(self):
            self.released = True

    Driver.opened, Driver.faults, Driver.unplugged = [], [], False
    monkeypatch.setattr(cv2, "VideoCapture", Driver)
    monkeypatch.setattr(cameras, "has_gstreamer", lambda: True)
    monkeypatch.setattr(cameras, "pipeline_error", lambda _: None)
    return Driver


@pytest.mark.parametrize(
    ("source", "path", "mode"),
    [
        (63, "/dev/video63", [1280, 720, 30]),
        ("63:1920x1080", "/dev/video63", [1920, 1080, 30]),
        ("/dev/video63@7.5", "/dev/video63", [1280, 720, 7.5]),
        ("/dev/v4l/by-path/usb-0:1:1.0:640x480@60", "/dev/v4l/by-path/usb-0:1:1.0", [640, 480, 60]),
    ],
)
def test_a_usb_camera_is_asked_for_mjpg_a_size_and_a_rate(driver, caplog, source, path, mode):
    assert open_source(source, 30).key == f"usb:{path}" and not caplog.text
    [opened] = driver.opened
    assert opened.arguments == (path, opencv().CAP_V4L2)
    assert list(opened.properties.values()) == [int.from_bytes(b"MJPG", "little"), *mode]


def test_a_mode_that_the_camera_lacks_is_named(driver, caplog):
    open_source("63:3840x1080", 30)
    assert "gives 1920x1080@30" in caplog.text


def test_bad_frames_are_skipped_and_good_ones_are_dated_by_the_driver(driver):
    driver.faults += ["empty", None, "empty", "failed", None, "empty"]
    with closing(open_source(63, 30).read(threading.Event())) as items:
        frames = list(islice(items, 5))
    assert all(isinstance(frame, Frame) for frame in frames) and not driver.faults and len(driver.opened) == 1
    assert frames[-1].picture[0, 0].tolist() == [0, 0, 255] and frames[-1].captured < time.perf_counter() - 2


def test_an_unplugged_camera_is_opened_again_at_growing_intervals(driver):
    class Stop(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)
            driver.unplugged = len(waits) < 6

    waits = []
    with closing(open_source(63, 30).read(Stop())) as items:
        before, driver.unplugged = next(items), True
        lost, back = islice((item for item in items if not isinstance(item, Frame)), 2)
        after = next(items)
    assert (lost.kind, back.kind) == ("camera_lost", "camera_back") and waits == [0.1, 0.2, 0.4, 0.8, 1, 1]
    assert after.index > before.index and after.time > before.time and all(one.released for one in driver.opened[:-1])


def test_csi_goes_through_argus_and_keeps_only_the_newest_frame(driver):
    open_source("csi:1:1920x1080@29.97", 30)
    pipeline, api = driver.opened[0].arguments
    assert api == opencv().CAP_GSTREAMER and pipeline.startswith("nvarguscamerasrc sensor-id=1 ! ")
    assert "width=1920,height=1080,framerate=2997/100" in pipeline
    assert pipeline.endswith("format=BGR ! appsink drop=true max-buffers=1 sync=false")
    driver.unplugged = True
    with pytest.raises(EdgeCilError, match=r"cannot open camera csi:1.*nvargus-daemon"):
        open_source("csi:1", 30)


def test_a_url_in_a_pipeline_is_a_pipeline_and_hides_its_password(driver):
    driver.unplugged = True
    with pytest.raises(EdgeCilError, match="gst-launch") as error:
        open_source("rtspsrc location=rtsp://user:secret@camera/1 ! decodebin", 30)
    assert driver.opened[0].arguments[1] == opencv().CAP_GSTREAMER and "secret" not in str(error.value)


@pytest.mark.parametrize(
    "source",
    ["csi:", "csi:left", "csi:-1", "csi:0 ! filesink location=x", "csi:" + "9" * 30, "0:1920", "0@0", "0@1920x1080"],
)
def test_a_misspelt_camera_is_shown_the_right_form(driver, source):
    with pytest.raises(EdgeCilError, match="as in 0:1920x1080@30"):
        open_source(source, 30)
    assert not driver.opened


@pytest.mark.parametrize("source", ["9" * 30, "/dev/video-none", "/dev/null"])
def test_a_missing_camera_is_named(source):
    with pytest.raises(EdgeCilError, match=f"cannot open camera {source}"):
        open_source(source, 30)


@pytest.mark.parametrize("source", ["csi:0", "videotestsrc ! appsink"])
def test_an_opencv_without_gstreamer_is_named_with_the_fix(source):
    if cameras.has_gstreamer():
        pytest.skip("this OpenCV has GStreamer")
    with pytest.raises(EdgeCilError, match=r"needs an OpenCV with GStreamer.*pip uninstall.*--system-site-packages"):
        open_source(source, 30)


@pytest.fixture
def system_python():
    """Runs code with the system's OpenCV."""
    if "EDGE_CIL_TEST_GSTREAMER" not in os.environ:
        pytest.skip("needs an OpenCV with GStreamer: source .ci/needs/gstreamer.sh")

    def run(code, *arguments):
        command = [os.environ["EDGE_CIL_TEST_GSTREAMER"], "-c", code, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=120, env={**os.environ, "PYTHONPATH": SOURCE_PATH}
        )

    return run


FIRST_FRAME = """
import sys, threading
from edge_cil_runtime.sources.opening import open_source
picture = next(open_source(sys.argv[1], 30).read(threading.Event())).picture
print([picture.shape[0], picture.shape[1], *(round(value / 255) for value in picture[9, 9].tolist())])
"""


@pytest.mark.parametrize(
    "pipeline",
    [
        "videotestsrc pattern=red ! video/x-raw,width=1280,height=720 ! videoconvert ! appsink",
        "videotestsrc pattern=red ! video/x-raw,width=1280,height=720,format=I420 ! jpegenc ! jpegdec",
        # The CSI pipeline itself, with stand-ins for NVIDIA's two elements and their memory.
        cameras.csi_pipeline(cameras.Device.parse("csi:0"))
        .replace("nvarguscamerasrc sensor-id=0", "videotestsrc pattern=red")
        .replace("(memory:NVMM)", "")
        .replace("nvvidconv", "videoconvert"),
    ],
)
def test_a_real_pipeline_gives_rgb_frames(system_python, pipeline):
    result = system_python(FIRST_FRAME, pipeline)
    assert json_lines(result.stdout) == [[720, 1280, 1, 0, 0]], result.stderr


SILENT_SENDER = """
import io, socket, sys, threading, time
from PIL import Image
from edge_cil_runtime.sources.opening import open_source

def send():
    Image.new("RGB", (64, 48)).save(picture := io.BytesIO(), "JPEG")
    while sending.wait():
        socket.socket(type=socket.SOCK_DGRAM).sendto(picture.getvalue(), ("127.0.0.1", int(sys.argv[1])))
        time.sleep(0.03)

sending = threading.Event()
sending.set()
threading.Thread(target=send, daemon=True).start()
source = open_source(f"udpsrc address=127.0.0.1 port={sys.argv[1]} caps=image/jpeg ! jpegdec", 30)
events = (item.kind for item in source.read(threading.Event()) if hasattr(item, "kind"))
for change in (sending.clear, sending.set, sending.clear):  # it exits while OpenCV is blocked
    change()
    print(next(events))
"""


def test_a_pipeline_that_goes_silent_is_lost_and_comes_back(system_python):
    result = system_python(SILENT_SENDER, free_port())
    assert (result.returncode, result.stdout.split()) == (0, ["camera_lost", "camera_back", "camera_lost"]), (
        result.stderr
    )


def test_a_model_answers_a_real_pipeline(system_python, exported, photos):
    code = """
import sys, edge_cil
with edge_cil.load(sys.argv[1]) as model:
    print(next(iter(model.stream(sys.argv[2], adapt="off"))).top[0].label)
"""
    photo = min((photos / "first" / "gear").iterdir())
    result = system_python(code, exported, f"filesrc location={photo} ! decodebin ! imagefreeze")
    assert result.stdout == "gear\n", result.stderr


def test_what_nvidias_camera_library_prints_stays_out_of_the_results(system_python, model):
    chatty = "videotestsrc is-live=true ! video/x-raw,width=16,height=16 ! identity name=nvarguscamerasrc dump=true"
    arguments = "teach", model, "bars", "--camera", chatty, "--seconds", 0.2, "--json"
    result = system_python("from edge_cil.cli import main; main()", *arguments)
    assert [report["name"] for report in json_lines(result.stdout)] == ["bars"] and "00000000" in result.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nosuchsrc ! appsink", 'no element "nosuchsrc"'),
        ("videotestsrc colour=red ! appsink", 'no property "colour"'),
        ("filesrc location=/nowhere.mp4 ! decodebin", "gst-launch-1.0"),
        ("csi:0", "nvidia-l4t-gstreamer"),
    ],
)
def test_a_pipeline_that_cannot_start_is_one_line(system_python, exported, source, cause):
    result = system_python("from edge_cil.cli import main; main()", "run", exported, "--source", source)
    assert result.returncode == 1 and result.stderr.startswith(f"error: cannot open camera {source}")
    assert len(result.stderr.splitlines()) == 1 and cause in result.stderr
