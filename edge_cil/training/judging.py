"""Judge an adapter on photos that it was not trained on."""

from collections.abc import Sequence

import numpy as np

from edge_cil_runtime.classify.fitting import MAX_SCALE, fit_head, group_similar
from edge_cil_runtime.classify.heads import softmax

HELD_OUT = 4  # one in this many of each class's photos is held out
SCALES = np.geomspace(2, MAX_SCALE, 24)
NEGLIGIBLE_LOSS = 0.02  # halving a loss that is already this small changes no answers


def hold_out(embeddings: np.ndarray, labels: np.ndarray, fold: int = 1) -> np.ndarray:
    """Choose [photos] booleans. Similar photos stay together, so that near-duplicates do not inflate the result."""
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        own = labels == label
        held[own] = group_similar(embeddings[own], HELD_OUT) == fold if own.sum() > 1 else False
    return held


def held_out_loss(passes: Sequence[np.ndarray], labels: np.ndarray, held: np.ndarray) -> float:
    """Return the log-loss of the held-out photos, from the mean scores of these passes' embeddings.

    Unlike a count of mistakes, it also shows the near misses, so few photos are enough to judge by. It is taken at
    the best scale, so that merely being more confident is no gain.
    """
    if not held.any():
        return NEGLIGIBLE_LOSS
    cosines = []
    for embeddings in passes:
        classes = [embeddings[(labels == label) & ~held] for label in np.unique(labels)]
        cosines.append(fit_head(classes, whiten=True, first_pass=False).head.cosines(embeddings[held]))
    right = softmax(SCALES[:, None, None] * np.mean(cosines, axis=0))[:, np.arange(held.sum()), labels[held]]
    return NEGLIGIBLE_LOSS - float(np.log(right).mean(1).max())


def cross_validated_loss(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean loss over all folds. One fold alone can miss the few photos that are hard."""
    folds = (hold_out(embeddings, labels, fold) for fold in range(HELD_OUT))
    return float(np.mean([held_out_loss([embeddings], labels, held) for held in folds]))


def loss_ratio(first: np.ndarray, adapted: np.ndarray, labels: np.ndarray, held: np.ndarray) -> float:
    """Return the loss with the adapter, as a fraction of the first pass's. Below 1, the adapter helps."""
    without, blended, alone = (held_out_loss(one, labels, held) for one in ([first], [first, adapted], [adapted]))
    return min(blended, alone) / without
