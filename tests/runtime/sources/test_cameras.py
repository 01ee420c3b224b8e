import os
import subprocess
import sys
from unittest.mock import Mock, call

import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sources import cameras
from edge_cil_runtime.sources.opencv import opencv
from tests.conftest import SOURCE_PATH, json_lines
from tests.rig import FFMPEG, QUIET

LIVE = [
    *("0", "12", "/dev/video2", "/dev/v4l/by-id/usb-cam", "csi:0", "CSI:1", "rtsp://user:pa!ss@camera/1"),
    *("videotestsrc ! appsink", "videotestsrc!appsink", " v4l2src device=/dev/video1 ! jpegdec", "a x=1\n  ! b"),
]


@pytest.mark.parametrize("source", [*LIVE, "belt.mp4", "wow!.mp4", "look! here.mp4", "photos/csi:0", "appsink.avi"])
def test_live_sources_are_told_from_files(source):
    assert cameras.is_live(source) == (source in LIVE)


@pytest.fixture
def capture(monkeypatch):
    """What OpenCV is asked to open, since no camera is here."""
    monkeypatch.setattr(opencv(), "VideoCapture", Mock())
    monkeypatch.setattr(cameras, "has_gstreamer", lambda: True)
    monkeypatch.setattr(cameras, "pipeline_fault", lambda _: None)
    return opencv().VideoCapture


def test_a_usb_camera_is_asked_for_mjpg_through_v4l2(capture):
    cv2 = opencv()
    cameras.open_camera("63")
    assert capture.call_args == call("/dev/video63", cv2.CAP_V4L2)
    assert capture.return_value.set.call_args_list == [call(cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))]


def test_csi_goes_through_argus_and_keeps_only_the_newest_frame(capture):
    cameras.open_camera("csi:1")
    pipeline, api = capture.call_args.args
    assert api == opencv().CAP_GSTREAMER and pipeline.startswith("nvarguscamerasrc sensor-id=1 ! ")
    assert pipeline.endswith("format=BGR ! appsink drop=true max-buffers=1 sync=false")
    capture.return_value.isOpened.return_value = False
    with pytest.raises(EdgeCilError, match=r"cannot open camera csi:1.*nvargus-daemon"):
        cameras.open_camera("csi:1")


def test_a_url_in_a_pipeline_is_a_pipeline_and_keeps_its_password(capture):
    capture.return_value.isOpened.return_value = False
    with pytest.raises(EdgeCilError, match="gst-launch") as error:
        cameras.open_camera("rtspsrc location=rtsp://user:secret@camera/1 ! decodebin")
    assert capture.call_args.args[1] == opencv().CAP_GSTREAMER and "secret" not in str(error.value)


@pytest.mark.parametrize("source", ["csi:", "csi:left", "csi:-1", "csi:0 ! filesink location=x", "csi:" + "9" * 30])
def test_a_sensor_is_only_ever_a_number(capture, source):
    with pytest.raises(EdgeCilError, match="as in csi:0"):
        cameras.open_camera(source)
    assert not capture.called


@pytest.mark.parametrize("source", ["9" * 30, "/dev/video-none", "/dev/null"])
def test_a_missing_camera_is_named(source):
    with pytest.raises(EdgeCilError, match=f"cannot open camera {source}"):
        cameras.open_camera(source)


@pytest.mark.parametrize("source", ["csi:0", "videotestsrc ! appsink"])
def test_an_opencv_without_gstreamer_is_named_with_the_cure(source):
    if cameras.has_gstreamer():
        pytest.skip("this OpenCV has GStreamer")
    with pytest.raises(EdgeCilError, match=r"needs an OpenCV with GStreamer.*pip uninstall.*--system-site-packages"):
        cameras.open_camera(source)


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
        cameras.CSI.replace("nvarguscamerasrc sensor-id={}", "videotestsrc pattern=red")
        .replace("(memory:NVMM)", "")
        .replace("nvvidconv", "videoconvert"),
    ],
)
def test_a_real_pipeline_gives_rgb_frames(system_python, pipeline):
    result = system_python(FIRST_FRAME, pipeline)
    assert json_lines(result.stdout) == [[720, 1280, 1, 0, 0]], result.stderr


@pytest.mark.skipif(not FFMPEG, reason="ffmpeg is not installed")
@pytest.mark.parametrize("angle", [90, 180, 270])
def test_a_phones_video_is_upright_with_pips_opencv_and_the_systems(system_python, tmp_path, angle):
    def ffmpeg(arguments):
        return subprocess.run([FFMPEG, *arguments.split()], cwd=tmp_path, **QUIET).returncode == 0

    ffmpeg("-f lavfi -i color=black:s=64x48,drawbox=0:0:32:24:red:fill,drawbox=32:0:32:24:blue:fill -t 1 plain.mp4")
    if not ffmpeg(f"-display_rotation {angle} -i plain.mp4 -c copy phone.mp4"):  # before ffmpeg 6
        ffmpeg(f"-i plain.mp4 -c copy -metadata:s:v rotate={angle} phone.mp4")
    shown = {90: [64, 48, 0, 0, 1], 180: [48, 64, 0, 0, 0], 270: [64, 48, 0, 0, 0]}[angle]
    ours = subprocess.run([sys.executable, "-c", FIRST_FRAME, tmp_path / "phone.mp4"], capture_output=True, text=True)
    assert json_lines(ours.stdout) == json_lines(system_python(FIRST_FRAME, tmp_path / "phone.mp4").stdout) == [shown]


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
