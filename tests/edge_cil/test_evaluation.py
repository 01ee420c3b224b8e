import json

import pytest

import edge_cil
from edge_cil.evaluation import score
from edge_cil_runtime.results import Candidate, Record
from tests.conftest import cli


def answer(best, confidence, familiarity):
    label = best if familiarity >= 0.5 else None
    return Record("", label, confidence, [Candidate(best, confidence)], familiarity, 1, 1.0, 1)


def test_the_measures_on_a_case_worked_by_hand():
    answers = [answer("a", 0.9, 1), answer("a", 0.9, 0.8), answer("b", 0.5, 0.3), answer("a", 0.2, 0.4)]
    assert score(answers, ["A", "b", "b", "new"], ["a", "b"]) == {
        "images": 4,
        "accuracy": 66.67,
        "accuracy_second_half": 50.0,
        "rejected": 50.0,
        "calibration_error": 43.33,
        "unseen": {"images": 1, "rejected": 100.0, "known_rejected": 33.33, "auroc": 0.6667},
    }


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
