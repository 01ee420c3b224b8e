import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV

from edge_cil_runtime.classify import fitting, ranpac
from edge_cil_runtime.classify.heads import unit


def crossed_classes(seed, photos):
    """Each class lies on both sides of the origin, so that no class mean tells them apart."""
    random = np.random.default_rng(seed)
    signs = random.choice([-1, 1], (3, photos, 1))
    return list((signs * np.eye(3, 8)[:, None] + random.normal(0, 0.15, (3, photos, 8))).astype(np.float32))


@pytest.mark.parametrize("width", [40, 400], ids=["more photos than features", "fewer"])
def test_scores_are_those_of_cross_validated_ridge_regression(monkeypatch, width):
    monkeypatch.setattr(ranpac, "RANDOM_FEATURES", width)
    fit = ranpac.fit_ranpac_head(crossed_classes(0, 30))
    features = np.maximum(unit(fit.embeddings) @ fit.head.projection.T, 0).astype(float)
    targets, held = np.eye(3)[fit.labels], fit.folds == 0
    reference = RidgeCV(ranpac.RIDGES, fit_intercept=False).fit(features, targets)
    np.testing.assert_allclose(fit.head.cosines(fit.embeddings), reference.predict(features), atol=2e-3)
    blind = Ridge(reference.alpha_, fit_intercept=False).fit(features[~held], targets[~held])
    np.testing.assert_allclose(fit.held_out(np.flatnonzero(held)), blind.predict(features[held]), atol=2e-3)


def test_it_separates_what_class_means_cannot():
    train, test, truth = crossed_classes(0, 30), np.concatenate(crossed_classes(1, 50)), np.repeat(range(3), 50)
    assert (ranpac.fit_ranpac_head(train).head.logits(test).argmax(1) == truth).mean() > 0.97
    assert (fitting.fit_head(train, False).head.logits(test).argmax(1) == truth).mean() < 0.7


def test_stored_arrays_give_the_same_logits_in_numpy_and_in_torch():
    fit = ranpac.fit_ranpac_head(crossed_classes(0, 5))
    arrays, expected = fit.head.to_arrays(), fit.head.logits(fit.embeddings)
    np.testing.assert_allclose(ranpac.RanPacHead(**arrays).logits(fit.embeddings[0]), expected[0], atol=1e-3)
    embeddings = torch.tensor(fit.embeddings, requires_grad=True)
    logits = ranpac.RanPacHead(**{name: torch.tensor(array) for name, array in arrays.items()}).logits(embeddings)
    np.testing.assert_allclose(logits.detach(), expected, atol=1e-3)
    logits[:, 0].sum().backward()
    assert embeddings.grad.abs().sum() > 0


@pytest.mark.parametrize("classes", [1, 3])
def test_one_photo_a_class_is_enough(classes):
    fit = ranpac.fit_ranpac_head(crossed_classes(0, 1)[:classes])
    assert fit.head.logits(fit.embeddings).argmax(1).tolist() == list(range(classes))
