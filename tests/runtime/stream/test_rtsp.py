import signal

import pytest

from edge_cil_runtime.stream.cameras import open_camera
from edge_cil_runtime.stream.opencv import opencv
from tests.conftest import cli
from tests.rig import FFMPEG, MEDIAMTX, Command, RtspCamera, http

pytestmark = pytest.mark.skipif(not (MEDIAMTX and FFMPEG), reason="mediamtx or ffmpeg is not installed")


def test_run_outlives_a_killed_and_a_hung_server_and_a_change_of_size(tmp_path, model, video):
    def events():
        return [record["event"] for record in run.records() if record.get("event", "").startswith("camera")]

    options = "--roi", "80,60,160,120", "--adapt", "off", "--jsonl", "-", "--web", "0"
    with RtspCamera(tmp_path, video) as camera, Command("run", model, "--source", camera.url, *options) as run:
        with http(run.link) as client:
            run.until(lambda: client.get("/healthz").is_success)
            camera.kill()
            run.until(lambda: events() == ["camera_lost"])
            assert client.get("/healthz").status_code == 503
            camera.size = "640x360"
            camera.start()
            run.until(lambda: client.post("/api/trigger").is_success)
            status = client.get("/api/status")
            assert status.json()["region"] == {"x": 0.25, "y": 0.25, "width": 0.5, "height": 0.5}

            camera.processes[0].send_signal(signal.SIGSTOP)
            run.until(lambda: events().count("camera_lost") == 2)
            camera.kill()
            camera.start()
            run.until(lambda: client.post("/api/trigger").is_success)
        assert run.stop() == 0
        wrong = cli("run", model, "--source", camera.url.replace("s3cret", "s3cret2"), status=1).stderr

    assert events() == ["camera_lost", "camera_back"] * 2
    kinds = [record.get("event") for record in run.records()]
    assert all(kinds[number + 1] == "camera_back" for number, kind in enumerate(kinds) if kind == "camera_lost")
    assert "cannot open camera" in wrong
    assert "s3cret" not in "".join([*run.output, *run.log, status.text, wrong])


@pytest.mark.parametrize(("size", "threads"), [("1920x1080", 1), ("2560x1440", 2)])
def test_no_more_threads_hold_back_frames_than_their_size_needs(tmp_path, video, size, threads):
    camera = RtspCamera(tmp_path, video)
    camera.size = size
    with camera:
        capture = open_camera(camera.url)
        assert capture.read()[0] and capture.get(opencv().CAP_PROP_N_THREADS) == threads
        capture.release()


def test_a_camera_with_key_frames_seven_seconds_apart_opens(tmp_path, video):
    camera = RtspCamera(tmp_path, video)
    camera.key_frame_seconds = 7
    with camera:
        capture = open_camera(camera.url)
        assert capture.read()[0]
        capture.release()
