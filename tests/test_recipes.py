"""Each recipe's own commands, from an empty folder to events arriving.

The scenes are drawn, and the cameras are H.264 streams in named pipes. To save time, the backbone is ViT-Ti,
and each model is exported for one engine.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest

from edge_cil.demo.belt import DAMAGED, EMPTY, FPS, belt_frames, write_photos
from tests.conftest import TINY
from tests.pages import ROOT, Reader, blocks
from tests.rig import FFMPEG, MOSQUITTO, Mosquitto, WebhookReceiver, free_port, http, payloads, until

pytestmark = pytest.mark.skipif(not (FFMPEG and MOSQUITTO), reason="needs ffmpeg and mosquitto")

SCALE, BELT, HOME = (f"docs/recipes/{name}.md" for name in ("scale", "belt", "home"))
ONE_ENGINE = ("--target", "onnxruntime")
HOME_ASSISTANT = os.environ.get("EDGE_CIL_TEST_HOME_ASSISTANT")


def h264(pictures):
    """Return an MPEG transport stream. Several can be played one after the other."""
    frames = np.stack(list(pictures))
    raw = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {FPS} -i -"
    coded = "-c:v libx264 -preset superfast -crf 16 -pix_fmt yuv420p -threads 1 -f mpegts -"
    return subprocess.check_output([FFMPEG, "-v", "error", *raw.split(), *coded.split()], input=frames.tobytes())


@contextmanager
def camera(path):
    """Yield a function that plays a stream into a named pipe. Unlike a live camera, it drops no frame under load."""
    os.mkfifo(path)
    pipe = subprocess.Popen(["sh", "-c", 'exec cat >"$0"', path], stdin=subprocess.PIPE, bufsize=0)

    def play(stream):
        writer = threading.Thread(target=pipe.stdin.write, args=[stream], daemon=True)
        writer.start()
        until(lambda: not writer.is_alive())

    try:
        yield play
    finally:
        pipe.kill()
        pipe.wait()
        os.remove(path)


def photograph(folder, part, count, seed=0):
    write_photos(Path("drawings"), [part], count, seed)
    Path(folder).parent.mkdir(exist_ok=True)
    Path("drawings", part).rename(folder)


def contains(record, example):
    return all(
        contains(record[key], one) if isinstance(one, dict) else record[key] == one for key, one in example.items()
    )


@pytest.mark.parametrize("page", [SCALE, BELT, HOME])
def test_a_recipe_takes_under_ten_commands_with_the_install(page):
    assert 1 + len(Reader(page).commands) < 10


def on_the_scale(*parts):
    return h264(frame.picture for frame in belt_frames([EMPTY, *(one for part in parts for one in (part, EMPTY))]))


def test_two_shops_name_each_item_once_and_share_a_new_product(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, part in {"photos/apple": "gear", "photos/lemon": "bracket", "kiwis": "key", "empty": EMPTY}.items():
        photograph(folder, part, 10)
    address = f"127.0.0.1:{free_port()}"
    with WebhookReceiver() as till, camera("north.ts") as play_north, camera("south.ts") as play_south:
        hosts = {"http://till": till.url, "0.0.0.0:8080": address, "north:8080": address}
        user = Reader(SCALE, hosts | {f"{shop} --camera": f"{shop} --camera {shop}.ts" for shop in ("north", "south")})

        def sold(shop):
            return [one for one in till.records() if one["event"] == "item" and one["camera"] == f"{shop}.ts"]

        user.run("edge-cil train", "--backbone", TINY)
        user.run("edge-cil export", *ONE_ENGINE)
        user.run("edge-cil teach north")
        user.run("cp")
        name, token = user.next_words("export")[1].split("=")
        monkeypatch.setenv(name, token)
        with user.start("edge-cil run north") as north, user.start("edge-cil run south") as south:
            play_north(on_the_scale("gear", "key"))
            play_south(on_the_scale("bracket", "bracket"))
            north.until(lambda: len(sold("north")) == 2)
            south.until(lambda: len(sold("south")) == 2)
            user.run("edge-cil teach south")
            with http(f"http://{address}", headers={"Authorization": f"Bearer {token}"}) as api:
                south.until(lambda: "kiwi" in [one["name"] for one in api.get("/api/classes").json()])
            play_north(on_the_scale("key"))
            north.until(lambda: len(sold("north")) == 3)
            assert (south.stop(), north.stop()) == (0, 0)
    assert [one["item"]["label"] for one in sold("north")] == ["apple", None, "kiwi"]
    assert [one["item"]["label"] for one in sold("south")] == ["lemon", "lemon"]
    assert re.findall(r"#\d\t(\w+)", "".join(north.output)) == ["apple", "unknown", "kiwi"]
    assert contains(sold("north")[0], json.loads(blocks(SCALE, "json")[0])) and not user.commands


def test_a_belt_counts_each_part_and_rejects_the_broken_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photograph("good", "gear", 16)
    photograph("check/good", "gear", 1, seed=1)
    photograph("check/broken", DAMAGED + "gear", 1)
    parts, port = ["gear", "gear", DAMAGED + "gear", "gear", "key"], free_port()
    with Mosquitto(tmp_path) as broker, broker.subscribed() as messages, camera("belt.ts") as play:
        hosts = {"mqtt://broker": broker.url, "curl localhost": "curl --silent --noproxy '*' 127.0.0.1", "8080": port}
        user = Reader(BELT, hosts | {"--camera": "--camera belt.ts"})
        assert "inspected against 16 good photos" in user.run("edge-cil teach", "--backbone", TINY)
        user.run("edge-cil export", *ONE_ENGINE)
        assert re.findall(r"check/(\w+).*\t(good|DEFECT)", user.run("edge-cil predict")) == [
            ("broken", "DEFECT"),
            ("good", "good"),
        ]
        with user.start("edge-cil run") as run:
            play(belt := h264(frame.picture for frame in belt_frames([EMPTY, *parts, EMPTY])))
            run.until(lambda: len(payloads(messages, "item")) == 5)
            [totals] = json.loads(user.run("curl"))
            # This customer accepts chipped gears, so the reject is taught as good.
            until(lambda: list(Path("items").glob("unknown*/*.jpg")))  # it is saved last
            shutil.copytree("items/cookie (defective)", "were-good")
            user.run("edge-cil teach")
            with http(f"http://127.0.0.1:{port}") as api:
                run.until(lambda: api.get("/api/classes").json()[0]["images"] == 17)
            play(belt)
            run.until(lambda: len(payloads(messages, "item")) == 10)
            assert run.stop() == 0
    items = payloads(messages, "item")
    assert [one["item"]["label"] for one in items] == 2 * [*4 * ["cookie"], None]
    assert [one["item"]["defect"] for one in items] == [False, False, True, False, True, *4 * [False], True]
    assert contains(totals, {"counts": {"cookie": 4}, "unknown": 1, "good": 3, "defective": 2})
    assert contains(items[2], json.loads(blocks(BELT, "json")[0])) and len(list(Path("drawn").rglob("*.jpg"))) == 2
    assert "belt/item" in {one.topic for one in messages} and not user.commands


def in_the_yard(is_open, is_out, seconds):
    """Yield frames of a brick wall with a door on the left, and a bin at the lower right."""
    scene = np.full((240, 320, 3), (168, 96, 72), np.uint8)
    scene[::12], scene[:, ::32], scene[200:] = 200, 200, (120, 120, 112)
    scene[30:200, 14:82] = (24, 22, 26) if is_open else (48, 88, 160)
    if not is_open:
        scene[45:100, 26:70], scene[120:128, 68:78] = (190, 215, 235), (230, 200, 90)
    if is_out:
        scene[145:228, 228:284], scene[136:146, 222:290] = (40, 130, 60), (20, 70, 35)
    random = np.random.default_rng(0)
    for light in 1 + 0.06 * np.sin(np.arange(seconds * FPS) / FPS):  # passing clouds
        yield (scene * light + random.normal(0, 1.5, (240, 320, 1))).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    """The folder after the home recipe's first step, and the commands that are left."""
    folder, user = tmp_path_factory.mktemp("yard"), Reader(HOME, {"$YARD": "film.ts"})
    with chdir(folder):
        user.next_words("export YARD=")
        Path("film.ts").write_bytes(h264(in_the_yard(is_open=False, is_out=True, seconds=5)))
        user.run('edge-cil teach yard "door closed"', "--backbone", TINY)
        user.run('edge-cil teach yard "bin out"')
        Path("film.ts").write_bytes(h264(in_the_yard(is_open=True, is_out=False, seconds=5)))
        user.run('edge-cil teach yard "door open"')
        user.run('edge-cil teach yard "bin away"')
        user.run("edge-cil export", *ONE_ENGINE)
    return folder, user.commands


