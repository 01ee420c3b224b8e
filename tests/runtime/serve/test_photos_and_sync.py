"""Photos, history and sync over HTTP."""

import io
import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.records import ClassRecord, PhotoRecord, Records, photo_key
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.serve.server import WebServer
from edge_cil_runtime.sync import remote
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.packs import Pack
from tests.conftest import cli
from tests.rig import Command, until
from tests.stored import copy_migrated, counts, held, id_of, picture, pictures, write_pictures

TOKEN = "a-long-secret"
ID = "0123456789abcdef"


def test_one_photo_is_listed_shown_moved_and_removed(serve, tmp_path):
    device, files = serve(copy_migrated(tmp_path / "shop")), write_pictures(tmp_path / "photos", "pink")
    client = device.client
    client.post(
        "/api/classes", data={"name": "a/b"}, files=[("images", (p.name, p.read_bytes())) for p in files.iterdir()]
    )
    listed = client.get("/api/photos", params={"name": "a/b"}).json()
    assert {one["source"]: one["id"] for one in listed} == {f"{n}.png": id_of(picture("pink", n)) for n in range(5)}
    first, second = (one["id"] for one in listed[:2])
    assert Image.open(io.BytesIO(client.get(f"/api/photos/{first}.jpg").content)).size == (32, 32)
    moved = client.post("/api/photos/forget", json={"name": "a/b", "photos": [first], "move_to": "red"}).json()
    client.post("/api/photos/forget", json={"name": "a/b", "photos": [second]})
    assert (counts(device.model)["a/b"], counts(device.model)["red"]) == (3, 9)
    assert client.get(f"/api/photos/{second}.jpg").status_code == 404
    for photos in ([str(files / "4.png")], []):  # a path is not an id
        assert client.post("/api/photos/forget", json={"name": "a/b", "photos": photos}).status_code == 400
    assert client.post("/api/classes/undo", json={"expect": moved["revision"]}).status_code == 409
    assert client.get("/api/history").json()[-1]["change"] == client.get("/api/status").json()["undoable"]


def test_sync_with_a_device_needs_its_token(serve, tmp_path):
    hub, shop = serve(copy_migrated(tmp_path / "hub"), token=TOKEN), copy_migrated(tmp_path / "shop")
    hub.model.teach("pink", pictures("pink"))
    Editor(Store(shop)).rename("blue", "navy")
    assert "wants its token" in cli("sync", shop, hub.server.url, status=1).stderr
    printed = cli("sync", shop, f"{hub.server.url}#token={TOKEN}", "--dry-run").stdout
    assert "would change:\n  pink: new, with 5 photos" in printed and TOKEN not in printed
    report = json.loads(cli("sync", shop, hub.server.url, "--token", TOKEN, "--json").stdout)
    assert report["here"]["photos"] == 5 and report["there"]["changes"][0]["renamed_from"] == "blue"
    assert held(Editor(Store(shop))) == held(hub.model) and "navy" in hub.model.classifier.names


def test_run_stays_in_step_with_a_hub_that_comes_late(tmp_path):
    shop, frames = copy_migrated(tmp_path / "shop"), write_pictures(tmp_path / "frames", "pink", 1, start=100)
    lines = tmp_path / "lines.jsonl"
    with socket.socket() as reserved, edge_cil.load(copy_migrated(tmp_path / "hub")) as hub:
        reserved.bind(("127.0.0.1", 0))  # it refuses connections until the hub takes its place
        port = reserved.getsockname()[1]
        hub.teach("pink", pictures("pink"))
        options = "--loop", "--realtime", "--fps", 5, "--jsonl", lines, "--token", TOKEN
        with Command("run", shop, "--source", frames, *options, "--sync", f"http://127.0.0.1:{port}") as run:
            until(lambda: lines.exists() and "sync_failed" in lines.read_text())
            reserved.close()
            with closing(WebServer(str(port), hub, token=TOKEN)):
                Editor(Store(shop)).forget("green")
                until(lambda: '"label": "pink"' in lines.read_text() and "green" not in counts(hub))
                assert run.stop() == 0
    assert lines.read_text().count("sync_failed") == 1


def bad_packs(manifest):
    def pack(name="kiwi", photo=ID, key=None, width=24, value=1.0, jpegs=None):
        record = PhotoRecord.model_construct(photo=photo, class_id=ID, label=name)
        records = Records.of({ID: ClassRecord.model_construct(name=name)}, {key or photo_key(photo, name): record})
        photos = Photos.of([ID], np.zeros((1, 25)), np.full((1, width), value, np.float32))
        return Pack.of(manifest, records, photos, jpegs or {}).to_bytes()

    return {
        "not a pack": b"\xff" * 100,
        "control character": pack(name="a\nb\0"),
        "should match pattern": pack(photo="../../../../x"),
        "another photo's key": pack(key="0" * 24),
        "do not fit": pack(width=7),
        "out of range": pack(value=1e30),
        "not a whole JPEG": pack(jpegs={ID: b"<script>"}),
        "is damaged": pack()[:-1] + b"!",
    }


def test_a_device_refuses_bad_input_and_gives_out_no_forgotten_photo(serve, tmp_path):
    device = serve(copy_migrated(tmp_path / "hub"))
    device.model.teach("pink", picture("pink", 0))
    before = device.model.forget("pink")
    for cause, body in bad_packs(before).items():
        answer = device.client.post("/api/sync/receive?sender=shop&continued=false", content=body)
        assert answer.status_code == 400 and cause in answer.json()["detail"]
    assert device.client.post("/api/sync/inventory", json={"shards": [".."]}).status_code == 422
    ids = [id_of(picture("pink", 0))]
    pack = Pack.from_bytes(device.client.post("/api/sync/fetch", json={"embeddings": ids, "jpegs": ids}).content, "")
    assert not pack.jpegs and not len(pack.photos) and device.model.store.manifest() == before


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html>", "does not answer as an edge-cil device"),
        (200, b'{"format": 99}', "format 99, newer"),
        (200, b" " * 2000, "answered with more than"),
        (404, b"", "needs a newer release"),
        (302, b"", "HTTP status 302"),
    ],
    ids=["a page", "a newer format", "too much", "an old release", "a redirect"],
)
def test_a_server_that_is_not_a_device_gets_a_clear_error(tmp_path, monkeypatch, status, body, message):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(remote, "MAX_MESSAGE_BYTES", 1000)
    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.raises(EdgeCilError, match=message):
        threading.Thread(target=server.handle_request, daemon=True).start()
        remote.RemotePeer(f"http://127.0.0.1:{server.server_port}").state()
