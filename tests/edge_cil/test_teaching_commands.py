"""teach, classes, rename, forget, undo, history, pack and merge, as they are typed."""

import json
import os
import shlex
import unicodedata

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil import teaching
from edge_cil.demo.belt import HEIGHT, WIDTH, BeltFrame, write_video
from edge_cil_runtime.events import Event
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.settings import LoadSettings
from edge_cil_runtime.sources.frames import Frame, Source
from tests.conftest import cli, json_lines
from tests.stored import copy_stored, picture, write_pictures


@pytest.fixture
def small(tmp_path):
    return copy_stored(tmp_path / "my shop")


def classes(model):
    with edge_cil.load(model) as loaded:
        return {entry["name"]: entry["images"] for entry in loaded.classes()}


def test_a_week_in_the_shop(small, tmp_path):
    photos, before = write_pictures(tmp_path / "new", "yellow"), classes(small)
    assert "lemon: would add 5 photos" in cli("teach", small, "lemon", photos, "--dry-run").stdout
    assert classes(small) == before
    taught = cli("teach", small, "lemon", photos, write_pictures(tmp_path / "wrong", "blue", 1)).stdout
    assert "lemon: added 6 photos; 6 in all." in taught and "also in: blue" in taught
    assert cli("forget", small, "lemon", "--photo", tmp_path / "wrong", "--move-to", "plum").stdout == (
        "done: move 1 of lemon's photos to plum\n"
    )
    cli("rename", small, "lemon", "[bold]citrus")
    assert "[bold]citrus" in cli("classes", small).stdout
    assert cli("pack", small, tmp_path / "one.pack", "[bold]citrus").stdout.endswith(": 1 class\n")
    first = json.loads(cli("classes", small, "--photos", "--json").stdout)[0]
    cli("forget", small, first["name"], "--photo", first["photos"][0])
    assert "give --restore" in cli("merge", small, tmp_path / "one.pack").stderr
    assert cli("merge", small, tmp_path / "one.pack", "--restore").stdout == "[bold]citrus: added 1 photo\n"
    assert "taking back: merge 1 class; the model is left with 5 classes" in cli("undo", small).stdout
    assert classes(small) == {**before, "[bold]citrus": 4, "plum": 1}


def test_forget_says_what_still_holds_the_class_and_how_to_purge(small):
    first, last = (cli("forget", small, name).stdout for name in ("red", "green"))
    assert "adapter" in first and "adapter" not in last
    assert "forget red" in cli("history", small).stdout
    purged = cli(*shlex.split(last.split("run: edge-cil")[1]), "--json").stdout
    assert [entry["change"] for entry in json.loads(purged)] == ["purge the history"]


