import shutil
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
import torch

import edge_cil
from edge_cil.training.settings import RECIPES, TrainSettings, resolve_settings
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network import load_backbone
from edge_cil_runtime.teach.draft import Draft
from tests.conftest import FIRST_TASK, SECOND_TASK, cli, save_backbone
from tests.stored import counts

CLASSES = sorted(FIRST_TASK + SECOND_TASK)
KILLED_IN_THE_SECOND_TASK = """
import os, signal, sys, edge_cil
from edge_cil.training.worker import Worker

train = Worker.train
def doomed(self, *arguments):
    if os.path.exists(os.path.join(sys.argv[1], "model.json")):
        arguments = (*arguments[:-1], lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return train(self, *arguments)
Worker.train = doomed
edge_cil.train(sys.argv[1], sys.argv[2], backbone=sys.argv[3], tasks=2, epochs=1)
"""


@pytest.fixture(scope="module")
def both(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("both")
    for task in ("first", "second"):
        shutil.copytree(photos / task, folder, dirs_exist_ok=True)
    return folder


def content(folder):
    return Store(folder).manifest().model_dump(exclude={"revision", "past", "change", "device", "time", "log"})


def photos_of(folder, name):
    draft = Draft(Store(folder), Store(folder).manifest())
    return draft.photos(draft.entry(name))


def accuracy_on(folder, data, **options):
    with edge_cil.load(folder, **options) as model:
        return edge_cil.evaluate(model, data)["accuracy"]


@pytest.mark.parametrize(
    ("method", "adapters", "first"),
    [
        ("cascade", 2, False),
        ("dpta", 2, False),
        ("dpta", 2, True),
        ("plastic", 0, None),
        ("ranpac", 0, None),
        ("simplecil", 0, None),
    ],
)
def test_each_method_learns_and_can_be_taught(tmp_path, backbone, photos, both, method, adapters, first):
    options = {} if first is None else {"first_adapter": first}
    edge_cil.train(tmp_path, both, backbone=backbone, method=method, tasks=2, epochs=1, **options)
    manifest = Store(tmp_path).manifest()
    assert (manifest.method, len(manifest.tasks), manifest.pending) == (method, adapters, ())
    assert (manifest.first_adapter is not None) == (first or method in ("plastic", "ranpac"))
    assert accuracy_on(tmp_path, both) >= 40  # two blocks see little, but guessing gives 20
    with edge_cil.load(tmp_path) as model:
        assert model.teach("key", photos / "extra" / "key").images == 6
        model.forget("key")
    assert content(tmp_path)["head"] == manifest.head


@pytest.mark.parametrize(
    "options",
    [
        {"tuning": "adapter", "lr": 0.1},
        {"tuning": "adapter", "lr": 0.1, "head": "cosine", "centre_weight": 0},
        {"tuning": "vpt", "lr": 0.1},
        {"tuning": "ssf", "lr": 0.002},
    ],
    ids=str,
)
def test_training_tightens_the_classes_and_serves_what_it_stored(tmp_path, backbone, photos, options):
    edge_cil.train(
        tmp_path, photos / "first", backbone=backbone, method="dpta", epochs=6, batch_size=8, min_crop=0.9, **options
    )
    stored = [photos_of(tmp_path, name) for name in FIRST_TASK]

    def within_share(classes):
        return sum(unit(own).var(0).sum() for own in classes) / unit(np.concatenate(classes)).var(0).sum()

    assert within_share([one.adapted for one in stored]) < within_share([one.raw for one in stored])
    with edge_cil.load(tmp_path) as model:
        classifier = model.classifier
        pixels = load_pixels(photos / "first" / FIRST_TASK[0] / "000.jpg", classifier.manifest.network.preprocessing)
        served = [model.snapshot.embed([pixels], adapter)[0] for adapter in (None, *classifier.adapters.values())]
    for embedding, kept in zip(served, (stored[0].raw, stored[0].adapted), strict=True):
        assert (unit(kept) @ unit(embedding)).max() > 0.999


@pytest.mark.parametrize(("epochs", "learns"), [(5, False), (6, True)])
def test_radam_first_updates_in_its_sixth_step_and_says_so(tmp_path, backbone, photos, caplog, epochs, learns):
    edge_cil.train(tmp_path, photos / "second", backbone=backbone, method="dpta", epochs=epochs, batch_size=99)
    gear = photos_of(tmp_path, SECOND_TASK[0])
    assert np.array_equal(gear.adapted, gear.raw) != learns
    assert ("learns nothing" in caplog.text) != learns


def test_the_centre_loss_alone_trains_and_no_loss_is_refused(tmp_path, backbone, photos):
    edge_cil.train(
        tmp_path, photos / "second", backbone=backbone, method="dpta", epochs=40, head="none", centre_weight=0.1
    )
    gear = photos_of(tmp_path, SECOND_TASK[0])
    assert np.linalg.norm(gear.adapted, axis=1).mean() < 0.99 * np.linalg.norm(gear.raw, axis=1).mean()
    with pytest.raises(edge_cil.EdgeCilError, match="no loss"):
        TrainSettings(head="none", centre_weight=0)


@pytest.mark.parametrize("first_adapter", [False, True])
def test_dpta_answers_as_its_published_rule(tmp_path, backbone, photos, both, first_adapter, monkeypatch):
    monkeypatch.setattr("edge_cil.training.adapter.has_bf16", lambda _: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    # Strong adapters from the start, so that the second step overrules the first.
    monkeypatch.setattr("edge_cil.training.adapter.new_adapter", lambda network: torch.randn(network.adapter_shape))
    options = {"epochs": 1, "first_adapter": first_adapter}
    edge_cil.train(tmp_path, both, backbone=backbone, method="dpta", tasks=3, **options)
    store = Store(tmp_path)
    manifest = store.manifest()
    vit, norms = (
        load_backbone(store, manifest.network),
        torch.tensor(store.get(manifest.network.backbone.norms)["norms"]),
    )
    own = {entry.name: entry.adapter for entry in manifest.classes}
    queries = sorted((photos / "test").glob("*/*"))

    def embed(paths, digest):
        pixels = torch.tensor(np.stack([load_pixels(path, manifest.network.preprocessing) for path in paths]))
        return vit(pixels, norms, torch.tensor(store.get(digest)["adapter"][None]) if digest else None)

    def cosines(name, digest):
        return torch.cosine_similarity(embedded[digest], embed(sorted((both / name).iterdir()), digest).mean(0)[None])

    embedded = {digest: embed(queries, digest) for digest in {manifest.first_adapter, *own.values()}}
    raw = {name: cosines(name, manifest.first_adapter) for name in CLASSES}
    augmented = {name: cosines(name, own[name]) for name in CLASSES}
    reranked = 0
    for top_k in (1, 3, 50):
        with edge_cil.load(tmp_path, top_k=top_k) as model:
            for index, path in enumerate(queries):
                ranked = sorted(CLASSES, key=lambda name: -raw[name][index])
                shortlist = ranked[:top_k]
                if top_k < len(ranked) and raw[shortlist[-1]][index] - raw[ranked[top_k]][index] < 1e-6:
                    continue  # a tie, which rounding decides
                expected, prediction = max(shortlist, key=lambda name: augmented[name][index]), model.predict(path)
                assert prediction.top[0].label == expected
                assert prediction.passes == 1 + len({own[name] for name in shortlist} - {manifest.first_adapter})
                reranked += expected != shortlist[0]
    assert reranked


def test_a_killed_run_resumes_to_the_model_of_an_unbroken_one(tmp_path, backbone, both):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_TASK, tmp_path / "killed", both, backbone])
    assert killed.returncode == -9
    left = Store(tmp_path / "killed").manifest()
    assert [entry.name for entry in left.classes] == CLASSES[:3]
    for name in ("killed", "unbroken"):
        edge_cil.train(tmp_path / name, both, backbone=backbone, tasks=2, epochs=1)
    assert content(tmp_path / "killed") == content(tmp_path / "unbroken")
    assert Store(tmp_path / "killed").manifest().revision == left.revision + 1


