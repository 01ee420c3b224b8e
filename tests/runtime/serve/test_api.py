import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import edge_cil
from edge_cil import EdgeCilError, teaching
from edge_cil_runtime.serve import monitor, review
from edge_cil_runtime.settings import LoadSettings
from tests.conftest import FIRST_TASK, SECOND_TASK, cli, json_lines
from tests.rig import Command, StandInCamera, http, until

AWKWARD = 'a/b "Äpfel" \\ #+ {x}'


def upload(client, photo):
    return client.post("/api/predict", files={"image": (photo.name, photo.read_bytes())})


def teach(client, name, photos, **fields):
    files = [("images", (photo.name, photo.read_bytes())) for photo in photos]
    return client.post("/api/classes", data={"name": name, **fields}, files=files)


def names(client):
    return {entry["name"] for entry in client.get("/api/classes").json()}


def verdict(record):
    return {key: value for key, value in record.items() if key not in ("source", "latency_ms")}


def test_web_alone_answers_uploads_as_the_command_line_does(model, photos):
    photo = photos / "test/gear/000.jpg"
    [expected] = json_lines(cli("predict", model, photo, "--json").stdout)
    with Command("run", model, "--web", "0") as run, http(run.link) as client:
        assert run.link.startswith("http://127.0.0.1:")
        record = upload(client, photo).json()
        assert record.keys() == expected.keys() and verdict(record) == verdict(expected)
        assert client.get("/api/classes").json() == json.loads(cli("classes", model, "--json").stdout)
        assert client.get("/healthz").status_code == 200
        assert client.post("/api/trigger").status_code == 409
        assert {"/api/predict", "/api/events", "/metrics"} <= client.get("/openapi.json").json()["paths"].keys()
        assert "already in use" in cli("run", model, "--web", client.base_url.port, status=1).stderr
        with client.stream("GET", "/api/events"):
            assert run.stop() == 0


def test_a_rotated_upload_is_answered_as_its_upright_twin(serve, exported, photos):
    client, upright = serve(exported).client, photos / "test/bolt/000.jpg"
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.open(upright).transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    turned = client.post("/api/predict", files={"image": ("turned.png", file.getvalue())})
    assert verdict(turned.json()) == verdict(upload(client, upright).json())


def test_bad_requests_are_explained_and_change_nothing(serve, model, photos):
    served = serve(model, photos / "test/gear/000.jpg")
    client, before = served.client, served.model.classifier.manifest.revision
    mixed = [
        ("images", ("good.jpg", (photos / "extra/key/000.jpg").read_bytes())),
        ("images", ("cut.jpg", b"\xff\xd8")),
    ]
    as_json = {"content-type": "application/json"}
    for response, status, words in [
        (client.post("/api/predict", files={"image": ("notes.txt", b"hello")}), 400, "notes.txt"),
        (client.post("/api/predict", files={"photo": ("a.jpg", b"")}), 422, "image"),
        (client.post("/api/classes", data={"name": "key"}, files=mixed), 400, "cut.jpg"),
        (client.post("/api/classes", data={"name": " "}, files=mixed[:1]), 400, "empty"),
        (client.post("/api/classes", data={"name": "key"}, files=mixed[1:] * 201), 413, "200"),
        (client.post("/api/classes/rename", json={"name": "gaer", "new_name": "x"}), 400, "'gear'"),
        (client.post("/api/classes/forget", content=rb'{"name": "\ud800"}', headers=as_json), 400, "UTF-8"),
        (client.post("/api/classes/forget", json={"name": "gear", "moveto": "bolt"}), 422, "moveto"),
        (client.post("/api/classes/undo", json={"revision": 1}), 422, "revision"),
        (client.post("/api/classes", data={"name": "key", "dry-run": "true"}, files=mixed[:1]), 422, "dry-run"),
        (client.post("/api/adaptation/freeze", json={"freeze": False}), 422, "freeze"),
        (client.post("/api/classes/undo", json={"to": 999}), 400, "999"),
        (client.post("/api/review/teach", json={"name": "x", "frames": [1]}), 400, "no longer"),
        (client.put("/api/region", json={"x": 0.5, "y": 0, "width": 0.9, "height": 1}), 400, "inside"),
        (client.put("/api/region", content='{"x":NaN,"y":0,"width":1,"height":1}', headers=as_json), 400, "inside"),
    ]:
        assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text
    assert client.get("/api/status").json()["revision"] == before


