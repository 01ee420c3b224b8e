"""What teach says of a class, and what a model of very few photos answers."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import edge_cil
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.teach.burst import best_frames
from tests.stored import copy_stored, picture, pictures


@pytest.fixture
def small(tmp_path):
    with edge_cil.load(copy_stored(tmp_path / "small")) as model:
        yield model


@pytest.fixture
def empty(tmp_path, real):
    with edge_cil.load(shutil.copytree(real, tmp_path / "empty")) as model:
        for entry in model.classes():
            model.forget(entry["name"])
        yield model


def test_a_twin_of_an_old_class_is_reported_as_confusable(small):
    report = small.teach("navy", pictures("blue", 8, start=20))
    nearest, *others = report.confusions
    assert (nearest.name, nearest.likely) == ("blue", True) and nearest.mistakes > 0
    assert len(others) == 2 and not any(other.likely for other in others)
    assert report.accuracy < 100 and report.old_classes_lose > 0
    assert report.more_photos_would_help and "apart from blue" in report.advice


def test_a_distinct_class_costs_nothing(small):
    report = small.teach("yellow", pictures("yellow", 8))
    assert not any(confusion.likely or confusion.mistakes for confusion in report.confusions)
    assert (report.accuracy, report.old_classes_lose, report.also_in) == (100, 0, [])


def test_varied_photos_of_a_distinct_class_are_enough(empty, photos):
    empty.teach("gear", photos / "first/gear")
    report = empty.teach("fuse", photos / "second/fuse")
    assert (report.more_photos_would_help, report.advice) == (False, "These photos are probably enough.")


def test_five_photos_that_are_all_recognised_give_a_range_and_are_not_enough(small):
    report = small.teach("yellow", pictures("yellow", 5))
    assert report.accuracy == 100 and report.accuracy_range[0] <= 60 and report.accuracy_range[1] == 100
    assert report.more_photos_would_help and "enough" not in report.advice


def test_a_photo_of_another_class_is_named_with_what_it_looks_like(empty, photos):
    empty.teach("gear", photos / "first/gear")
    empty.teach("fuse", photos / "second/fuse")
    assert empty.teach("washer", photos / "first/washer").suspects == []
    report = empty.teach("washer", photos / "test/gear/000.jpg")
    [suspect] = report.suspects
    assert suspect.looks_like == "gear" and "suspect" in report.advice and "enough" not in report.advice
    empty.forget("washer", suspect.id)
    assert empty.teach("washer", photos / "test/gear/000.jpg", dry_run=True).added == 1


def test_few_photos_and_photos_that_are_all_alike_need_more(small):
    one = small.teach("yellow", picture("yellow", 0))
    assert one.accuracy is None and one.more_photos_would_help and "5 or more" in one.advice
    alike = small.teach("yellow", [picture("yellow", 0) ^ np.uint8(bits) for bits in range(1, 6)])
    assert alike.more_photos_would_help and "nearly alike" in alike.advice


def test_a_photo_that_another_class_holds_is_pointed_out(small):
    assert small.teach("pink", [*pictures("pink"), picture("blue", 0)]).also_in == ["blue"]


@pytest.mark.parametrize("names", [["gear"], ["gear", "fuse"]])
@pytest.mark.parametrize("count", [1, 5])
def test_from_one_photo_upward_the_taught_is_known_and_an_empty_frame_is_not(empty, photos, names, count):
    for name in names:
        report = empty.teach(name, sorted(photos.glob(f"[fs]*/{name}/*"))[:count])
        assert (report.accuracy is None) == (count == 1 or name == names[0])
    for name in names:
        assert [empty.predict(path).label for path in sorted((photos / "test" / name).iterdir())[:2]] == [name] * 2
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    for strange in (np.full((240, 320, 3), 110, np.uint8), noise):
        answer = empty.predict(strange)
        assert answer.label is None and len(answer.top) == len(names)


def test_with_one_or_two_classes_a_third_object_is_unknown(empty, shared_data):
    third = sorted((shared_data / "trashnet/train/glass").iterdir())[:2]
    third += sorted((shared_data / "grocery/train/Arla-Standard-Milk").iterdir())[:2]
    for name in ("Banana", "Kiwi"):
        paths = sorted((shared_data / "grocery/train" / name).iterdir())
        empty.teach(name, paths[:5])
        assert [empty.predict(path).label for path in (paths[5], *third)] == [name, None, None, None, None]


def test_a_burst_gives_its_sharp_and_distinct_frames():
    sharp = list(probe_pictures(64)[1:])
    blurred = [np.array(Image.fromarray(np.rot90(frame)).filter(ImageFilter.GaussianBlur(3))) for frame in sharp]
    burst = [frame for pair in zip(sharp, blurred, strict=True) for frame in pair * 3]
    chosen = [burst[index] for index in best_frames(burst)]
    assert 2 <= len(chosen) == len({frame.tobytes() for frame in chosen})
    assert all(any(frame is one for one in sharp) for frame in chosen)


def test_a_still_scene_gives_one_frame():
    noise = np.random.default_rng(0).normal(0, 3, (20, 64, 64, 3))
    assert len(best_frames(list((probe_pictures(64)[2] + noise).clip(0, 255).astype(np.uint8)))) == 1