def test_a_new_task_leaves_the_old_ones_as_they_are_and_a_repeat_changes_nothing(tmp_path, trained, photos):
    folder, before = shutil.copytree(trained, tmp_path / "model"), Store(trained).manifest()
    edge_cil.train(folder, photos / "extra", epochs=1)
    after = Store(folder).manifest()
    assert set(before.classes) < set(after.classes) and after.tasks[:2] == before.tasks
    assert (len(after.classes), len(after.tasks)) == (7, 3)
    edge_cil.train(folder, photos / "extra", epochs=1)
    assert Store(folder).manifest() == after


def test_training_again_keeps_every_correction(tmp_path, trained, photos, both, caplog):
    folder = shutil.copytree(trained, tmp_path / "model")
    with edge_cil.load(folder) as model:
        model.forget("fuse")
        model.rename("bolt", "screw")
        model.forget("gear", both / "gear/000.jpg", move_to="washer")
        model.forget("gear", both / "gear/001.jpg")
        model.purge()
        data = shutil.copytree(both, tmp_path / "data")
        for name in ("bolt", "fuse"):
            shutil.copy(photos / "test" / name / "000.jpg", data / name / "new.jpg")
        edge_cil.train(folder, data, epochs=0)
        assert counts(model) == {"screw": 9, "bracket": 8, "gear": 6, "washer": 9}
        assert "fuse: skipped 9 photos" in caplog.text
        edge_cil.train(folder, data, epochs=0, restore=True)
        assert counts(model) == {"screw": 9, "bracket": 8, "fuse": 9, "gear": 8, "washer": 9}


def test_training_gives_a_model_the_photos_that_it_learned_without_keeping(tmp_path, backbone, photos):
    edge_cil.train(tmp_path, photos / "first", backbone=backbone, epochs=0, keep_photos=False)
    edge_cil.train(tmp_path, photos / "second", epochs=0)
    assert not list(tmp_path.rglob("*.jpg"))
    before = Store(tmp_path).manifest()
    edge_cil.train(tmp_path, photos / "first", keep_photos=True)
    assert len(list(tmp_path.rglob("*.jpg"))) == 24 and Store(tmp_path).manifest().classes == before.classes


