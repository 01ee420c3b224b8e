"""What a model keeps of its photos, when they leave it, and when they are deleted."""

import io

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.model.kept import to_jpeg
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.model.photos import format_1_photo_id
from edge_cil_runtime.model.store import HISTORY
from edge_cil_runtime.teach import draft
from edge_cil_runtime.teach.intake import decode_photo
from tests.stored import copy_migrated, counts, held, id_of, picture, pictures, write_pictures

JPEG_START = b"\xff\xd8\xff"


@pytest.fixture
def small(tmp_path):
    with edge_cil.load(copy_migrated(tmp_path / "small")) as model:
        yield model


def test_a_photos_id_depends_on_its_pixels_alone(tmp_path):
    Image.fromarray(picture("pink", 0)).resize((1280, 720)).save(jpeg := tmp_path / "720p.jpg")
    Image.open(jpeg).save(png := tmp_path / "720p.png")
    forms = [jpeg, png, jpeg.read_bytes(), Image.open(jpeg), np.asarray(Image.open(png))]
    networks = [Preprocessing(size=size, mean=(0, 0, 0), std=(1, 1, 1)) for size in (32, 224)]
    assert len({decode_photo(form, network).id for form in forms for network in networks}) == 1
    assert decode_photo(jpeg, networks[1]).format_1_id == format_1_photo_id(load_pixels(jpeg, networks[1]))
    assert decode_photo(jpeg, networks[1], networks[0]).format_1_id == decode_photo(jpeg, networks[0]).format_1_id


@pytest.mark.parametrize(("size", "kept"), [((4000, 3000), (448, 336)), ((64, 64), (64, 64)), ((9000, 9), (1344, 1))])
def test_a_kept_photo_is_small_and_has_no_metadata(size, kept):
    image = Image.new("RGB", size)
    image.info = {"comment": b"secret", "exif": b"Exif\0\0secret", "xmp": b"secret"}
    jpeg = to_jpeg(image, 336)
    assert Image.open(io.BytesIO(jpeg)).size == kept and b"secret" not in jpeg


def test_photos_lists_the_wrong_one_first_and_writes_class_folders(small, tmp_path):
    folder = write_pictures(tmp_path / "photos", "yellow", 6)
    Image.fromarray(picture("blue", 50)).save(folder / "wrong.png")
    small.teach("../up/.", folder)
    first, *others = small.photos()
    assert first | {"id": 0, "added": 0} == {
        **{"id": 0, "label": "../up/.", "source": "wrong.png", "added": 0},
        **{"suspect": True, "looks_like": "blue"},
    }
    assert len(others) == 6 and not any(photo["suspect"] for photo in others)
    written = small.write_photos(tmp_path / "out")
    assert {path.parent.parent for path in written} == {tmp_path / "out"} and len(written) == 7
    [wrong] = (tmp_path / "out").glob(f"*/{first['id']}.jpg")
    assert np.abs(np.asarray(Image.open(wrong), int) - picture("blue", 50)).max() < 8
    small.forget("../up/.", wrong, move_to="blue")
    assert [photo["source"] for photo in small.photos("blue")] == ["wrong.png"]