def test_classes_are_taught_renamed_forgotten_and_restored(serve, good_model, photos):
    served, keys = serve(good_model), sorted((photos / "extra/key").iterdir())
    client, trained = served.client, {*FIRST_TASK, *SECOND_TASK}
    assert teach(client, "key", keys[:2], dry_run="true").json()["revision"] is None and names(client) == trained
    report = teach(client, "key", keys).json()
    assert report["added"] == len(keys) and report["confusions"]
    assert served.model.teach("key", keys).added == 0  # uploads and files are the same photos
    client.post("/api/classes/rename", json={"name": "key", "new_name": AWKWARD}).raise_for_status()
    assert upload(client, photos / "test/key/000.jpg").json()["label"] == AWKWARD
    client.post("/api/classes/forget", json={"name": AWKWARD}).raise_for_status()
    assert names(client) == trained
    client.post("/api/classes/undo").raise_for_status()
    assert names(client) == trained | {AWKWARD}


def test_sixteen_clients_each_get_their_own_answer_beside_the_camera(serve, exported, photos):
    served = serve(exported, photos / "test/gear/000.jpg", reuse=False)
    sent = sorted((photos / "test").glob("*/*.jpg"))[:16]
    expected = [verdict(served.model.predict(photo).to_dict()) for photo in sent]
    assert len({record["familiarity"] + record["confidence"] for record in expected}) > 8
    with ThreadPoolExecutor(16) as clients:
        responses = list(clients.map(lambda photo: upload(served.client, photo), sent * 3))
    assert [verdict(response.json()) for response in responses] == expected * 3


def test_a_trigger_answers_a_new_frame_neither_reused_nor_smoothed(serve, real, photos):
    served = serve(real, photos / "test/gear/000.jpg")
    for part in ("gear", "gear", "fuse", "bolt"):
        served.camera.show(photos / f"test/{part}/000.jpg")
        last = served.predictions[-1].frame
        record = served.client.post("/api/trigger").json()
        assert record["label"] == part and record["passes"] >= 1 and record["frame"] > last


def test_a_lost_camera_is_unhealthy_and_gives_no_picture(serve, exported, photos):
    photo = photos / "test/gear/000.jpg"
    served = serve(exported, photo)
    client, seen = served.client, []
    with client.stream("GET", "/api/events") as events:
        for line in events.iter_lines():
            record = json.loads(line.removeprefix("data: ")) if line.startswith("data") else {}
            seen.append(record)
            if "label" in record:
                served.camera.show(None)
            if record.get("camera") == "lost" and any(one.get("event") == "camera_lost" for one in seen):
                break
    refused = client.get("/healthz"), client.get("/api/picture.jpg"), client.post("/api/trigger")
    assert [response.status_code for response in refused] == [503] * 3
    served.camera.show(photo)
    until(lambda: client.get("/healthz").status_code == 200)
    assert Image.open(io.BytesIO(client.get("/api/picture.jpg").content)).size == (480, 360)


def test_a_trigger_waits_for_a_slow_cameras_next_frame(serve, exported, photos, monkeypatch):
    served = serve(exported, photos / "test/gear/000.jpg")
    served.stream.source = replace(served.stream.source, fps=0.1)
    monkeypatch.setattr(monitor, "STALLED_AFTER", 0.001)
    assert served.client.post("/api/trigger").json()["label"] == "gear"


def test_frames_that_stop_without_a_word_are_unhealthy(serve, exported, photos, monkeypatch):
    monkeypatch.setattr(monitor, "STALLED_AFTER", 0.3)
    served = serve(exported, photos / "test/gear/000.jpg")
    served.camera.fps = 0.001
    until(lambda: served.client.get("/healthz").json() == {"healthy": False, "camera": "stalled"})


def test_the_region_decides_what_the_model_sees(serve, good_model, photos):
    both = np.hstack([Image.open(photos / f"test/{part}/000.jpg") for part in ("gear", "fuse")])
    client = serve(good_model, Image.fromarray(both)).client
    for x, part in ((0, "gear"), (0.5, "fuse")):
        client.put("/api/region", json={"x": x, "y": 0, "width": 0.5, "height": 1}).raise_for_status()
        assert client.post("/api/trigger").json()["label"] == part
        assert client.post("/api/predict", files={"image": client.get("/api/seen.png").content}).json()["label"] == part
    client.delete("/api/region").raise_for_status()
    assert client.get("/api/status").json()["region"] is None


