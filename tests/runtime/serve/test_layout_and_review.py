"""What the page sets, over HTTP and across a restart."""

import io
from contextlib import closing
from itertools import cycle

import numpy as np
import pytest
from PIL import Image, ImageDraw

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.mqtt.sink import Mqtt
from edge_cil_runtime.serve.pace import Pace
from edge_cil_runtime.serve.server import WebServer
from edge_cil_runtime.sources.frames import Frame, Source
from tests.rig import MOSQUITTO, Mosquitto, http, payloads, running, until

HALVES = [{"name": "left", "roi": [0, 0, 0.5, 1]}, {"name": "right", "roi": [0.5, 0, 0.5, 1], "dwell": 1}]


@pytest.fixture
def both(photos):
    return Image.fromarray(np.hstack([Image.open(photos / f"test/{part}/000.jpg") for part in ("gear", "fuse")]))


def test_a_videos_zones_change_in_mid_run_and_are_kept_while_its_options_stay(model, both):
    def read(_):
        return (Frame("clip", index, index / 10, picture) for index, picture in enumerate(cycle([np.asarray(both)])))

    source = Source("clip", "video", 10, read)
    with edge_cil.load(model) as loaded:
        stream = loaded.stream(source, adapt="off")
        with closing(WebServer("0", loaded, stream)) as server, http(server.url) as client, running(stream) as results:
            until(lambda: results)
            client.put("/api/layout", json={"zones": HALVES}).raise_for_status()
            assert client.post("/api/trigger", params={"zone": "right"}).json()["label"] == "fuse"
        frames = [result.frame for result in results if result.zone in (None, "left")]
        assert frames == list(range(len(frames)))
        assert [(zone.name, zone.zone.dwell) for zone in loaded.stream(source).zones] == [("left", None), ("right", 1)]
        for options in ({"roi": (0, 0, 1, 1)}, {"dwell": 3}):
            assert [zone.name for zone in loaded.stream(source, **options).zones] == [None]
        stream.state_file("layout.json").write_text("{")
        with pytest.raises(EdgeCilError, match=r"layout\.json is damaged"):
            loaded.stream(source)


def test_a_bad_or_stale_layout_is_refused_and_changes_nothing(serve, model, both):
    client = serve(model, both).client
    before = client.get("/api/layout").json()
    for body, status, words in [
        ({"zones": []}, 400, "at least one"),
        ({"zones": [HALVES[0], HALVES[0]]}, 400, "name of its own"),
        ({"zones": [HALVES[0], {}]}, 400, "name must be"),
        ({"zones": [{"roi": [0, 0, 0.4, 1], "line": [0.9, 0, 0.9, 1]}]}, 400, "outside"),
        ({"zones": [{"roi": [0.5, 0, 0.9, 1]}]}, 400, "inside"),
        ({"zones": [{"model": 1}]}, 400, "below 1"),
        ({"zones": [{"region": [0, 0, 1, 1]}]}, 422, "region"),
        ({"zones": HALVES, "expect": "older"}, 409, "someone else"),
    ]:
        response = client.put("/api/layout", json=body)
        assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text
    assert client.get("/api/layout").json() == before and client.post("/api/trigger").is_success


@pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
def test_mqtt_follows_new_zones(tmp_path, serve, model, both):
    served = serve(model, both)
    with Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        served.stream.sinks.append(sink := Mqtt(broker.url, served.stream))
        with closing(sink):
            served.client.put("/api/layout", json={"zones": HALVES}).raise_for_status()
            until(lambda: any(state["label"] == "fuse" for state in payloads(messages, "zones/right/state")))
            served.client.put("/api/layout", json={"zones": HALVES[:1]}).raise_for_status()
            until(lambda: any(one.topic.endswith("right/state") and not one.payload for one in list(messages)))
            served.stream.sinks.remove(sink)


@pytest.mark.parametrize("keep_photos", [True, False])
def test_the_review_queue_and_its_dismissals_outlast_the_run(serve, good_model, photos, keep_photos):
    spring, noise = photos / "extra/spring/000.jpg", Image.effect_noise((320, 240), 80)
    with edge_cil.load(good_model) as model:
        model.configure(keep_photos=keep_photos)
    first = serve(good_model, noise)
    [dismissed] = until(lambda: first.client.get("/api/review").json())
    first.camera.show(spring)
    until(lambda: len(first.client.get("/api/review").json()) == 2)
    first.client.post("/api/review/dismiss", json={"frames": dismissed["frames"]}).raise_for_status()
    groups = first.client.get("/api/review").json()
    first.stream.stop()

    second = serve(good_model, noise)
    for _ in range(3):
        second.client.post("/api/trigger")
    assert second.client.get("/api/review").json() == groups * keep_photos
    assert bool(list(good_model.rglob("*.frame"))) == keep_photos
    if keep_photos:
        taught = second.client.post("/api/review/teach", json={"name": "spring", "frames": groups[0]["frames"]})
        assert taught.json()["added"] == 1 and not list(good_model.rglob("*.frame"))


def test_a_purge_empties_the_review_queue_of_a_running_camera(serve, good_model, photos):
    served = serve(good_model, photos / "extra/spring/000.jpg")
    [group] = until(lambda: served.client.get("/api/review").json())
    served.client.post("/api/review/dismiss", json={"frames": []})  # it saves the queue at once
    assert list(good_model.rglob("*.frame"))
    served.camera.show(photos / "first/gear/000.jpg")
    until(lambda: served.predictions[-1].label == "gear")
    served.model.purge()
    served.model.rename("bolt", "screw")  # so that the purge need not be the revision that the camera loads
    served.model.refresh()
    assert served.client.get("/api/review").json() == []
    assert served.client.get(f"/api/review/{group['frames'][0]}.jpg").status_code == 404
    until(lambda: not list(good_model.rglob("*.frame")))


def test_reused_frames_do_not_dilute_the_late_ones():
    pace = Pace()
    for number, latency_ms in enumerate([30, None, None, 50, None, 10, 40, None, None]):
        pace.add(latency_ms, dropped_so_far=number)
    described = pace.describe(budget_ms=20)
    assert (described["late"], described["dropped"]) == (0.75, 0.5) and 50 <= described["suggested_budget_ms"] < 60
    assert pace.describe(budget_ms=60)["suggested_budget_ms"] is None


def test_a_heat_map_shows_where_the_defect_is(serve, model, photos):
    def upload(image):
        image.save(file := io.BytesIO(), "PNG")
        return "part.png", file.getvalue()

    client, part = serve(model).client, Image.open(photos / "first/gear/000.jpg")
    assert client.post("/api/predict?heat_map=true", files={"image": upload(part)}).json()["heat_map"] is None
    for entry in client.get("/api/classes").json():
        client.post("/api/classes/forget", json={"name": entry["name"]})
    good = [("images", upload(part.point(lambda level, more=more: level + more))) for more in range(3)]
    report = client.post("/api/classes", data={"name": "gear", "inspect": True}, files=good).json()
    assert report["inspection"]["good"] == 3

    ImageDraw.Draw(part).rectangle((220, 160, 260, 200), "red")
    record = client.post("/api/predict?heat_map=true", files={"image": upload(part)}).json()
    heat = np.array(record["heat_map"])
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert record["defect"] and heat.shape == (48, 64) and abs(row - 24) < 8 and abs(column - 32) < 8
    drawn = Image.open(io.BytesIO(client.post("/api/predict.jpg", files={"image": upload(part)}).content))
    assert drawn.size == part.size and np.abs(np.asarray(drawn, int) - np.asarray(part)).max() > 100
