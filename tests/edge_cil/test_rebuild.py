"""Moving classes to another network: by rebuild, by export onto a device's model, by sync and by merge."""

import shutil

import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil.exporting import choose_samples
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.sources.iterables import picture_source
from edge_cil_runtime.teach.editor import Editor
from tests.conftest import cli
from tests.stored import copy_migrated, copy_stored, counts, held, picture, pictures, write_pictures

FAST = {"target": "onnxruntime", "precision": "fp32"}


def best(model, *colours):
    return [model.predict(picture(colour, 100)).top[0].label for colour in colours]


def test_rebuild_is_one_revision_that_a_camera_follows_and_undo_takes_back(tmp_path, backbone):
    with edge_cil.load(copy_stored(tmp_path / "shop", 2)) as model:
        before, old = held(model), model.store.manifest()
        for result in model.stream(picture_source("frames", [picture("red", 100)] * 100_000, 30), adapt="off"):
            if result.frame == 1:
                assert "done: rebuild on vit_tiny" in cli("rebuild", model.store.folder, "--backbone", backbone).stdout
            if result.revision != old.revision:
                break
        assert (result.revision, result.top[0].label) == (old.revision + 1, "red")
        assert model.snapshot.encoder.name == "onnxruntime" and model.snapshot.preprocessing.size == 224
        assert held(model) == before and model.teach("blue", pictures("blue")).added == 0
        model.undo()
        assert (model.refresh().encoder.name, model.snapshot.manifest.classes) == ("onnxruntime", old.classes)


def test_rebuild_leaves_out_photos_that_are_not_kept_only_when_asked(tmp_path, backbone):
    shutil.rmtree((folder := copy_migrated(tmp_path / "shop")) / "exports")
    with edge_cil.load(folder) as model:
        model.teach("blue", pictures("blue"))
        with pytest.raises(EdgeCilError, match=r"16 photos are not kept, in 'green', 'red'.*--skip-missing"):
            edge_cil.rebuild(folder, backbone)
        edge_cil.rebuild(folder, backbone, skip_missing=True)
        assert counts(model) == {"blue": 5}
        model.teach("red", write_pictures(tmp_path / "red", "red", 8))
        assert len(model.photos(kept_only=False)) == 21 and counts(model)["red"] == 8  # known by their format-1 ids


def test_devices_with_different_backbones_sync_and_merge_through_their_photos(tmp_path, model):
    with edge_cil.load(copy_stored(tmp_path / "small", 2)) as small, edge_cil.load(model) as large:
        assert small.sync(model).here.embeddings == 0
        assert held(small) == held(large) and best(large, "red", "blue") == ["red", "blue"]
        small.teach("pink", pictures("pink"))
        small.pack(tmp_path / "pink.pack", "pink", with_photos=True)
        assert large.merge(tmp_path / "pink.pack") == {"pink": 5} and best(large, "pink") == ["pink"]
        small.teach("cyan", pictures("cyan"), keep_photos=False)
        small.configure(keep_photos=True)
        assert "cannot learn 5 photos" in cli("sync", small.store.folder, model, status=1).stderr
        small.teach("cyan", pictures("cyan"))
        assert small.sync(model).there.unusable == 0 and held(small) == held(large)


def test_export_onto_a_device_keeps_its_classes_and_corrections_and_carries_photos_only_when_asked(tmp_path):
    source, out = copy_stored(tmp_path / "source", 2), tmp_path / "device"
    edge_cil.export(source, out=out, **FAST)
    assert not list(out.rglob("*.jpg"))
    with edge_cil.load(out) as device:
        device.teach("pink", pictures("pink"))
        device.rename("red", "rot")
        Editor(Store(source)).forget("blue")
        edge_cil.export(source, out=out, with_photos=True, **FAST)
        assert [(one["name"], one["task"]) for one in device.classes()] == [("green", 1), ("pink", None), ("rot", 1)]
        assert len(device.photos()) == 21


def test_export_of_another_backbone_onto_a_device_loses_nothing_by_surprise(tmp_path, trained):
    out = copy_stored(tmp_path / "keeps photos", 2)
    edge_cil.export(trained, out=out, **FAST)
    with edge_cil.load(out, backend="onnxruntime") as device:
        assert {"gear", "red"} < counts(device).keys() and best(device, "red", "blue") == ["red", "blue"]
    before = Store(out := copy_stored(tmp_path / "keeps none")).manifest()
    with pytest.raises(EdgeCilError, match=r"would lose 'blue', 'green', 'red'.*--replace"):
        edge_cil.export(trained, out=out, **FAST)
    assert Store(out).manifest() == before
    edge_cil.export(trained, out=out, replace=True, **FAST)
    with edge_cil.load(out, backend="onnxruntime") as device:
        assert "red" not in counts(device)
        device.undo()
        assert best(device, "red") == ["red"]


def test_undo_names_a_sync_that_brought_only_photos_that_cannot_be_learned(tmp_path, model):
    with edge_cil.load(copy_stored(tmp_path / "small", 2)) as small, edge_cil.load(model) as large:
        small.sync(model)
        small.teach("cyan", pictures("cyan"), keep_photos=False)
        small.configure(keep_photos=True)
        large.rename("blue", "navy")
        assert small.sync(model).there.unusable == 5
        assert large.store.manifest().undoable.startswith("sync with") and "cyan" in large.store.manifest().undoable


def test_photos_that_were_left_out_can_be_listed_moved_and_purged(tmp_path, backbone):
    shutil.rmtree((folder := copy_migrated(tmp_path / "shop")) / "exports")
    with edge_cil.load(folder) as model:
        model.teach("blue", pictures("blue"))
    edge_cil.rebuild(folder, backbone, skip_missing=True)
    editor = Editor(Store(folder))
    first, second, *_ = (photo["id"] for photo in editor.photos("green", kept_only=False))
    editor.forget("green", first)
    assert editor.forget("green", second, move_to="lime").change == "move 1 of green's photos to lime"
    editor.forget("Green")
    editor.purge()
    assert {photo["label"] for photo in editor.photos(kept_only=False)} == {"blue", "lime", "red"}
    assert not [path for path in folder.rglob("*.json") if "green" in path.read_text()]


def test_a_damaged_photo_blocks_no_export_and_a_sync_does_not_claim_it(tmp_path, model):
    with edge_cil.load(copy_stored(tmp_path / "small", 2)) as small:
        small.teach("cyan", pictures("cyan"))
        path = small.store.kept.path(small.photos("cyan")[0]["id"])
        path.write_bytes(path.read_bytes()[:100])
        draft = small.editor.read()
        samples = choose_samples(draft, draft.manifest.network.preprocessing)
        assert [name for name, _ in samples].count("cyan") == 4
        assert small.sync(model).there.unusable == 1
