import io
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback
from base64 import b64encode
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import pytest
from PIL import Image

from edge_cil import EdgeCilError
from edge_cil_runtime.sources import reconnecting
from edge_cil_runtime.sources.frames import Frame
from edge_cil_runtime.sources.opening import open_source
from tests.rig import PATIENCE, QUIET, free_port, until
from tests.videos import H264, ffmpeg, read_all

NOISE = "-f lavfi -i testsrc2=s=160x120:r=30,noise=alls=60:allf=t"  # larger than FFmpeg's buffer


class Camera(SimpleHTTPRequestHandler):
    """Serves a folder, with no support for ranges, and numbered grey pictures as snapshots and as MJPEG."""

    def do_GET(self):
        with suppress(ConnectionError):
            if self.headers["Authorization"] != f"Basic {b64encode(b'admin:s3cret').decode()}":
                self.start(401, {"WWW-Authenticate": 'Basic realm="camera"'})
            elif self.path.startswith("/snapshot"):
                picture = self.expose()
                self.start(200, {"Content-Type": "image/jpeg", "Content-Length": len(picture)})
                self.wfile.write(picture)
            elif self.path == "/mjpeg":
                self.stream()
            else:
                super().do_GET()

    def stream(self):
        self.start(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
        self.server.clients += 1
        try:
            while self.server.awake.wait():
                picture = self.expose()
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(picture)}\r\n\r\n"
                time.sleep(0.05)
                self.wfile.write(header.encode() + picture + b"\r\n")
        finally:
            self.server.clients -= 1

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def expose(self):
        """The picture's width says which one it is."""
        self.server.exposures.append(time.perf_counter())
        Image.effect_noise((63 + len(self.server.exposures), 64), 50).save(data := io.BytesIO(), "JPEG")
        return data.getvalue()

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Camera, directory=folder)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.exposures, server.clients, server.awake = [], 0, threading.Event()
        server.awake.set()
        server.url = f"http{'s' if tls else ''}://admin:s3cret@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.mark.parametrize("path", ["snapshot.jpg", "snapshot.cgi?channel=1", "mjpeg"])
def test_a_camera_gives_new_pictures_that_are_never_dated_after_their_exposure(server, path):
    source = open_source(f"{server.url}/{path}", 30)
    with closing(source.read(threading.Event())) as items:
        frames = list(islice(items, 8))
        now = time.perf_counter()
        until(lambda: next(items).captured > now)  # as a trigger waits
    assert source.kind == "camera" and all(isinstance(frame, Frame) for frame in frames)
    numbers = [frame.picture.shape[1] - 64 for frame in frames]
    assert numbers == sorted(set(numbers)) and "s3cret" not in repr(source) + frames[0].source
    assert all(frame.captured <= server.exposures[number] for frame, number in zip(frames, numbers, strict=True))


def test_a_silent_camera_is_lost_comes_back_and_can_be_stopped(server, monkeypatch):
    monkeypatch.setattr(reconnecting, "SILENCE_SECONDS", 1)
    stop = threading.Event()
    items = open_source(f"{server.url}/mjpeg", 30).read(stop)
    events = (item.kind for item in items if not isinstance(item, Frame))
    for change, expected in ((server.awake.clear, "camera_lost"), (server.awake.set, "camera_back")):
        change()
        assert next(events) == expected
    server.awake.clear()
    threading.Timer(0.2, stop.set).start()
    assert set(events) <= {"camera_lost"}
    server.awake.set()
    until(lambda: not server.clients)


def test_a_camera_that_is_never_read_is_released(server):
    source = open_source(f"{server.url}/mjpeg", 30)
    assert server.clients == 1
    del source
    until(lambda: not server.clients)


@pytest.mark.parametrize("name", ["index-last.mp4", "clip.mkv", "clip.ts", "clip.m3u8"])
def test_a_video_file_on_a_server_is_read_once_and_ends(server, tmp_path, name):
    ffmpeg(f"{NOISE} -t 2 {H264} -crf 10", tmp_path / name)
    frames, events = read_all(f"{server.url}/{name}?token=s3cret")
    assert not events and [frame.index for frame in frames] == list(range(60)) and "s3cret" not in frames[0].source


def test_a_live_playlist_is_a_camera(server, tmp_path):
    ffmpeg(f"{NOISE} -t 3 {H264} -g 30 -hls_time 1 -hls_flags omit_endlist", tmp_path / "live.m3u8")
    source = open_source(f"{server.url}/live.m3u8", 30)
    with closing(source.read(threading.Event())) as items:
        assert source.kind == "camera" and all(isinstance(item, Frame) for item in islice(items, 10))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://admin:s3cret2@{host}/mjpeg", "refused the login"),
        ("http://{host}/mjpeg?token=s3cret", "USER:PASSWORD"),
        ("http://admin:s3cret@{host}/missing", "404"),
        ("http://admin:s3cret@{host}/", "not a video"),
        ("rtsp://admin:s3cret@{closed}/", "Connection refused"),
        ("rstp://admin:s3cret@{host}/", "kind of URL"),
    ],
)
def test_an_error_names_its_cause_and_no_secret(server, url, cause):
    url = url.format(host=f"127.0.0.1:{server.server_port}", closed=f"127.0.0.1:{free_port()}")
    with pytest.raises(EdgeCilError, match=cause) as raised:
        open_source(url, 30)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_a_certificate_must_be_trusted_unless_the_url_says_otherwise(tmp_path, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=camera"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, **QUIET)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(tmp_path, tls) as server:
        with pytest.raises(EdgeCilError, match="add #no-verify"):
            open_source(f"{server.url}/snapshot", 30)
        assert not server.exposures
        assert open_source(f"{server.url}/snapshot#no-verify", 30).kind == "camera"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert open_source(f"{server.url}/snapshot", 30).kind == "camera"


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_signal_is_handled_while_a_silent_source_opens(scheme):
    code = """
import signal, sys
from edge_cil_runtime.sources import network, opening, reconnecting
network.OPEN_SECONDS = reconnecting.OPEN_SECONDS = 1000
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
opening.open_source(sys.argv[1], 30)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        process = subprocess.Popen([sys.executable, "-c", code, f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/"])
        with silent.accept()[0]:
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
