import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

import pytest

import edge_cil
from edge_cil_runtime.serve.server import WebServer
from tests.rig import StandInCamera, http, running, until


@pytest.fixture
def good_model(tmp_path, real):
    """A copy of `real` to change."""
    return shutil.copytree(real, tmp_path / "model")


class SmallDisk:
    """A real file system that can be filled or made read-only. Permissions would not stop root."""

    def __init__(self, folder):
        self.folder = folder

    def mount(self, options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.folder]).returncode == 0

    @contextmanager
    def full(self):
        with suppress(OSError), open(self.folder / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))
        yield
        (self.folder / "filler").unlink()

    @contextmanager
    def read_only(self):
        until(lambda: self.mount("remount,ro"))  # it is refused while a file is being written
        yield
        assert self.mount("remount,rw")


@pytest.fixture
def small_disk(tmp_path_factory):
    disk = SmallDisk(tmp_path_factory.mktemp("disk"))
    if sys.platform != "linux" or not disk.mount("size=48m"):
        pytest.skip("this user cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk.folder], check=True)


@pytest.fixture
def serve(tmp_path_factory, exported, real):
    """Serves a model in this process: on a stand-in camera that shows `photo`, or else uploads only."""
    with ExitStack() as stack:

        def start(folder, photo=None, address="0", token=None, fps=20, **streaming):
            if photo and folder in (exported, real):  # a camera keeps its review queue with the model
                folder = shutil.copytree(folder, tmp_path_factory.mktemp("served") / "model")
            model = stack.enter_context(edge_cil.load(folder))
            camera = photo and StandInCamera(photo, fps)
            stream = camera and model.stream(camera.source, **{"adapt": "off", **streaming})
            server = stack.enter_context(closing(WebServer(address, model, *[stream] * bool(stream), token=token)))
            client = stack.enter_context(http(server.url))
            predictions = stream and stack.enter_context(running(stream))
            until(lambda: not stream or predictions)
            return SimpleNamespace(
                model=model, camera=camera, stream=stream, server=server, client=client, predictions=predictions
            )

        yield start
