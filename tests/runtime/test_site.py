import json
import re
import shutil
import socket
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.sinks.video_writer import VideoWriter
from edge_cil_runtime.site_file import MAX_CAMERAS, read_site
from tests.conftest import cli, json_lines
from tests.rig import MOSQUITTO, Mosquitto, crowded_pictures, http, payloads, running, until

ROOT = Path(__file__).parents[2]
CAMERA = 'model = "shop"\n[cameras.door]\nsource = "belt.avi"\n'


def write(folder, text):
    (folder / "site.toml").write_text(text, encoding="utf-8")
    return folder / "site.toml"


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "there are no cameras; add a table"),
        ("model = shop", "line 1, column 9.*needs quotes"),
        ('model =\u00a0"shop"', r"column 8\); the character there is a no-break space, so replace it with a plain"),
        ("dwell = 2\r\n\u200bweb = 80", "line 2.*zero width space, so delete it"),
        ("model = \u201cshop\u201d", "left double quotation mark, so use straight quotes"),
        ("model = Äpfel", "needs quotes"),
        ("model =\n", "needs quotes"),
        ('model = "C:\\Users\\shop"', "single quotes"),
        ("budgetms = 5\n" + CAMERA, "no key 'budgetms' here; did you mean 'budget_ms'"),
        ("dwell = -1\n" + CAMERA, "toml: dwell must be at least 0"),
        ('source = "belt.avi"\n' + CAMERA, "move it to a camera's table"),
        (CAMERA + "web = 8080", "cameras.door: .*move it to the top"),
        (CAMERA + 'items = "several"', "cameras.door: items must be one of one, many"),
        (CAMERA + 'mqtt = "${NOT_SET_ANYWHERE}"', "cameras.door: mqtt: .*NOT_SET_ANYWHERE is not set"),
        (CAMERA + "zones.bin = [0, 0, 1]", "cameras.door: zones.bin: roi must be four numbers"),
        (CAMERA + "zones.bin.dwell = 2", "zones.bin: it has no roi; add"),
        (CAMERA + '[cameras.Door]\nsource = "b"', "two cameras are named 'Door'"),
        ('[cameras.door]\nsource = "belt.avi"', "cameras.door: it has no model; add"),
        ('model = "shop"\n[cameras.door]', "cameras.door: give it one source"),
        ('[camera.door]\nsource = "belt.avi"', "did you mean 'cameras'"),
        (CAMERA + "[zones.bin]", r"write \[cameras.CAMERA.zones.NAME\]"),
        (CAMERA + "zones = [[0, 0, 1, 1]]", r"write \[cameras.CAMERA.zones.NAME\]"),
        ("[[cameras]]", r"write \[cameras.NAME\]"),
        ("".join(f"[cameras.c{n}]\n" for n in range(MAX_CAMERAS + 1)), f"at most {MAX_CAMERAS} cameras"),
        (CAMERA, "cameras.door: .*shop is not a model"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(tmp_path, text, words):
    with pytest.raises(EdgeCilError, match=words) as error:
        edge_cil.load_site(write(tmp_path, text))
    assert str(error.value).startswith(f"{tmp_path / 'site.toml'}: ")


def test_the_manuals_example_reads_the_same_however_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("YARD_PASSWORD", "s3cret")
    text = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/zones.md").read_text(), re.DOTALL)[0]
    plan = read_site(path := write(tmp_path, text), {})
    assert "s3cret" in plan.cameras["yard"].source and plan.cameras["yard"].zones["door"].model == str(
        tmp_path / "yard"
    )
    for encoding, newline in (("utf-8-sig", "\r\n"), ("utf-8", "\r")):
        path.write_bytes(text.replace("\n", newline).replace("budget_ms", "Budget-MS").encode(encoding))
        assert read_site(path, {}) == plan


def test_the_command_runs_every_camera_and_one_that_fails_stops_no_other(tmp_path, exported, video):
    cameras = f"""
        model = '{exported}'
        adapt = "off"
        jsonl = "out/{{camera}}.jsonl"
        cameras.whole.source = '{video}'
        cameras.halves = {{ source = '{video}', zones = {{ left = [0, 0, 0.5, 1], right = [0.5, 0, 0.5, 1] }} }}
        cameras.wrong = {{ source = '{video}', roi = [900, 0, 90, 90] }}
    """
    result = cli("run", "--config", write(tmp_path, cameras), "--jsonl", "-", status=1)
    places = [(one["camera"], one.get("zone")) for one in json_lines(result.stdout) if "label" in one]
    assert [places.count(one) for one in (("whole", None), ("halves", "left"), ("halves", "right"))] == [48] * 3
    assert "error: cameras.wrong: the region" in result.stderr and not (tmp_path / "out").exists()


def test_cameras_may_not_write_over_each_other(tmp_path, exported, video):
    cameras = "".join(f"cameras.{name}.source = '{video}'\n" for name in "ab")
    with pytest.raises(EdgeCilError, match=r"put \{camera\} in the name"):
        edge_cil.load_site(write(tmp_path, f"model = '{exported}'\nsave_video = 'out.mp4'\n{cameras}"))


@pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
def test_a_site_shares_an_engine_and_serves_each_camera_while_one_is_silent(tmp_path, real, photos):
    for name in ("parts", "shelf"):
        shutil.copytree(real, tmp_path / name)
    with closing(VideoWriter(tmp_path / "belt.avi", 7.5)) as writer:
        for number, picture in enumerate(crowded_pictures()):
            writer.write(picture, number / 7.5)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Mosquitto(tmp_path) as broker,
        broker.subscribed() as messages,
    ):
        text = f"""
            model = "parts"
            adapt = "off"
            web = 0
            mqtt = "{broker.url}/plant"
            cameras.away.source = "rtsp://127.0.0.1:{silent.getsockname()[1]}/"
            cameras.belt = {{ source = "belt.avi", line = [0.5, 0, 0.5, 1] }}
            [cameras.shelf]
            source = '{photos / "test/gear/000.jpg"}'
            model = "shelf"
            loop = true
            realtime = true
            fps = 2
            zones."Tür/1" = [0, 0, 1, 1]
        """
        with edge_cil.load_site(write(tmp_path, text)) as site, running(site), http(site.link) as client:
            belt, shelf = site.cameras["belt"].model, site.cameras["shelf"].model
            assert belt is not shelf and belt.snapshot.queue is shelf.snapshot.queue
            until(lambda: len(client.get("/api/items").json()) == 4 and payloads(messages, "label"))
            health = client.get("/healthz")
            assert (health.status_code, health.json()["cameras"]["away"]) == (503, "starting")
            assert client.post("/api/trigger", params={"camera": "shelf"}).json()["zone"] == "Tür/1"
            assert "choose from 'away'" in client.get("/api/status", params={"camera": "x"}).json()["detail"]
            with client.stream("GET", "/api/events", params={"camera": "shelf"}) as events:
                answer = next(line for line in events.iter_lines() if '"frame"' in line)
                assert json.loads(answer.removeprefix("data: "))["camera"] == "shelf"

            families = text_string_to_metric_families(client.get("/metrics").text)
            samples = [(one.name, one.labels, one.value) for family in families for one in family.samples]
            assert ("edge_cil_items_total", {"camera": "belt", "direction": "right", "label": "gear"}, 2) in samples
            assert ("edge_cil_state", {"camera": "shelf", "zone": "Tür/1", "label": "gear"}, 1) in samples

            [key] = (one["event_id"] for one in client.get("/api/items").json() if one["item"]["label"] is None)
            assert client.get(f"/api/items/{key}.jpg").content.startswith(b"\xff\xd8")
            assert client.post("/api/items/teach", json={"name": "key", "items": [key]}).json()["added"] == 1
            assert "key" in belt.classifier.names and "key" not in shelf.classifier.names
            assert [one["counts"] for one in client.post("/api/totals/reset").json()] == [{"fuse": 1, "gear": 2}]
            assert [(one["counts"], one["unknown"]) for one in client.get("/api/totals").json()] == [({}, 0)]
        until(lambda: payloads(messages, "status").count("offline") == 3)
    topics = {message.topic for message in messages}
    assert {"plant/belt/item", "plant/belt/totals", "plant/shelf/label", "plant/away/status"} < topics
