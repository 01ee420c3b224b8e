"""A class remembers that it means "nothing there", and the region that it was taught in."""

import numpy as np
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.sources.frames import Region
from tests.conftest import cli
from tests.stored import INSPECTED, copy_stored, part, picture, write_pictures

RIGHT_HALF = (0.5, 0, 0.5, 1)


@pytest.fixture
def shop(tmp_path):
    with edge_cil.load(copy_stored(tmp_path / "shop")) as model:
        yield model


def frame(seed):
    """Yellow on the right, and noise on the left."""
    right = np.asarray(picture("yellow", seed))
    return np.hstack([np.random.default_rng(seed).integers(0, 256, right.shape, np.uint8), right])


def test_the_empty_mark_follows_its_class_and_no_other(shop, tmp_path):
    photos = [picture("yellow", seed) for seed in range(4)]
    shop.teach("bare", photos[:2])
    assert shop.teach("bare", photos[:2], empty=True).added == 0
    shop.teach("bare", photos[2:])
    shop.forget("bare", photos[:2])
    shop.forget("bare", photos[2], move_to="lemon")
    shop.rename("bare", "nothing")
    assert shop.refresh().empty_labels == {"nothing"}
    shop.pack(tmp_path / "a.pack")
    with edge_cil.load(copy_stored(tmp_path / "other")) as other:
        other.merge(tmp_path / "a.pack")
        assert other.refresh().empty_labels == {"nothing"}
    shop.teach("nothing", photos[3], empty=False)
    assert not shop.refresh().empty_labels
    shop.undo()
    assert [one["name"] for one in shop.classes() if one.get("empty")] == ["nothing"]


def test_a_mark_on_one_device_and_a_rename_on_another_both_hold(shop, tmp_path):
    shop.teach("bare", picture("yellow", 0))
    with edge_cil.load(copy_stored(tmp_path / "other")) as other:
        other.sync(shop.store.folder)
        other.rename("bare", "nothing")
        shop.teach("bare", picture("yellow", 0), empty=True)
        other.sync(shop.store.folder)
        assert other.refresh().empty_labels == shop.refresh().empty_labels == {"nothing"}


def test_a_region_is_cut_out_remembered_and_hinted_at(shop, caplog):
    assert shop.refresh().region_hint(Region(*RIGHT_HALF)) is None
    shop.teach("lemon", [frame(seed) for seed in range(3)], roi=RIGHT_HALF)
    assert shop.teach("lemon", picture("yellow", 0), dry_run=True).added == 0
    assert shop.predict(frame(9), roi=RIGHT_HALF).label == "lemon" and "taught with" not in caplog.text
    assert [shop.predict(frame(9), roi=(0, 0, 0.5, 1)).label for _ in range(2)] == [None, None]
    assert caplog.text.count("'lemon' was taught with --roi 0.5,0,0.5,1") == 1
    assert shop.refresh().region_hint(Region(0.52, 0, 0.48, 1)) is None
    assert shop.forget("lemon", frame(1)).change == "forget 1 of lemon's photos"


def test_a_zone_is_named_in_the_hint(shop):
    shop.teach("open", picture("yellow", 0), view=View.of(Region(*RIGHT_HALF), "door"))
    assert "--zone door=0.5,0,0.5,1, but the model now sees the whole frame" in shop.refresh().region_hint(None)


@pytest.mark.parametrize("roi, message", [((0, 0, 9000, 5), "inside the frame"), ("left", "four numbers")])
def test_a_bad_region_is_refused(shop, roi, message):
    with pytest.raises(EdgeCilError, match=message):
        shop.predict(frame(0), roi=roi)
    with pytest.raises(EdgeCilError, match=message):
        shop.teach("lemon", frame(0), roi=roi)


@pytest.mark.parametrize(
    ("good", "defective"), [("train/good", "Bad"), ("test/good", "test/crack"), ("part", "part (defective)")]
)
def test_a_folder_of_good_and_defective_parts_is_not_taught_as_good(tmp_path, good, defective):
    write_pictures(tmp_path / "data" / good, "orange", 3)
    write_pictures(tmp_path / "data" / defective, "pink", 1)
    with edge_cil.load(copy_stored(tmp_path / "line", 2)) as line:
        with pytest.raises(EdgeCilError, match="seems to hold defective parts"):
            line.teach("part", tmp_path / "data", inspect=True)
        assert line.teach("plain", tmp_path / "data", dry_run=True).added == 4
        assert line.teach("part", tmp_path / "data" / good, inspect=True).added == 3
        assert line.teach("part", tmp_path / "data" / defective).added == 1  # it corrects a false reject


def test_known_defects_are_listed_as_such_and_regrading_one_is_said(tmp_path, caplog):
    folder = copy_stored(tmp_path / "line", "2-inspection")
    assert cli("photos", folder).stdout.count(f"{INSPECTED} (defective)") == 1
    with edge_cil.load(folder) as line:
        line.teach(INSPECTED, part(7, stained=True), defective=True)
        assert "this changes" not in caplog.text
        line.teach(INSPECTED, [part(6, stained=True), part(0)])
        assert "this changes 1 photo from defective to good" in caplog.text
    assert "looks defective" in cli("photos", folder, INSPECTED).stdout
