"""Give a task of the cascade an adapter, if one pays: a quick trial, then full training, then a verdict."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_cil.training.judging import hold_out, loss_ratio
from edge_cil.training.settings import CLASSES_PER_TASK, TrainSettings
from edge_cil.training.worker import Advance, Worker
from edge_cil_runtime.classify.classifier import LOSS_RATIO
from edge_cil_runtime.classify.fitting import Fit, class_means, class_sums
from edge_cil_runtime.classify.heads import softmax
from edge_cil_runtime.model.store import Arrays

STEP_COST = 2.2  # the cost of training on an image, in forward passes; it estimates the time left
TRIAL_PHOTOS = 400  # their activations are held in memory
LEAST_CONFUSION = 0.25  # the probability, added up over their photos, that two classes must give each other
CONFUSION_PHOTOS = 5000


class Learned(NamedTuple):
    first: np.ndarray  # [photos, width], from the first pass
    adapter: Arrays | None = None  # as it is stored
    adapted: np.ndarray | None = None  # [photos, width], through it


def train_on(
    worker: Worker,
    paths: Sequence[Path],
    labels: np.ndarray,
    settings: TrainSettings,
    seed: int,
    advance: Advance,
    first: np.ndarray | None = None,
) -> np.ndarray:
    """Train an adapter on all these images. `first` is their embeddings, if they are at hand."""
    means = None
    if settings.head == "prototypes":
        first = worker.embed(paths, None, lambda _: None) if first is None else first
        means = class_means(first, labels, labels[-1] + 1)
    return worker.train(paths, labels.tolist(), means, settings, seed, lambda images: advance(STEP_COST * images))


def adapt_if_it_helps(
    worker: Worker,
    paths: Sequence[Path],
    labels: np.ndarray,
    first_adapter: np.ndarray | None,
    settings: TrainSettings,
    seed: int,
    advance: Advance,
) -> Learned:
    """The labels must be in ascending order. Without a trial, even an adapter that does not help is returned."""
    if settings.trial and first_adapter is None:
        first, is_promising = _run_trial(worker, paths, labels, seed, advance)
    else:
        first, is_promising = worker.embed(paths, first_adapter, advance), True
    if not is_promising:
        advance(len(paths) * (1 + STEP_COST * settings.epochs))
        return Learned(first)
    held = hold_out(first, labels)
    adapter = train_on(worker, list(compress(paths, ~held)), labels[~held], settings, seed, advance, first[~held])
    advance(held.sum() * STEP_COST * settings.epochs)
    adapted = worker.embed(paths, adapter, advance)
    ratio = loss_ratio(first, adapted, labels, held)
    if settings.trial and ratio >= 1:
        return Learned(first)
    return Learned(first, {"adapter": adapter, LOSS_RATIO: np.array(round(ratio, 2), np.float32)}, adapted)


def _run_trial(
    worker: Worker, paths: Sequence[Path], labels: np.ndarray, seed: int, advance: Advance
) -> tuple[np.ndarray, bool]:
    """Return every photo's first-pass embedding, and whether an adapter is promising."""
    counts = np.bincount(labels)
    shuffled = [np.random.default_rng(seed).permutation(count) for count in counts]
    most = max(4, TRIAL_PHOTOS // len(counts)) if len(paths) > TRIAL_PHOTOS else len(paths)
    tried = np.concatenate(shuffled) < most
    trial = worker.try_adapter(list(compress(paths, tried)), labels[tried], seed, advance)
    first = np.empty((len(paths), trial.first.shape[1]), np.float32)
    first[tried] = trial.first
    if rest := list(compress(paths, ~tried)):
        first[~tried] = worker.embed(rest, None, advance)
    return first, trial.is_promising


def confused_groups(fit: Fit, eligible: np.ndarray) -> list[list[int]]:
    """Group the eligible classes that cross-validation confuses with each other, the most confused pairs first."""
    rows = fit.sample(CONFUSION_PHOTOS)
    given = class_sums(softmax(fit.head.scale * fit.held_out(rows)), fit.labels[rows], len(eligible))
    confusion = np.triu(given + given.T, 1) * np.outer(eligible, eligible)
    group_of: dict[int, tuple[int, ...]] = {label: (label,) for label in range(len(eligible))}
    pairs = np.argwhere(confusion >= LEAST_CONFUSION).tolist()
    for one, other in sorted(pairs, key=lambda pair: -confusion[tuple(pair)]):
        if len(joined := tuple(sorted({*group_of[one], *group_of[other]}))) <= CLASSES_PER_TASK:
            group_of.update(dict.fromkeys(joined, joined))
    return [list(group) for group in sorted(set(group_of.values())) if len(group) > 1]
