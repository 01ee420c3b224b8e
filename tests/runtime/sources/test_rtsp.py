import signal
import subprocess
from contextlib import suppress

import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sources.cameras import open_camera
from edge_cil_runtime.sources.opencv import opencv
from tests.conftest import cli
from tests.rig import FFMPEG, MEDIAMTX, QUIET, Command, RtspCamera, free_port, http, until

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


def test_a_stream_that_is_joined_seconds_before_a_key_frame_opens(tmp_path):
    clip, url = tmp_path / "clip.ts", f"tcp://127.0.0.1:{free_port()}"
    drawing = "-f lavfi -i testsrc=s=160x120:r=10 -t 12 -c:v libx264 -preset ultrafast -tune zerolatency -g 50"
    subprocess.run([FFMPEG, *drawing.split(), clip], check=True, **QUIET)
    joined_late = "-ss 1 -c copy -copyinkf -f mpegts"
    server = subprocess.Popen([FFMPEG, "-re", "-i", clip, *joined_late.split(), f"{url}?listen"], **QUIET)

    def opened():
        with suppress(EdgeCilError):
            return open_camera(url)

    try:
        assert until(opened).read()[0]
    finally:
        server.kill()
        server.wait()
