"""Real peers on loopback, and `run` in a process of its own. The tools that time and wear out `run` use these too."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_cil.demo.belt import crowded_belt
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import open_image
from edge_cil_runtime.sources.frames import Frame, Source

PATIENCE = 90  # seconds; only a failing test waits this long
CHROMIUM, FFMPEG = shutil.which("chromium"), shutil.which("ffmpeg")
MOSQUITTO = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin")
MEDIAMTX = os.environ.get("MEDIAMTX") or shutil.which(
    "mediamtx", path=f"{os.environ['PATH']}:{Path.home()}/.cache/edge-cil-ci/mediamtx/bin"
)
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"waited in vain at {condition.__code__.co_filename}:{condition.__code__.co_firstlineno}"
            )
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def http(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, **options)


class Server:
    def __init__(self):
        self.port, self.processes = free_port(), []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        while self.processes:
            process = self.processes.pop(0)
            process.kill()
            process.wait()

    def _launch(self, *command):
        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        self.processes.append(subprocess.Popen(command, cwd=self.config.parent, **QUIET))
        until(listening)


class Mosquitto(Server):
    def __init__(self, folder, settings="allow_anonymous true"):
        super().__init__()
        self.url, self.config = f"mqtt://127.0.0.1:{self.port}", Path(folder) / "mosquitto.conf"
        # Started as root, it would become a user who cannot read the folder.
        self.config.write_text(f"user root\nlistener {self.port} 127.0.0.1\n{settings}\n")

    def start(self):
        self._launch(MOSQUITTO, "-c", self.config)

    @contextmanager
    def subscribed(self, prepare=lambda client: None):
        """Every message from now on, and those retained, in a list that grows."""
        messages, ready, client = [], threading.Event(), Client(CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("#", qos=1)
        client.on_subscribe = lambda *_: ready.set()
        client.on_message = lambda _client, _data, message: messages.append(message)
        prepare(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            until(lambda: ready.is_set())
            yield messages
        finally:
            client.disconnect()
            client.loop_stop()


def payloads(messages, leaf):
    texts = [message.payload.decode() for message in list(messages) if message.topic.endswith(f"/{leaf}")]
    return texts if leaf == "status" else [json.loads(text) for text in texts]


class RtspCamera(Server):
    """mediamtx, and ffmpeg playing a video to it over and over in H.264."""

    def __init__(self, folder, video, fps=15):
        super().__init__()
        self.video, self.fps, self.size, self.config = video, fps, "320x240", Path(folder) / "mediamtx.yml"
        self.url = f"rtsp://viewer:s3cret@127.0.0.1:{self.port}/belt"
        users = [
            {"user": "viewer", "pass": "s3cret", "permissions": [{"action": "read"}]},
            {"user": "any", "permissions": [{"action": "publish"}]},
        ]
        settings = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "authInternalUsers": users}
        others = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
        self.config.write_text(json.dumps({**settings, **others, "paths": {"belt": {}}}))

    def start(self):
        def published():
            with socket.create_connection(("127.0.0.1", self.port)) as probe:
                login = "Authorization: Basic dmlld2VyOnMzY3JldA=="
                probe.sendall(f"DESCRIBE {plain} RTSP/1.0\r\nCSeq: 1\r\n{login}\r\n\r\n".encode())
                return b" 200 " in probe.recv(100)

        self._launch(MEDIAMTX, self.config)
        plain = f"rtsp://127.0.0.1:{self.port}/belt"
        playing = ["-re", "-stream_loop", "-1", "-i", self.video, "-an", "-s", self.size, "-r", self.fps]
        coding = f"-c:v libx264 -preset ultrafast -tune zerolatency -pix_fmt yuv420p -g {self.fps} -threads 1"
        command = [FFMPEG, *playing, *coding.split(), "-f", "rtsp", "-rtsp_transport", "tcp", plain]
        self.processes.append(subprocess.Popen(list(map(str, command)), **QUIET))
        until(published)


class WebhookReceiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 204. `requests` are their paths, headers and records."""

    def __init__(self, statuses=()):
        receiver, self.requests, self.statuses = self, [], list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                record = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.requests.append((self.path, self.headers, record))
                if status := receiver.statuses.pop(0) if receiver.statuses else 204:  # None hangs up
                    self.send_response_only(status)
                    self.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def records(self):
        return [record for _, _, record in self.requests]


class Command:
    """`edge-cil` in the background. What it prints gathers in `output` and `log`."""

    def __init__(self, *arguments, **options):
        command = [sys.executable, "-m", "edge_cil", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, encoding="utf-8", **(pipes | options))
        self.output, self.log = [], []
        pairs = (self.process.stdout, self.output), (self.process.stderr, self.log)
        self._readers = [threading.Thread(target=lines.extend, args=[pipe or ()], daemon=True) for pipe, lines in pairs]
        for reader in self._readers:
            reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def until(self, condition):
        result = until(lambda: condition() or self.process.poll() is not None)
        if self.process.poll() is not None:
            raise RuntimeError(f"it ended with {self.process.returncode}:\n{''.join(self.log)}")
        return result

    @property
    def link(self):
        return self.until(lambda: re.search(r"the page is at (\S+)", "".join(self.log)))[1]

    def records(self):
        return [json.loads(line) for line in list(self.output)]

    def stop(self, signal=15):
        self.process.send_signal(signal)
        self.process.wait(PATIENCE)
        for reader in self._readers:
            reader.join()
        assert "Traceback" not in "".join(self.log), "".join(self.log)
        return self.process.returncode


def played(pictures, fps=10, kind="video"):
    frames = [Frame("clip", index, index / fps, np.asarray(picture)) for index, picture in enumerate(pictures)]
    return Source("clip", kind, fps, lambda _: iter(frames))


@cache
def crowded_pictures():
    """Frames at 7.5 a second, in which a gear, a fuse, an untaught key and a gear pass from left to right."""
    return [frame.picture for frame in crowded_belt(["gear", "fuse", "key", "gear"])][::2]


class StandInCamera:
    """Gives whichever picture it was last shown, and is lost while that is None."""

    def __init__(self, photo, fps=20):
        self.source, self.fps = Source("stand-in", "camera", fps, self._read), fps
        self.show(photo)

    def show(self, photo):
        self.picture = None if photo is None else np.asarray(open_image(photo))

    def _read(self, stop):
        index, lost = 0, False
        while not stop.wait(1 / self.fps):
            captured, picture = time.perf_counter(), self.picture
            if lost != (lost := picture is None):
                yield Event("camera_lost" if lost else "camera_back", "the stand-in changed")
            if not lost:
                yield Frame("stand-in", index, index / self.fps, picture, captured)
                index += 1


@contextmanager
def running(stream):
    """The stream on a thread; gives the list of its predictions."""
    predictions = []
    thread = threading.Thread(target=predictions.extend, args=[stream], daemon=True)
    thread.start()
    try:
        yield predictions
    finally:
        stream.stop()
        thread.join()


def prepared_samples(stream):
    """Run the stream, and give each frame's input as the network saw it."""
    samples, observe = [], stream.adaptation.observe
    stream.adaptation.observe = lambda *arguments: (samples.append(arguments[1]), observe(*arguments))
    for _ in stream:
        pass
    return samples


@contextmanager
def chromium(*arguments):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=list(arguments))
        yield browser
        browser.close()