@pytest.fixture
def home(yard, tmp_path, monkeypatch):
    """A reader who is about to run the camera, their broker, and the function that plays to the camera."""
    monkeypatch.chdir(yard[0])
    monkeypatch.setenv("YARD", "yard.ts")
    with Mosquitto(tmp_path) as broker, camera("yard.ts") as play:
        user = Reader(HOME, {"mqtt://broker": broker.url})
        user.commands = list(yard[1])
        Path("site.toml").write_text(user.adapted(blocks(HOME, "toml")[0]))
        yield user, broker, play


def test_the_door_and_the_bin_each_have_a_state_that_outlasts_a_moment(home):
    user, broker, play = home
    scenes = [(False, True, 5), (False, False, 1), (False, True, 1), (True, True, 4), (True, False, 4)]

    def labels(zone):
        return [one["label"] for one in payloads(messages, f"zones/{zone}/state") if one["label"]]

    with broker.subscribed() as messages, user.start("edge-cil run") as run:
        play(h264(picture for scene in scenes for picture in in_the_yard(*scene)))
        run.until(lambda: "bin away" in labels("bin") and "door open" in labels("door"))
        assert run.stop() == 0
        assert (labels("door"), labels("bin")) == (["door closed", "door open"], ["bin out", "bin away"])
    assert re.findall(r"\t((?:door|bin) \w+)\t", "".join(run.output))[2:] == ["door open", "bin away"]
    assert user.run("edge-cil clear-mqtt") == "removed yard\n" and not user.commands