def test_images_of_a_known_class_join_it_through_its_adapter(tmp_path, trained, photos):
    folder, before = shutil.copytree(trained, tmp_path / "model"), Store(trained).manifest()
    more = shutil.copytree(photos / "test" / "gear", tmp_path / "more" / "GEAR")
    shutil.copy(photos / "first" / "gear" / "000.jpg", more / "already-known.jpg")
    shutil.copy(more / "000.jpg", more / "a-copy.jpg")
    edge_cil.train(folder, more.parent)
    after = Store(folder).manifest()
    assert {entry.name: entry.images for entry in after.classes} == dict.fromkeys(CLASSES, 8) | {"gear": 12}
    assert [task.adapter for task in after.tasks] == [task.adapter for task in before.tasks]
    assert photos_of(folder, "gear").has_adapted.all()


@pytest.mark.parametrize(
    ("method", "tasks", "groups"),
    [("dpta", 3, [1, 1, 2, 2, 3]), ("cascade", 3, [1, 1, 2, 2, None]), ("dpta", 99, [1, 2, 3, 4, 5])],
)
def test_unequal_and_one_class_tasks_with_k_above_the_class_count(tmp_path, backbone, both, method, tasks, groups):
    edge_cil.train(tmp_path, both, backbone=backbone, method=method, tasks=tasks, epochs=1)
    with edge_cil.load(tmp_path, top_k=50) as model:
        assert [entry["task"] for entry in model.classes()] == groups
        top = model.predict(both / "gear" / "000.jpg").top
    assert sorted(one.label for one in top) == CLASSES
    assert sum(one.confidence for one in top) == pytest.approx(1, abs=1e-3)


def test_every_unreadable_file_is_named_before_any_work(tmp_path, backbone, both):
    data = shutil.copytree(both, tmp_path / "data")
    bad = [data / "bolt" / "empty.jpg", data / "washer" / "cut.jpg"]
    bad[0].touch()
    bad[1].write_bytes((data / "washer" / "000.jpg").read_bytes()[:2000])
    lines = cli("train", tmp_path / "model", data, "--backbone", backbone, "--tasks", 2, status=1).stderr.splitlines()
    errors = [line for line in lines if line.startswith("error: cannot read")]
    assert len(errors) == 2 and all(str(path) in line for path, line in zip(bad, errors, strict=True))
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("option", ["method", "rank", "blocks", "tuning", "preprocessing", "first_adapter"])
def test_what_is_fixed_at_creation_cannot_change(trained, photos, option):
    before = Store(trained).manifest()
    others = {"method": "dpta", "rank": 5, "blocks": 3 - before.network.blocks, "tuning": "vpt"}
    others |= {"preprocessing": "papers", "first_adapter": before.first_adapter is None}
    with pytest.raises(edge_cil.EdgeCilError, match=f"this model's {option} is .* and cannot become"):
        edge_cil.train(trained, photos / "extra", **{option: others[option]})
    assert Store(trained).manifest() == before


def test_a_backbone_is_known_by_its_weights(tmp_path, trained, backbone, photos):
    import timm

    edge_cil.train(trained, photos / "first", backbone=str(shutil.copytree(backbone, tmp_path / "moved")))
    other = timm.create_model(f"local-dir:{backbone}", pretrained=True)
    other.norm.weight.data *= 2
    with pytest.raises(edge_cil.EdgeCilError, match="this model's backbone is"):
        edge_cil.train(trained, photos / "extra", backbone=save_backbone(other, tmp_path / "other", depth=2))


def test_a_diverged_task_is_not_saved(tmp_path, backbone, photos):
    with pytest.raises(edge_cil.EdgeCilError, match="diverged"):
        edge_cil.train(tmp_path, photos / "second", backbone=backbone, epochs=3, batch_size=4, optimizer="sgd", lr=1e20)
    assert not Store(tmp_path).exists()


def test_published_recipes_leave_nothing_to_the_defaults_and_yield_to_the_user():
    free = {"size", "depth", "patch_blocks", "tasks", "method", "backbone", "tuning", "preprocessing", "seed"}
    for recipe in RECIPES.values():
        assert set(recipe) == {spec.name for spec in fields(TrainSettings)} - free
    settings = resolve_settings({"method": "dpta", "tuning": "vpt", "lr": 0.5}, {"rank": 64, "batch_size": 7})
    assert (settings.lr, settings.rank, settings.batch_size, settings.epochs) == (0.5, 5, 7, 20)


def test_with_no_adapters_many_classes_are_refitted_only_a_few_times(tmp_path, backbone, photos, monkeypatch):
    monkeypatch.setattr("edge_cil.training.train.CLASSES_PER_TASK", 1)
    monkeypatch.setattr("edge_cil.training.train.MOST_SAVES", 3)
    edge_cil.train(tmp_path / "model", photos / "test", backbone=backbone, epochs=0)
    assert [change["classes"] for change in Store(tmp_path / "model").changes()] == [3, 5, 7]
