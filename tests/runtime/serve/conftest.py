import errno
import os
import shutil
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

import edge_cil
from edge_cil_runtime.model import files
from edge_cil_runtime.serve.server import WebServer
from tests.rig import StandInCamera, http, running, until


@pytest.fixture
def good_model(tmp_path, real):
    """A copy of `real` to change."""
    return shutil.copytree(real, tmp_path / "model")


@pytest.fixture(params=[errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def break_disk(request, monkeypatch):
    """Makes every write to a model fail as such a disk does, and gives the cause. Permissions would not stop root."""

    def fail(*_):
        raise OSError(request.param, os.strerror(request.param))

    def start():
        monkeypatch.setattr(files, "_replace", fail)
        return os.strerror(request.param).lower()

    return start


@pytest.fixture
def serve(tmp_path_factory, exported, real):
    """Serves a model in this process: on a stand-in camera that shows `photo`, or else uploads only."""
    with ExitStack() as stack:

        def start(folder, photo=None, address="0", token=None, **streaming):
            if photo and folder in (exported, real):  # a camera keeps its review queue with the model
                folder = shutil.copytree(folder, tmp_path_factory.mktemp("served") / "model")
            model = stack.enter_context(edge_cil.load(folder))
            camera = photo and StandInCamera(photo)
            stream = camera and model.stream(camera.source, **{"adapt": "off", **streaming})
            server = stack.enter_context(closing(WebServer(address, model, *[stream] * bool(stream), token=token)))
            client = stack.enter_context(http(server.url))
            predictions = stream and stack.enter_context(running(stream))
            until(lambda: not stream or predictions)
            return SimpleNamespace(
                model=model, camera=camera, stream=stream, server=server, client=client, predictions=predictions
            )

        yield start
