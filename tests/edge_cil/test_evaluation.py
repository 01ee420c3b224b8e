import json
import re
import shutil

import pytest

import edge_cil
from edge_cil.evaluation import score
from edge_cil_runtime.results import Candidate, Record
from tests.conftest import cli
from tests.stored import copy_stored, write_pictures


def answer(best, confidence, familiarity):
    label = best if familiarity >= 0.5 else None
    return Record(
        "",
        label,
        confidence,
        [Candidate(best, confidence), Candidate("b" if best == "a" else "a", 0.1)],
        familiarity,
        1,
        1.0,
        1,
    )


def test_the_measures_on_a_small_case():
    answers = [answer("a", 0.9, 1), answer("a", 0.9, 0.8), answer("b", 0.5, 0.3), answer("a", 0.2, 0.4)]
    assert score(answers, ["A", "b", "b", "new"], ["a", "b"]) == {
        "images": 4,
        "accuracy": 66.67,
        "top_k": 100.0,
        "k": 2,
        "accuracy_second_half": 50.0,
        "scored": {"images": 3, "accuracy": 66.67, "top_k": 100.0, "accuracy_second_half": 50.0},
        "classes": {
            "a": {"images": 1, "accuracy": 100.0, "rejected": 0.0, "confusions": {}},
            "b": {"images": 2, "accuracy": 50.0, "rejected": 50.0, "confusions": {"a": 1}},
            "new": {"images": 1, "accuracy": None, "rejected": 100.0, "confusions": {}},
        },
        "rejected": 50.0,
        "calibration_error": 43.33,
        "unseen": {"images": 1, "rejected": 100.0, "known_rejected": 33.33, "auroc": 0.6667},
    }


def test_there_is_no_headline_accuracy_when_most_images_are_left_out():
    answers = [answer("a", 0.9, 1)] * 3
    for report in (score(answers, ["a", "x", "x"], ["a", "b"]), score(answers, ["a"] * 3, ["a", "b"], unreadable=4)):
        assert (report["accuracy"], report["top_k"], report["scored"]["accuracy"]) == (None, None, 100)
    report = score(answers, ["c", "x", "x"], ["a", "b", "c"])
    assert (report["scored"]["top_k"], report["classes"]["x"]["confusions"]) == (0, {"a": 2})


@pytest.mark.parametrize("options", [[], ["--corruption", "dark:1", "--realtime", "--fps", "2000"]])
def test_an_unreadable_image_is_named_and_the_rest_are_scored(tmp_path, options):
    model, data = copy_stored(tmp_path / "model"), tmp_path / "data"
    with edge_cil.load(model) as loaded:
        loaded.teach("pink", write_pictures(data / "pink", "pink", 4))
    (data / "pink/empty.jpg").touch()
    result = cli("eval", model, data, "--json", *options, status=1)
    report = json.loads(result.stdout)
    assert "empty.jpg: it is empty" in result.stderr and report["unreadable"] == [str(data / "pink/empty.jpg")]
    assert report["images"] == report["classes"]["pink"]["images"] == 4 and report["top_k"] == 100


def test_the_table_shows_each_class_and_a_headline_only_for_most_images(tmp_path):
    model, data = copy_stored(tmp_path / "model"), tmp_path / "data"
    with edge_cil.load(model) as loaded:
        loaded.teach("pink", write_pictures(data / "pink", "pink", 4))
    table = cli("eval", model, data, "--top-k", 2).stdout
    assert all(re.search(f"(?m)^{row}", table) for row in ("pink +4 +100", "accuracy +100", "top-2 accuracy +100"))
    for other in ("rose", "salmon"):
        shutil.copytree(data / "pink", data / other)
    result = cli("eval", model, data)
    assert re.search(r"(?m)^rose +4 +- .* pink \(4\)", result.stdout) and "\naccuracy" not in result.stdout
    assert "lacks (rose, salmon)" in result.stderr and "only 4 of the 12 images" in result.stderr


def test_without_adaptation_the_order_changes_nothing(real, photos):
    with edge_cil.load(real) as model:
        clean = edge_cil.evaluate(model, photos / "test")
        shuffled, in_order = (
            edge_cil.evaluate(model, photos / "test", corruption="noise:5", order=order)
            for order in ("shuffled", "sorted")
        )
    assert clean["accuracy"] == 100 > shuffled["accuracy"] == in_order["accuracy"]
    assert shuffled["calibration_error"] == in_order["calibration_error"]
    assert clean["unseen"]["images"] == 8


def test_a_camera_too_fast_for_the_model_drops_frames(real, photos):
    report = json.loads(cli("eval", real, photos / "first", "--realtime", "--fps", "2000", "--json").stdout)
    assert report["dropped"] > 0
    assert report["accuracy"] < report["accuracy_answered"] == 100
    assert report["latency_ms"].keys() == {"p50", "p95", "p99"}


@pytest.mark.parametrize(
    ("corruption", "message"), [("rain", "no corruption 'rain'"), ("dark:9", "severity is 1 to 5")]
)
def test_a_bad_corruption_is_named(exported, photos, corruption, message):
    assert message in cli("eval", exported, photos / "first", "--corruption", corruption, status=1).stderr