def test_a_cameras_region_outlasts_the_run(serve, good_model, photos, monkeypatch):
    both = Image.fromarray(np.hstack([Image.open(photos / f"test/{part}/000.jpg") for part in ("gear", "fuse")]))
    first = serve(good_model, both)
    first.client.put("/api/region", json={"x": 0.5, "y": 0, "width": 0.5, "height": 1}).raise_for_status()
    first.stream.stop()
    assert serve(good_model, both).predictions[0].label == "fuse"
    assert serve(good_model, both, roi=(0, 0, 0.5, 1)).predictions[0].label == "gear"
    for other in ({"name": "another camera"}, {"kind": "video"}):
        assert first.model.stream(replace(first.camera.source, **other), adapt="off").region is None

    monkeypatch.setattr(teaching, "open_source", lambda *_: first.camera.source)
    teaching.teach(good_model, "filmed", [], "0", 0.2, None, False, LoadSettings(), {})
    assert first.model.predict(photos / "test/fuse/000.jpg").label == "filmed"

    first.client.delete("/api/region").raise_for_status()
    assert serve(good_model, both).stream.region is None
    (good_model / "regions.json").write_text("{")
    with pytest.raises(EdgeCilError, match=r"regions\.json is damaged"):
        first.model.stream(first.camera.source)


def test_adaptation_is_frozen_and_reset(serve, model, photos):
    client = serve(model, photos / "test/gear/000.jpg", adapt="continual").client
    for path, frozen in (("freeze", True), ("reset", False)):
        client.post(f"/api/adaptation/{path}").raise_for_status()
        assert (client.get("/api/status").json()["adaptation"] == "frozen") == frozen
        with edge_cil.load(model) as restarted:
            assert (restarted.stream(StandInCamera(None).source).adaptation.state == "frozen") == frozen


def test_metrics_keep_names_as_text_and_let_forgotten_ones_go(serve, good_model, photos):
    served = serve(good_model, photos / "test/gear/000.jpg")

    def samples(name):
        families = text_string_to_metric_families(served.client.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == f"edge_cil_{name}"]

    served.client.post("/api/classes/rename", json={"name": "gear", "new_name": AWKWARD}).raise_for_status()
    until(lambda: [sample.labels for sample in samples("answers_total")] == [{"label": AWKWARD}])
    assert 1 <= samples("latency_seconds_count")[0].value <= samples("frames_answered_total")[0].value
    assert samples("camera_up")[0].value == 1


def test_the_review_queue_groups_unknowns_and_teaches_a_group(serve, good_model, photos):
    served = serve(good_model, photos / "test/gear/000.jpg")
    client = served.client

    def groups():
        return client.get("/api/review").json()

    def show(photo):
        served.camera.show(photo)
        client.post("/api/trigger")

    assert groups() == []
    for photo in sorted((photos / "extra/key").iterdir()):
        show(photo)
    until(lambda: groups() and len(groups()[0]["frames"]) >= 3)
    keys = groups()[0]
    show(Image.effect_noise((320, 240), 80))
    noise = until(lambda: [group for group in groups() if group["id"] > max(keys["frames"])])[-1]
    assert keys["kind"] == "unknown"
    assert Image.open(io.BytesIO(client.get(f"/api/review/{keys['frames'][0]}.jpg").content)).size == (160, 120)

    client.post("/api/review/dismiss", json={"frames": noise["frames"]}).raise_for_status()
    client.post("/api/trigger")
    report = client.post("/api/review/teach", json={"name": "key", "frames": keys["frames"]}).json()
    assert report["added"] == len(keys["frames"])
    assert not {group["id"] for group in groups()} & {keys["id"], noise["id"]}
    show(photos / "test/key/000.jpg")
    assert client.post("/api/trigger").json()["label"] == "key"


@pytest.mark.parametrize("alike, most", [(2, (3, 1)), (-1, (1, 2))])
def test_the_review_queue_is_bounded(serve, good_model, photos, monkeypatch, alike, most):
    for name, value in {"ALIKE": alike, "MAX_GROUPS": 3, "GROUP_FRAMES": 2}.items():
        monkeypatch.setattr(review, name, value)
    served = serve(good_model, photos / "extra/key/000.jpg")
    for photo in sorted((photos / "extra").glob("*/*.jpg")):
        served.camera.show(photo)
        served.client.post("/api/trigger")
    groups = served.client.get("/api/review").json()
    assert (len(groups), max(len(group["frames"]) for group in groups)) == most
