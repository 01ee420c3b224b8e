import shutil
from dataclasses import fields

import pytest

from edge_cil import EdgeCilError, PlasticSettings
from edge_cil.benchmark import metrics
from edge_cil.benchmark.presets import PRESETS
from edge_cil.benchmark.protocol import plan_tasks, read_data
from edge_cil.benchmark.settings import ProtocolSettings
from edge_cil.training.settings import TrainSettings, resolve_settings


def numbered(count, seed=1993, **options):
    return plan_tasks([list(range(count))], ProtocolSettings(**options), seed)


def test_the_class_order_is_that_of_the_papers_logs():
    assert numbered(100)[0] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert numbered(200)[0] == [168, 136, 51, 9, 183, 101, 171, 99, 42, 159]
    assert numbered(100, seed=1) != numbered(100)


def test_cifar_begins_with_road_palm_tree_and_snake(shared_data):
    data = read_data([str(shared_data / "cifar100")], ProtocolSettings())
    assert plan_tasks(data.groups, ProtocolSettings(), 1993)[0][:3] == ["road", "palm_tree", "snake"]


@pytest.mark.parametrize(
    ("count", "init", "increment", "sizes"),
    [(196, 16, 20, [16] + [20] * 9), (25, 0, 10, [10, 10, 5]), (6, 0, 10, [6]), (6, 6, 1, [6]), (3, 1, 1, [1, 1, 1])],
)
def test_task_sizes(count, init, increment, sizes):
    tasks = numbered(count, init=init, increment=increment, shuffle=False)
    assert [len(task) for task in tasks] == sizes
    assert [name for task in tasks for name in task] == list(range(count))


def test_another_first_task_and_impossible_splits():
    assert numbered(5, increment=2, shuffle=False, first_task=3) == [[4], [0, 1], [2, 3]]
    with pytest.raises(EdgeCilError, match="task 4 cannot come first"):
        numbered(5, increment=2, first_task=4)
    with pytest.raises(EdgeCilError, match="cannot have 6 classes"):
        numbered(5, init=6)


def test_several_data_are_a_task_each_and_keep_like_names_apart(photos):
    settings = ProtocolSettings(holdout=0.25)
    data = read_data([f"{photos / 'first'}:2", f"{photos / 'test'}:1"], settings)
    assert plan_tasks(data.groups, settings, 1993) == [["first/bolt", "first/gear"], ["test/bolt"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_class_order_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "order").write_bytes("\r\nCafé \r\n \r\n\r\nb\r\nA, or so\r\n".encode(encoding))
    settings = ProtocolSettings(class_order=str(tmp_path / "order"))
    assert plan_tasks([["a, or so", "b", "café", "left out"]], settings, 0) == [["café"], ["b", "a, or so"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"gaer", "did you mean 'gear'"), (b"gear\nGear", "twice"), (b"\n", "no classes"), (b"\xe9", "UTF-8")],
)
def test_a_bad_class_order_is_named(tmp_path, text, cause):
    (tmp_path / "order").write_bytes(text)
    with pytest.raises(EdgeCilError, match=f"{tmp_path / 'order'}.*{cause}"):
        plan_tasks([["gear"]], ProtocolSettings(class_order=str(tmp_path / "order")), 0)


def test_held_out_images_never_train_even_as_copies_and_fractions_nest(tmp_path, photos):
    gear = shutil.copytree(photos / "first" / "gear", tmp_path / "train" / "gear")
    for path in list(gear.iterdir()):
        shutil.copy(path, gear / f"copy-{path.name}")
    (tmp_path / "test").mkdir()  # never read
    whole, half = (read_data([str(tmp_path)], ProtocolSettings(holdout=0.25, fraction=share)) for share in (1, 0.5))
    learned, tested = ({path.read_bytes() for path in split["gear"]} for split in (whole.train, whole.test))
    assert (len(learned), len(tested), learned & tested) == (6, 2, set())
    assert (
        half.test == whole.test and len(half.train["gear"]) == 3 and set(half.train["gear"]) < set(whole.train["gear"])
    )


def test_data_that_cannot_be_tested_on_is_refused(tmp_path, photos):
    with pytest.raises(EdgeCilError, match="no test images of its own; give --holdout"):
        read_data([str(photos / "first")], ProtocolSettings())
    with pytest.raises(EdgeCilError, match="has 3 classes"):
        read_data([f"{photos / 'first'}:4"], ProtocolSettings())
    shutil.copytree(photos / "first", tmp_path / "train")
    shutil.copytree(photos / "test" / "bolt", tmp_path / "test" / "Bolt")
    with pytest.raises(EdgeCilError, match=r"class 'gear' .* has no test images"):
        read_data([str(tmp_path)], ProtocolSettings())


def test_the_measures_of_a_worked_example():
    stages = [
        {"accuracy": 80, "on_tasks": [80], "frozen": 0},
        {"accuracy": 75, "on_tasks": [90, 60], "frozen": 50},
        {"accuracy": 55, "on_tasks": [70, 56, 39], "frozen": 41},
    ]
    names = ("average", "final", "forgetting", "backward_transfer", "forward_transfer")
    assert [metrics.summarise(stages)[name] for name in names] == [70, 55, 12, -7, 4]
    assert [metrics.summarise(stages[-1:])[name] for name in names] == [None, 55, None, None, None]
    assert [metrics.summarise(stages[:1])[name] for name in names] == [80, 80, None, None, None]
    tasks, truth, answered = [["a", "b"], ["c"]], list("aaabc"), list("abbcc")
    assert metrics.score_stage(tasks, truth, answered) == {"accuracy": 40, "on_tasks": [25, 100]}
    assert metrics.diagnose(tasks, truth, answered) == {
        "task_accuracy": 80,
        "in_task_accuracy": 50,
        "confusions": [["a", "b", 2], ["b", "c", 1]],
    }
    similarity = metrics.prototype_similarity([[2.0, 0.0], [3.0, 0.0], [0.0, 1.0]])
    assert similarity == {"mean": 0.333, "max": 1, "concentration": 0.745}


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_valid_and_leave_nothing_to_the_defaults(name):
    preset = PRESETS[name]
    recipe = preset.training(preset.method)
    assert set(recipe) == {spec.name for spec in fields(TrainSettings)} - {"tasks", "method", "tuning", "seed"}
    assert ProtocolSettings(**preset.protocol).increment and PlasticSettings(**preset.plastic)
    assert not resolve_settings({"method": "simplecil"}, preset.training("simplecil")).first_adapter