@pytest.mark.parametrize("command", ["teach", pytest.param("train", marks=pytest.mark.workstation)])
def test_photos_that_were_written_out_are_recognised_when_they_come_back(small, tmp_path, command):
    small.teach("pink", pictures("pink"))
    renamed, edited, forgotten, *_ = small.write_photos(tmp_path / "out")
    renamed.rename(renamed.with_name("renamed.jpg"))
    edited.write_bytes(edited.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    small.forget("pink", forgotten)
    before = held(small)["pink"]
    if command == "train":
        edge_cil.train(small.store.folder, tmp_path / "out", epochs=0)
    else:
        small.teach("pink", [path.read_bytes() for path in forgotten.parent.iterdir() if path != forgotten])
    assert held(small)["pink"] == before | {id_of(np.asarray(Image.open(edited)))}


def test_a_forgotten_photo_is_hidden_at_once_and_deleted_with_its_last_revision(small):
    small.teach("pink", pictures("pink", 2))
    small.forget("pink", picture("pink", 0))
    gone, stays = map(id_of, pictures("pink", 2))
    assert small.photo(gone) is None and small.photo("../model") is None
    small.undo()
    assert small.photo(gone).startswith(JPEG_START)
    small.forget("pink", [gone])
    for number in range(HISTORY + 1):
        small.rename("red", ["RED", "red"][number % 2])
    assert small.store.kept.ids() == {stays}


def test_purge_erases_an_old_name_and_the_photos_of_a_model_that_stopped_keeping_them(small, caplog):
    small.teach("Ann Smith", pictures("pink"))
    small.rename("Ann Smith", "person 1")
    small.teach("cyan", pictures("cyan"), keep_photos=False)
    assert "--purge" in caplog.text and len(small.photos()) == 5
    small.undo()
    assert not small.configure().keep_photos
    small.purge()
    everything = b"".join(path.read_bytes() for path in small.store.folder.rglob("*") if path.is_file())
    assert b"Ann Smith" not in everything and not small.store.kept.ids() and counts(small)["person 1"] == 5


def test_purge_deletes_the_review_queues_and_nothing_else_of_a_cameras(small):
    cameras = small.store.folder / "cameras"
    (cameras / "0123.review").mkdir(parents=True)
    for name in ("0123.review/1.frame", "0123.review/queue.json", "0123.layout.json"):
        (cameras / name).touch()
    small.purge()
    assert [path.name for path in cameras.iterdir()] == ["0123.layout.json"]


def test_photos_leave_in_a_pack_only_when_asked(small, tmp_path):
    small.teach("pink", pictures("pink"))
    for with_photos in (False, True):
        small.pack(file := tmp_path / "pink.pack", "pink", with_photos)
        assert (JPEG_START in file.read_bytes()) == with_photos
    for keeps in (False, True):
        with edge_cil.load(copy_migrated(tmp_path / str(keeps), keeps)) as other:
            assert other.merge(file) == {"pink": 5} and len(other.photos()) == 5 * keeps


def test_past_the_cap_a_model_learns_without_keeping(small, monkeypatch, caplog):
    monkeypatch.setattr(draft, "MAX_KEPT_PHOTOS", 3)
    assert small.teach("pink", pictures("pink")).added == 5
    assert len(small.photos()) == 3 and "2 are learned but not kept" in caplog.text


@pytest.mark.parametrize("repair", ["teach", "merge"])
def test_a_damaged_photo_is_named_and_adding_it_again_repairs_it(small, caplog, tmp_path, repair):
    small.teach("pink", picture("pink", 0))
    small.pack(file := tmp_path / "pink.pack", "pink", with_photos=True)
    path = small.store.kept.path(id_ := id_of(picture("pink", 0)))
    path.write_bytes(path.read_bytes().replace(b"\0", b"\1", 1))
    assert small.photo(id_) is None and f"{path} is damaged" in caplog.text
    small.merge(file) if repair == "merge" else small.teach("pink", picture("pink", 0))
    assert small.photo(id_)


def test_merging_two_shops_both_ways_brings_back_no_mistake(small, tmp_path):
    with edge_cil.load(copy_migrated(tmp_path / "other")) as other:
        small.teach("pink", [*pictures("pink"), picture("cyan", 0), picture("cyan", 1)])
        small.teach("orange", pictures("orange"))
        small.pack(file := tmp_path / "classes.pack")
        other.merge(file)
        other.teach("pink", picture("pink", 9))
        other.teach("orange", picture("orange", 9))
        small.forget("pink", picture("cyan", 0))
        small.forget("pink", picture("cyan", 1), move_to="cyan")
        small.rename("pink", "rose")
        small.forget("orange")
        small.forget("green", move_to="red")
        small.purge()
        corrected = held(small)
        other.pack(file)
        small.merge(file)
        assert held(small) == corrected | {"rose": corrected["rose"] | {id_of(picture("pink", 9))}}
        small.pack(file, "rose")
        assert other.merge(file) == {"pink": 0}


@pytest.mark.parametrize("first", ["renamed here", "renamed there", "merged into another"])
def test_a_forgotten_class_stays_forgotten_under_any_of_its_names(small, tmp_path, first):
    with edge_cil.load(copy_migrated(tmp_path / "other")) as other:
        if first == "merged into another":
            small.forget("blue", move_to="red")
        else:
            (small if first == "renamed here" else other).rename("blue", "navy")
        small.purge()
        small.forget({"renamed here": "navy", "renamed there": "blue", "merged into another": "red"}[first])
        before = held(small)
        other.pack(file := tmp_path / "all.pack")
        small.merge(file)
        assert held(small) == before


def test_what_was_only_undone_can_be_merged_again(small, tmp_path):
    small.teach("pink", pictures("pink"))
    small.pack(file := tmp_path / "pink.pack", "pink")
    small.undo()
    assert small.merge(file) == {"pink": 5}