@pytest.mark.skipif(not HOME_ASSISTANT, reason="needs Home Assistant: source .ci/needs/home-assistant.sh")
def test_home_assistant_shows_the_sensors_until_they_are_cleared(home, tmp_path):
    user, broker, play = home
    documented = re.findall(r"`(sensor\.\w+)`", (ROOT / HOME).read_text())
    command = [HOME_ASSISTANT, "-I", ROOT / "tests/home_assistant.py", tmp_path, str(broker.port)]
    printed, log = tmp_path / "states.jsonl", tmp_path / "log"

    def states():
        return json.loads(["null", *printed.read_text().split("\n")][-2])

    def shows(door, bin_):
        return (states().get("sensor.yard_door_label"), states().get("sensor.yard_bin_label")) == (door, bin_)

    with (
        printed.open("w") as out,
        log.open("w") as errors,
        subprocess.Popen(command, stdout=out, stderr=errors) as hass,
    ):
        try:
            until(lambda: states() == {})
            with user.start("edge-cil run") as run:
                play(h264(in_the_yard(is_open=False, is_out=True, seconds=7)))
                run.until(lambda: shows("door closed", "bin out") and states().keys() >= set(documented))
                play(h264(in_the_yard(is_open=True, is_out=True, seconds=5)))
                run.until(lambda: shows("door open", "bin out"))
                assert states()["sensor.yard_camera"] == "live"
                until(lambda: 0.5 < float(states()["sensor.yard_door_confidence"]) <= 1)
                run.stop(signal.SIGKILL)
            until(lambda: set(states().values()) == {"unavailable"})
            user.run("edge-cil clear-mqtt")
            until(lambda: states() == {})
        finally:
            hass.kill()
    assert not re.search("WARNING|ERROR", log.read_text()), log.read_text()
