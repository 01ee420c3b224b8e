"""train, teach, predict and eval on photos with boxes, and the scores that eval gives."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import edge_cil
from edge_cil.box_evaluation import Truth, score_boxes
from edge_cil.box_training import BOX_BACKBONE, box_options
from edge_cil.cli import main
from edge_cil_runtime.found import FoundObject
from tests.conftest import json_lines
from tests.scenes import COLOURS, SIZE, scene
from tests.stored import copy_stored, write_pictures


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if status == 0 else result.output


def write_yolo(folder, photos):
    folder.mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(COLOURS))
    for number, photo in enumerate(photos):
        photo.image.save(folder / f"{number}.png")
        corners = [(list(COLOURS).index(name), *np.reshape(box, (2, 2)) / SIZE) for name, box in photo.boxes]
        rows = [" ".join(map(str, [label, *(low + high) / 2, *high - low])) for label, low, high in corners]
        (folder / f"{number}.txt").write_text("\n".join(rows))


def test_from_labelled_photos_to_counted_objects(tmp_path, backbone):
    model, data = tmp_path / "model", tmp_path / "data"
    write_yolo(data / "train", [scene(seed, ["ball", "block"]) for seed in range(3)])
    write_yolo(data / "test", [scene(100)])
    write_yolo(tmp_path / "more", [scene(10), scene(11)])
    assert "2 classes from 12 images" in run("train", model, data, "--backbone", backbone)
    assert json.loads(run("eval", model, data, "--json"))["classes"]["cone"]["ap50"] == 0
    assert "no box is of class 'cones'" in run("teach", model, "cones", tmp_path / "more", status=1)
    assert "added 2 photos" in run("teach", model, "cone", tmp_path / "more/0.png")
    assert "added 2 photos, skipped 2" in run("teach", model, "cone", tmp_path / "more")
    assert "mAP50 is 100.0 on 1 images, or 100.0 with three" in run("eval", model, data)

    [record] = json_lines(run("predict", model, data / "test", "--json", "--save", tmp_path / "out"))
    assert sorted(one["label"] for one in record["objects"]) == sorted(2 * list(COLOURS))
    changed = (np.asarray(Image.open(tmp_path / "out/0.png")) != np.asarray(scene(100).image)).any(-1)
    assert all(changed[one["box"][1], one["box"][0]] for one in record["objects"]) and changed.mean() < 0.3
    assert "would overwrite" in run("predict", model, data / "test", "--save", data / "test", status=1)

    edge_cil.rebuild(model, backbone, size=128)
    assert json.loads(run("eval", model, data, "--json"))["map50"] == 100


def test_a_bad_photo_leaves_no_model_behind(tmp_path):
    with pytest.raises(edge_cil.EdgeCilError, match="cannot read gone"):
        edge_cil.train(tmp_path / "model", [scene(0), edge_cil.BoxedPhoto("gone.jpg")])
    assert not (tmp_path / "model").exists()


def test_only_the_default_backbone_gets_the_default_size():
    assert box_options({}) == BOX_BACKBONE and box_options({"backbone": "resnet18"}) == {"backbone": "resnet18"}


def test_a_region_and_an_empty_class_from_the_command_line(tmp_path):
    model, photos = copy_stored(tmp_path / "model"), write_pictures(tmp_path / "photos", "yellow")
    run("teach", model, "bare", photos, "--roi", "0,0,0.5,1", "--empty")
    assert "yes" in run("classes", model) and "--roi 0,0,0.5,1" in run("classes", model)
    assert "\tbare\t" in run("predict", model, photos / "0.png", "--roi", "0,0,0.5,1", "--save", tmp_path / "out")
    assert min(Image.open(tmp_path / "out/0.png").size) >= 320
    assert "0.png: the region of interest" in run("predict", model, photos, "--roi", "0,0,999,999", status=1)


def test_average_precision_by_hand():
    left, right, crowd = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 90, 50)
    truth = Truth(np.array([left, right, crowd, left], float), np.array([*"aaab"]), np.array([0, 0, 1, 0], bool))
    found = [
        FoundObject((45, 5, 55, 15), "a", 0.95),  # in the crowd, so it does not count
        FoundObject(left, "A", 0.9),
        FoundObject(left, "a", 0.8),  # a second box on the same object is wrong
        FoundObject((20, 0, 30, 20), "a", 0.2, certainty=0.2),  # an IoU of exactly 0.5 is right
        FoundObject(left, None, 0.9),
    ]
    report = score_boxes([found], [truth])
    expected = (51 + 50 * 2 / 3) / 101
    assert report["map50"] == round(100 * expected / 2, 2)
    assert report["objects"] == {"precision": 50, "recall": 33.33, "f1": 40}
