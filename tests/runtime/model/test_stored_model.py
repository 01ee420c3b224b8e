"""A model that a release stored keeps loading, and keeps its answers."""

import json
import shutil

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.model.manifest import FORMAT
from edge_cil_runtime.model.store import Store
from tests.stored import (
    BOXED,
    INSPECTED,
    MISNAMED,
    STORED,
    TAUGHT,
    copy_stored,
    counts,
    part,
    picture,
    pictures,
    scores,
    tray,
    write_pictures,
)

VERSIONS = range(1, FORMAT + 1)
COUNTS = {"blue": 5, "green": 8, "red": 8}


def stored(version, name):
    return STORED.with_name(f"format-{version}") / name


def assert_answers(model, version, stage):
    """Where the heads are refitted, as after a merge and for format 1, only the best classes are promised."""
    expected = json.loads(stored(version, "expected.json").read_text())[stage]
    for name, answer in scores(model).items():
        wanted = expected[name]
        confidences, old = ({one["label"]: one["confidence"] for one in side["top"]} for side in (answer, wanted))
        if version > 1 and stage == "stored":
            assert (answer["label"], answer["passes"]) == (wanted["label"], wanted["passes"]), name
            assert answer["familiarity"] == pytest.approx(wanted["familiarity"], abs=2e-3), name
            assert confidences == pytest.approx(old, abs=2e-3), name
        else:
            assert answer["top"][0]["label"] == wanted["top"][0]["label"], name


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("torch", marks=pytest.mark.workstation)])
def test_it_gives_its_stored_answers_and_reading_writes_nothing(tmp_path, backend, version):
    before = contents(folder := copy_stored(tmp_path / "model", version))
    with edge_cil.load(folder, backend=backend) as model:
        assert [(one["name"], one["task"]) for one in model.classes()] == [("blue", None), ("green", 1), ("red", 1)]
        assert_answers(model, version, "stored")
        assert {answer["passes"] for answer in scores(model).values()} == {1, 2}
        assert len(model.photos(kept_only=False)) == 21 and len(model.photos()) == (21 if version > 1 else 0)
        assert model.teach("pink", pictures("pink"), dry_run=True).added == 5
    assert contents(folder) == before


@pytest.mark.parametrize("version", VERSIONS)
def test_its_pack_merges_and_its_history_undoes(tmp_path, version):
    with edge_cil.load(copy_stored(tmp_path / "model", version)) as model:
        assert model.merge(stored(version, "classes.pack")) == {"yellow": 5}
        assert_answers(model, version, "merged")
        model.undo()
        assert_answers(model, version, "stored")
        while model.store.manifest().past:
            model.undo()
        assert counts(model) == {"green": 8, "red": 8} and model.predict(picture("red", 100)).label == "red"


@pytest.mark.parametrize("version", VERSIONS)
def test_it_still_knows_its_photos_by_their_files(tmp_path, version):
    files = write_pictures(tmp_path / "photos", TAUGHT)
    with edge_cil.load(copy_stored(tmp_path / "model", version)) as model:
        assert model.teach(TAUGHT, files).skipped == 5
        model.forget(TAUGHT, files / "0.png")
        assert model.teach(TAUGHT, files).added == 1 and counts(model) == COUNTS


def test_the_first_change_migrates_format_1_and_keeps_no_photos_until_asked(tmp_path):
    folder = copy_stored(tmp_path / "model")
    (folder / "regions.json").write_text(regions := '{"csi:0": {"x": 0, "y": 0, "width": 0.5, "height": 1}}')
    exports = contents(folder / "exports")
    with edge_cil.load(folder) as model:
        answers = scores(model)
        model.teach("pink", pictures("pink"))
        assert Store(folder).manifest().format == FORMAT and not list(folder.rglob("*.jpg"))
        assert [one["change"] for one in model.history()] == ["export", "teach blue", "teach pink"]
        model.forget("pink")
        assert scores(model) == answers
        assert model.teach(TAUGHT, pictures(TAUGHT), keep_photos=True).added == 0
        assert [photo["label"] for photo in model.photos()] == [TAUGHT] * 5
    assert contents(folder / "exports") == exports and (folder / "regions.json").read_text() == regions


@pytest.mark.workstation
def test_format_2_remembers_its_corrections(tmp_path):
    write_pictures(tmp_path / "data" / MISNAMED, "pink", 1)
    write_pictures(tmp_path / "data" / MISNAMED, TAUGHT, 1, start=9)
    edge_cil.train(folder := copy_stored(tmp_path / "model", 2), tmp_path / "data")
    with edge_cil.load(folder) as model:
        assert counts(model) == COUNTS | {TAUGHT: 6}


def assert_finds_the_boxes(model):
    photo, found = tray(0), model.predict(tray(0).image).objects
    assert [one.label for one in found] == [BOXED, BOXED]
    assert np.abs(np.subtract(sorted(one.box for one in found), [box for _, box in photo.boxes])).max() <= 2


def assert_inspects(model):
    good, stained = model.predict(part(100)), model.predict(part(100, stained=True))
    assert (good.label, good.defect, stained.label, stained.defect) == (INSPECTED, False, INSPECTED, True)
    assert stained.defects[0].box == (16, 8, 24, 16)
    assert sum(photo.get("defective", False) for photo in model.photos(INSPECTED, kept_only=False)) == 1


@pytest.mark.parametrize("version", VERSIONS[1:])
@pytest.mark.parametrize(("kind", "assert_works"), [("boxes", assert_finds_the_boxes), ("inspection", assert_inspects)])
def test_its_boxes_and_inspected_products_work_as_stored_refitted_and_rebuilt(tmp_path, version, kind, assert_works):
    before = contents(folder := copy_stored(tmp_path / "model", f"{version}-{kind}"))
    with edge_cil.load(folder) as model:
        assert_works(model)
        assert contents(folder) == before
        edge_cil.rebuild(folder)
        assert_works(model)

    # Without its photos, a model has only the stored patch features to fit new heads on.
    shutil.rmtree((folder := copy_stored(tmp_path / "no-photos", f"{version}-{kind}")) / "kept-photos")
    with edge_cil.load(folder) as model:
        with model.editor.write() as draft:
            draft.update(fitted={})
            draft.refit()
            draft.commit("refit")
        assert_works(model)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_its_pack_brings_an_inspected_product(tmp_path, version):
    with edge_cil.load(copy_stored(tmp_path / "model", version)) as model:
        assert model.merge(stored(f"{version}-inspection", "classes.pack")) == {INSPECTED: 7}
        assert_inspects(model)
