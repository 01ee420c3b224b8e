"""Adapters that are really trained, and have to earn their use."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import edge_cil
from edge_cil.training.adapting import confused_groups
from edge_cil.training.judging import cross_validated_loss, held_out_loss, hold_out, loss_ratio
from edge_cil_runtime.classify.fitting import fit_head
from edge_cil_runtime.model.store import Store
from tests.conftest import TINY

SIZE = 48


def write_bars(folder, count, seed):
    """The classes differ only in the direction of a small bar, which a frozen backbone can miss among clutter."""
    random = np.random.default_rng(seed)
    for name, (width, height) in (("flat", (13, 2)), ("upright", (2, 13))):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            image = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((SIZE, SIZE))
            left, top = random.integers(34, size=2)
            ImageDraw.Draw(image).rectangle((left, top, left + width, top + height), "white")
            image.save(folder / name / f"{number}.png")
    return folder


@pytest.mark.parametrize("later", [False, True])
def test_an_adapter_earns_its_use(tmp_path, later):
    data, model = write_bars(tmp_path / "train", 120, 0), tmp_path / "model"
    edge_cil.train(model, data, backbone=TINY, depth=6, size=SIZE, **({"epochs": 0} if later else {}))
    if later:
        assert not Store(model).manifest().tasks
        edge_cil.train(model)
    [task] = Store(model).manifest().tasks
    assert task.helps

    paths = sorted(write_bars(tmp_path / "test", 100, 1).glob("*/*"))
    with edge_cil.load(model) as loaded:
        results, classifier = list(map(loaded.predict, paths)), loaded.classifier
    truth = np.array([classifier.names.index(path.parent.name) for path in paths])
    first = np.array([classifier.head.cosines(one.answer.embedding).argmax() for one in results])
    cascade = np.array([one.answer.probabilities.argmax() for one in results])
    assert (cascade != truth).sum() <= (first != truth).sum() / 2 > 2

    before = Store(model).manifest()
    edge_cil.train(model)
    assert Store(model).manifest() == before


def test_an_easy_task_gets_no_adapter(tmp_path, backbone, monkeypatch):
    for name in ("red", "blue"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(8):
            Image.new("RGB", (SIZE + number, SIZE), name).save(tmp_path / "data" / name / f"{number}.png")
    monkeypatch.setattr("edge_cil.training.worker.train_adapter", None)
    edge_cil.train(tmp_path / "model", tmp_path / "data", backbone=backbone, size=SIZE)
    edge_cil.train(tmp_path / "model")
    manifest = Store(tmp_path / "model").manifest()
    assert (len(manifest.classes), manifest.tasks, manifest.revision) == (2, (), 1)
    with pytest.raises(edge_cil.EdgeCilError, match="to create one, give DATA"):
        edge_cil.train(tmp_path / "none")


def test_an_adapter_that_only_memorised_its_photos_is_no_help():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(4), 40)
    codes = np.eye(4, 32, dtype=np.float32)[labels]
    first = 2 * codes + random.normal(size=codes.shape).astype(np.float32)
    held = hold_out(first, labels)
    assert np.bincount(labels[held]).tolist() == [10] * 4
    noise = random.normal(size=codes.shape).astype(np.float32)
    assert loss_ratio(first, noise + 20 * codes * ~held[:, None], labels, held) > 1
    assert loss_ratio(first, noise + 20 * codes, labels, held) < 0.2


def test_a_few_hard_photos_show_in_the_loss_whichever_fold_they_are_in():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(4), 20)
    shown = np.where(np.arange(80) % 20 < 2, (labels + 1) % 4, labels)  # two of each class look like the next
    first = (8 * np.eye(4, 32)[shown] + random.normal(size=(80, 32))).astype(np.float32)
    assert held_out_loss([first], labels, hold_out(first, labels)) < 0.05
    assert cross_validated_loss(first, labels) > 0.2


def test_only_confused_classes_are_grouped():
    random = np.random.default_rng(0)
    centres = 20 * np.eye(16, dtype=np.float32)[[0, 1, 0, 2, 1, 1]]
    fit = fit_head([centre + random.normal(size=(12, 16)).astype(np.float32) for centre in centres], whiten=True)
    assert confused_groups(fit, np.arange(6) < 5) == [[0, 2], [1, 4]]
