from dataclasses import replace

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.classify import classifier as scoring
from edge_cil_runtime.classify.fitting import FOLDS, fit_head
from edge_cil_runtime.classify.heads import softmax, whitened_head
from edge_cil_runtime.classify.looks import LOOK_SIZE
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.draft import Draft
from tests.conftest import cli, json_lines


def clusters(random, centres, count, spread=1.0):
    return [random.normal(centre, spread, (count, len(centre))).astype(np.float32) for centre in centres]


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_fold_head_is_the_head_fitted_without_that_fold(seed, whiten):
    random = np.random.default_rng(seed)
    classes = [own[: random.integers(1, 9)] for own in clusters(random, random.normal(0, 2, (6, 12)), 9)]
    fit = fit_head(classes, whiten)
    for fold in range(FOLDS):
        kept = [fit.embeddings[(fit.labels == label) & (fit.folds != fold)] for label in range(6)]
        rows = np.flatnonzero(fit.folds == fold)
        heads = (fit.fold_heads[fold], fit_head(kept, whiten).head)
        # Dividing by the prototypes' lengths removes the correction for class size, which all photos estimate.
        ours, theirs = (head.cosines(fit.embeddings[rows]) / np.linalg.norm(head.prototypes, axis=1) for head in heads)
        assert np.allclose(ours, theirs, atol=1e-3)


def test_a_class_midway_between_two_others_is_recognised():
    random = np.random.default_rng(0)
    base, step = random.normal(0, 3, (2, 64))
    centres = [base - 0.2 * step, base, base + 0.2 * step]
    head = fit_head(clusters(random, centres, 30, 0.3), whiten=True).head
    for label, new in enumerate(clusters(random, centres, 100, 0.3)):
        assert (head.cosines(new).argmax(1) == label).mean() > 0.95


def test_many_photos_whiten_more_than_fewer_with_the_same_covariance():
    means, covariance = np.eye(2, dtype=np.float32), np.diag(np.float32([1, 0.001]))
    some, many = (whitened_head(means, photos * covariance, photos).whitening[1, 1] for photos in (1600, 10_000))
    assert (some**-2, many**-2) == pytest.approx((0.3, 0.11), abs=0.01)


def test_confidence_matches_accuracy_on_new_points():
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.5, (10, 32))
    head = fit_head(clusters(random, centres, 60), whiten=True).head
    probabilities = softmax(head.logits(np.concatenate(clusters(random, centres, 300))))
    accuracy = (probabilities.argmax(1) == np.repeat(range(10), 300)).mean()
    assert 0.6 < accuracy < 0.9
    assert abs(probabilities.max(1).mean() - accuracy) < 0.04


@pytest.fixture(scope="module")
def doubtful(exported):
    """The two-task classifier with its scales turned down, so that it is rarely sure."""
    with edge_cil.load(exported) as model:
        classifier = model.classifier
    classifier.head = replace(classifier.head, scale=3.0)
    classifier.tasks = [replace(one, helps=True) for one in classifier.tasks]
    return classifier


@pytest.mark.parametrize("seed", range(40))
def test_stopping_early_gives_the_answer_of_visiting_every_task(doubtful, seed, monkeypatch):
    monkeypatch.setattr(scoring.TaskHead, "sure", 2)
    random = np.random.default_rng(seed)
    head = doubtful.head
    first = random.dirichlet(np.ones(5)).astype(np.float32) @ head.prototypes @ np.linalg.inv(head.whitening).T
    adapted = {one.adapter: random.normal(size=first.shape).astype(np.float32) for one in doubtful.tasks}
    logits = doubtful.head.logits(first)
    expected = softmax(logits)
    for one in doubtful.tasks:
        own = one.head.logits(adapted[one.adapter])
        blend = one.weight * own + (1 - one.weight) * logits[one.members]
        expected[one.members] = expected[one.members].sum() * softmax(blend)
    features = doubtful.first_pass(first)
    while needed := doubtful.adapters_needed(features, 99):
        features = features.with_adapted(needed[0], adapted[needed[0]])
    answer = doubtful.answer(features, 99)
    assert answer.probabilities.argmax() == expected.argmax()
    assert answer.probabilities.sum() == pytest.approx(1)
    assert answer.passes > 1

    out_of_time = doubtful.answer(doubtful.first_pass(first), 99)
    assert out_of_time.passes == 1
    assert np.allclose(out_of_time.probabilities, softmax(logits))


@pytest.mark.parametrize(("loss_ratio", "helps"), [(0.6, True), (1.1, False)])
def test_an_adapter_is_visited_only_if_it_beats_the_first_pass(model, loss_ratio, helps):
    random, store = np.random.default_rng(0), Store(model)
    draft = Draft(store, store.manifest())
    old, centres = draft.manifest.tasks[0].adapter, random.normal(0, 0.14, (3, draft.manifest.network.embedding_width))
    names = [entry.name for entry in draft.manifest.classes if entry.adapter == old]
    adapter = draft.stage({"adapter": 2 * draft.read(old)["adapter"], scoring.LOSS_RATIO: np.array(loss_ratio)})
    for name, raw, adapted in zip(
        names, clusters(random, centres, 40, 2.0), clusters(random, centres, 40, 0.1), strict=True
    ):
        draft.remove(name)
        draft.add(
            name, Photos.of([random.bytes(8).hex() for _ in raw], np.zeros((40, LOOK_SIZE)), raw, adapted), adapter
        )
    classifier = scoring.Classifier(draft.refit(), draft.read)
    new = map(classifier.first_pass, clusters(random, centres, 20, 2.0)[0])
    assert any(adapter in classifier.adapters_needed(features, 5) for features in new) == helps


def test_a_budget_that_one_pass_cannot_meet_is_said_and_its_misses_counted(exported, photos):
    result = cli("run", exported, "--source", photos / "test", "--budget-ms", "0.01", "--jsonl", "-")
    answers = json_lines(result.stdout)
    assert {(answer["passes"], answer["missed"]) for answer in answers} == {(1, True)}
    assert "what would meet it: a budget of" in result.stderr.splitlines()[0]
    assert f"{len(answers)} missed the budget" in result.stderr


def test_every_interface_gives_one_answer(exported, photos):
    folder = photos / "test" / "fuse"
    records = json_lines(cli("predict", exported, folder, "--json", "--top-k", "99").stdout)
    assert {"source", "label", "confidence", "top", "passes", "latency_ms", "revision"} <= records[0].keys()
    assert "frame" not in records[0]
    with edge_cil.load(exported, top_k=99) as model:
        for record, streamed in zip(records, model.stream(folder), strict=True):
            for answer in (streamed, model.predict(record["source"])):
                assert [one.label for one in answer.top] == [one["label"] for one in record["top"]]
                assert (len(answer.top), answer.confidence) == (5, pytest.approx(record["confidence"], abs=1e-4))


def test_a_class_of_5_photos_wins_as_often_as_its_copy_of_20():
    random, wins = np.random.default_rng(0), []
    for _ in range(20):
        centres = random.normal(0, 1, (8, 128))
        head = fit_head([*clusters(random, centres[:1], 5), *clusters(random, centres, 20)], whiten=True).head
        # Two classes with one centre can differ only by their numbers of photos.
        wins.append(head.cosines(*clusters(random, centres[:1], 100)).argmax(1) == 0)
    assert 0.35 < np.mean(wins) < 0.65
