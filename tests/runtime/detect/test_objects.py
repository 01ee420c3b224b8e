"""A model that is taught boxes finds objects, and its classes change like any others."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil.box_evaluation import Truth, score_boxes
from edge_cil_runtime.detect.grid import join_tiles
from edge_cil_runtime.limits import MAX_BOXES, MAX_SCENES
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.boxed import BoxedPhoto
from edge_cil_runtime.teach.packs import Pack, read_pack
from tests.scenes import scene

TEST = scene(100)


def load(folder):
    return edge_cil.load(folder, backend="onnxruntime")


@pytest.fixture(scope="module")
def taught(tmp_path_factory, exported):
    """It knows balls and blocks. Its photos also show cones, with no boxes."""
    folder = shutil.copytree(exported, tmp_path_factory.mktemp("objects") / "model")
    with load(folder) as model:
        assert model.predict(TEST.image).objects is None
        gained = model.teach_boxes([scene(seed, marked=["ball", "block"]) for seed in range(3)])
        assert gained == {"ball": 6, "block": 6}
    return folder


@pytest.fixture
def finder(tmp_path, taught):
    with load(shutil.copytree(taught, tmp_path / "finder")) as model:
        yield model


def found(model, **options):
    return model.predict(TEST.image, **options).objects


def recalls(model):
    report = score_boxes([found(model)], [Truth.of(TEST)[1]])
    return {name: one["recall"] for name, one in report["classes"].items()}


def test_it_finds_the_marked_classes_and_a_region_keeps_the_photos_coordinates(finder):
    whole = found(finder)
    assert sorted(one.label for one in whole) == ["ball", "ball", "block", "block"]
    assert recalls(finder) == {"ball": 100, "block": 100, "cone": 0}
    assert finder.predict(TEST.image).to_dict()["objects"][0].keys() == {"box", "label", "confidence"}
    padded = np.pad(np.asarray(TEST.image), ((50, 0), (70, 9), (0, 0)))
    assert finder.predict(padded, roi=(70, 50, 400, 300)).objects == [one.moved(70, 50) for one in whole]
    assert {one["name"]: one["boxes"] for one in finder.classes() if "boxes" in one} == {"ball": 6, "block": 6}


def test_a_class_that_old_photos_show_unmarked_can_be_added_and_forgotten_exactly(finder):
    before, manifest = found(finder), finder.snapshot.manifest
    report = finder.teach("cone", [scene(10), scene(11)])
    assert (report.added, report.skipped) == (4, 0)
    assert recalls(finder) == {"ball": 100, "block": 100, "cone": 100}
    assert finder.teach("cone", scene(10)).revision == report.revision
    after = finder.forget("cone")
    assert found(finder) == before and (after.patches, after.fitted) == (manifest.patches, manifest.fitted)
    finder.undo()
    assert recalls(finder)["cone"] == 100


def test_renaming_fits_nothing_and_forgetting_every_box_leaves_no_scene(finder):
    fitted, scenes = finder.snapshot.manifest.fitted, set(finder.snapshot.manifest.patches)
    assert finder.rename("ball", "zorb").fitted == fitted
    assert [one.label for one in found(finder)].count("zorb") == 2
    finder.forget("zorb")
    finder.purge()
    assert scenes <= finder.store.kept.ids()
    finder.forget("block")
    assert not finder.purge().patches and found(finder) is None and not scenes & finder.store.kept.ids()


def test_training_again_keeps_corrections_and_replaces_a_redrawn_box(finder):
    first = scene(0, marked=["ball", "block"])
    finder.forget("block", first.image)
    assert finder.teach_boxes([first]) == {"ball": 0, "block": 0}
    redrawn = replace(first, boxes=[("ball", np.add(first.boxes[0][1], 2))])
    assert finder.teach_boxes([redrawn]) == {"ball": 1}
    assert {one["name"]: one["boxes"] for one in finder.classes() if "boxes" in one} == {"ball": 6, "block": 4}


@pytest.mark.parametrize("way", ["sync", "pack"])
def test_boxes_travel_to_another_model_even_without_photos(finder, model, tmp_path, way):
    with load(model) as other:
        if way == "sync":
            assert finder.sync(model).there.unusable == 0
            assert finder.sync(model).there.embeddings == 0
            assert other.store.kept.ids() == finder.store.kept.ids()
        else:
            finder.pack(tmp_path / "a.pack", ["ball", "block"])
            assert other.merge(tmp_path / "a.pack") == {"ball": 6, "block": 6}
        assert found(other) == found(finder)


def test_another_backbone_learns_the_boxes_from_the_kept_photos(finder, real, tmp_path):
    finder.forget("block")
    finder.forget("ball", [scene(1).image, scene(2).image])
    finder.pack(tmp_path / "a.pack", ["ball"], with_photos=True)
    with load(shutil.copytree(real, tmp_path / "other")) as other:
        other.merge(tmp_path / "a.pack")
        best = other.predict(scene(0).image).objects[:2]
    assert score_boxes([best], [Truth.of(scene(0, marked=["ball"]))[1]])["map50"] == 100


def test_a_pack_with_misshapen_patch_features_is_refused(finder, tmp_path):
    finder.pack(tmp_path / "a.pack")
    pack = read_pack(tmp_path / "a.pack")
    cut = {id_: {**own, "levels": own["levels"][:, 1:]} for id_, own in pack.patches.items()}
    with pytest.raises(EdgeCilError, match="wrong shapes"):
        Pack.from_bytes(replace(pack, patches=cut).to_bytes(), "it")


def test_damaged_patch_features_block_no_change_and_rebuild_repairs_them(finder, caplog):
    digest = min(finder.snapshot.manifest.patches.values())
    (finder.store.folder / "blobs" / f"{digest}.safetensors").write_bytes(b"damaged")
    assert len(finder.forget("block").patches) == 2 and "is damaged" in caplog.text
    assert len(finder.editor.embed_again().patches) == 3


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: [BoxedPhoto(TEST.image, [("ball", (1, 2, 3))])], "four numbers"),
        (lambda: [BoxedPhoto(TEST.image, [("ball", (90, 20, 30, 40))])], "covers no part of the photo"),
        (lambda: [BoxedPhoto(TEST.image, [("ball", (500, 20, 600, 40))])], "which is 400x300"),
        (lambda: [BoxedPhoto(TEST.image, [("ball", (0, 0, np.nan, 40))])], "covers no part"),
        (lambda: [BoxedPhoto(TEST.image)], "none of the photos has a box"),
        (lambda: [TEST, BoxedPhoto("gone.jpg")], "cannot read gone.jpg"),
        (lambda: [TEST] * (MAX_SCENES + 1), f"at most {MAX_SCENES}"),
        (lambda: [replace(TEST, boxes=TEST.boxes * MAX_BOXES)], f"at most {MAX_BOXES}"),
        (lambda: ["tray.jpg"], "list of edge_cil.BoxedPhoto"),
    ],
)
def test_bad_boxes_are_refused_and_change_nothing(taught, make, message):
    revision = Store(taught).manifest().revision
    with load(taught) as model, pytest.raises(EdgeCilError, match=message):
        model.teach_boxes(make())
    assert Store(taught).manifest().revision == revision


def test_tiles_are_joined_in_reading_order():
    grid = np.arange(6 * 6 * 2, dtype=np.float32).reshape(6, 6, 2)
    tiles = [grid[y : y + 3, x : x + 3].reshape(9, 2) for y in (0, 3) for x in (0, 3)]
    np.testing.assert_allclose(join_tiles([*tiles, np.ones((9, 2), np.float32)]), grid + 1, rtol=1e-6)
