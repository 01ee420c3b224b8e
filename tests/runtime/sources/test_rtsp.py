import signal
import subprocess
import threading
import time
from contextlib import closing, suppress

import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sources.decoding import Decoder
from edge_cil_runtime.sources.opening import open_source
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
    assert "refused the login" in wrong
    assert "s3cret" not in "".join([*run.output, *run.log, status.text, wrong])


@pytest.mark.parametrize(("size", "threads"), [("1920x1080", 1), ("2560x1440", 2)])
def test_a_stream_gets_only_the_threads_that_its_size_needs(tmp_path, video, monkeypatch, size, threads):
    camera, counts = RtspCamera(tmp_path, video, fps=5), []
    camera.size = size
    monkeypatch.setattr(Decoder, "use_threads", lambda _, count: counts.append(count))
    with camera:
        assert open_source(camera.url, 30).fps == 5 and counts == [threads]


def test_frames_that_a_stalled_server_held_back_are_dated_before_the_stall_ended(tmp_path, video):
    with RtspCamera(tmp_path, video) as camera, closing(open_source(camera.url, 30).read(threading.Event())) as items:
        opened = time.perf_counter()
        until(lambda: next(items).captured > opened)
        last = next(items)
        camera.processes[0].send_signal(signal.SIGSTOP)
        time.sleep(1)
        resumed = time.perf_counter()
        camera.processes[0].send_signal(signal.SIGCONT)
        fresh = next(frame for frame in items if frame.captured > resumed)
    assert fresh.index - last.index >= 12  # of the 15 frames that were filmed meanwhile


def test_a_stream_that_is_joined_seconds_before_a_key_frame_opens(tmp_path):
    clip, url = tmp_path / "clip.ts", f"tcp://127.0.0.1:{free_port()}"
    drawing = "-f lavfi -i testsrc=s=160x120:r=10 -t 12 -c:v libx264 -preset ultrafast -tune zerolatency -g 50"
    subprocess.run([FFMPEG, *drawing.split(), clip], check=True, **QUIET)
    joined_late = "-ss 1 -c copy -copyinkf -f mpegts"
    server = subprocess.Popen([FFMPEG, "-re", "-i", clip, *joined_late.split(), f"{url}?listen"], **QUIET)

    def opened():
        with suppress(EdgeCilError):
            return open_source(url, 30)

    try:
        assert next(until(opened).read(threading.Event())).picture.shape == (120, 160, 3)
    finally:
        server.kill()
        server.wait()