def test_any_name_survives_the_c_locale(small, tmp_path):
    names = {"Äpfel": "pink", "りんご": "yellow", "a/b": "cyan", "4011 banana": "orange"}
    environment = {**os.environ, "LC_ALL": "C"}
    for name, colour in names.items():
        photos = write_pictures(tmp_path / "写真" / colour, colour, 2)
        cli("teach", small, name, photos, env=environment)
    again = cli(
        "teach", small, unicodedata.normalize("NFD", "Äpfel"), tmp_path / "写真/pink", "--json", env=environment
    )
    assert (json.loads(again.stdout)["name"], json.loads(again.stdout)["skipped"]) == ("Äpfel", 2)
    asked = [tmp_path / "写真" / colour / "0.png" for colour in names.values()]
    answers = json_lines(cli("predict", small, *asked, "--json", env=environment).stdout)
    assert [(answer["source"], answer["label"]) for answer in answers] == list(zip(map(str, asked), names, strict=True))
    assert all(name in cli("classes", small, env=environment).stdout for name in list(names)[:2])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["teach", "kiwi"], 2, "either photos or --camera"),
        (["teach", "kiwi", "gone.jpg"], 1, "error: cannot read gone.jpg: No such file"),
        (["teach", "kiwi", "--camera", "gone.mp4"], 1, "error: gone.mp4: no such file"),
        (["teach", "kiwi", "a.jpg", "--roi", "0,0,5,5"], 1, "error: cannot read a.jpg"),
        (["forget", "gren"], 1, "error: there is no class 'gren'; did you mean 'green'?"),
        (["teach", "kiwi", "a.jpg", "--reject-rate", "3"], 1, "error: the reject rate must be a fraction"),
        (["undo", "--expect", "1"], 1, "error: nothing was undone"),
        (["rebuild"], 1, "keeps no photos to rebuild from"),
        (["sync", "gone"], 1, "error: gone is not a model"),
        (["merge", "gone.pack"], 1, "error: gone.pack: no such file"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(small, arguments, status, message):
    before = Store(small).manifest()
    result = cli(arguments[0], small, *arguments[1:], status=status)
    assert message in result.stderr.splitlines()[-1] and not result.stdout
    assert status == 2 or len(result.stderr.splitlines()) == 1
    assert Store(small).manifest() == before


def test_a_photo_is_not_taken_for_the_name_that_was_left_out(small, photos):
    assert "is a photo" in cli("teach", small, *sorted((photos / "extra/key").iterdir()), status=2).stderr


def teach(folder, name, photos=(), camera=None, seconds=5, roi=None, dry_run=False, **creating):
    return teaching.teach(str(folder), name, photos, camera, seconds, roi, dry_run, LoadSettings(), creating)


def test_teach_creates_a_model_that_answers(tmp_path, backbone, photos):
    result = cli("teach", tmp_path / "new", "gear", photos / "first/gear", "--backbone", backbone)
    assert "is a new model" in result.stderr and "added 8 photos" in result.stdout
    assert result.stderr.count("keeps a small copy of each photo") == 1
    listed = json.loads(cli("photos", tmp_path / "new", "gear", "--json", "--out", tmp_path / "out").stdout)
    assert {photo["source"] for photo in listed} == {path.name for path in (photos / "first/gear").iterdir()}
    assert {path.stem for path in (tmp_path / "out/gear").iterdir()} == {photo["id"] for photo in listed}
    assert listed[0]["id"] in cli("photos", tmp_path / "new").stdout
    teach(tmp_path / "new", "bolt", [photos / "first/bolt"], backbone=backbone)
    with edge_cil.load(tmp_path / "new") as model:
        assert [model.predict(photos / "first" / name / "000.jpg").label for name in ("gear", "bolt")] == [
            "gear",
            "bolt",
        ]


def test_a_dry_run_or_a_mistake_creates_no_model(tmp_path, backbone, photos):
    assert teach(tmp_path / "new", "gear", [photos / "first/gear/000.jpg"], dry_run=True, backbone=backbone).added == 1
    for mistake in ({"photos": ["gone.jpg"]}, {"camera": "gone.mp4"}):
        with pytest.raises(edge_cil.EdgeCilError, match="gone"):
            teach(tmp_path / "new", "gear", backbone=backbone, **mistake)
    assert not any(tmp_path.iterdir())


def test_another_backbone_is_refused_not_ignored(small, backbone):
    with pytest.raises(edge_cil.EdgeCilError, match=r"backbone is .* and cannot become"):
        teach(small, "pink", [picture("pink", 0)], backbone=backbone)


def test_teach_from_a_camera_takes_distinct_frames_of_its_seconds_and_region(small, tmp_path):
    def frame(colour, number):
        halves = np.hstack([picture("green", 0), picture(colour, number)])
        return BeltFrame(np.array(Image.fromarray(halves).resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)), None)

    frames = [frame("yellow", number // 5) for number in range(20)] + [frame("pink", 0)] * 10
    write_video(tmp_path / "camera.avi", iter(frames))
    options = "--camera", tmp_path / "camera.avi", "--seconds", 1.2, "--roi", "0.5,0,0.5,1", "--json"
    assert 2 <= json.loads(cli("teach", small, "lemon", *options).stdout)["added"] <= 4
    with edge_cil.load(small) as model:
        assert [model.predict(picture(colour, 100)).label for colour in ("yellow", "pink")] == ["lemon", None]


@pytest.mark.parametrize("frames", [0, 1])
def test_a_camera_that_stops_does_not_hang_teaching(small, monkeypatch, frames):
    def read(stop):
        yield from (Frame("0", index, 0, picture("pink", index)) for index in range(frames))
        yield Event("camera_lost", "camera 0 gives no picture")
        assert stop.wait(60)

    monkeypatch.setattr("edge_cil.filming.CAMERA_GRACE", 0)
    monkeypatch.setattr(teaching, "open_source", lambda *_: Source("0", "camera", 30, read))
    if frames:
        assert teach(small, "pink", camera="0", seconds=0.1).added == 1
    else:
        with pytest.raises(edge_cil.EdgeCilError, match="0 gave no picture"):
            teach(small, "pink", camera="0", seconds=0.1)
