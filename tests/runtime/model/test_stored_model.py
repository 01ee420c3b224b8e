"""A model that a release stored keeps loading, and keeps its answers."""

import json

import pytest

import edge_cil
from tests.stored import STORED, TAUGHT, copy_stored, pictures, scores

EXPECTED = json.loads((STORED / "expected.json").read_text())


def assert_answers(model, expected):
    for name, answer in scores(model).items():
        wanted = expected[name]
        assert (answer["top"][0]["label"], answer["passes"]) == (wanted["top"][0]["label"], wanted["passes"]), name
        confidences, wanted = ({one["label"]: one["confidence"] for one in side["top"]} for side in (answer, wanted))
        assert confidences == pytest.approx(wanted, abs=2e-3), name


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_gives_its_stored_answers(tmp_path, backend):
    assert {answer["passes"] for answer in EXPECTED["stored"].values()} == {1, 2}
    with edge_cil.load(copy_stored(tmp_path / "model"), backend=backend) as model:
        assert [(one["name"], one["task"]) for one in model.classes()] == [("blue", None), ("green", 1), ("red", 1)]
        assert_answers(model, EXPECTED["stored"])


def test_its_pack_merges_and_its_history_undoes(tmp_path):
    with edge_cil.load(copy_stored(tmp_path / "model")) as model:
        assert model.merge(STORED / "classes.pack") == {"yellow": 5}
        assert_answers(model, EXPECTED["merged"])
        model.undo()
        assert_answers(model, EXPECTED["stored"])
        assert [entry.name for entry in model.undo().classes] == ["green", "red"]


def test_it_still_knows_the_photos_that_it_was_taught(tmp_path):
    with edge_cil.load(copy_stored(tmp_path / "model")) as model:
        assert model.teach(TAUGHT, pictures(TAUGHT)).skipped == 5
