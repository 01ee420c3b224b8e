"""Batches of images, decoded by worker threads just ahead of their use."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge_cil.training import ranks
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.classify.preprocess import decode, load_pixels
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.threads import batched, cores, ordered_map

EMBEDDING_BATCH = {"cpu": min(2 * cores(), 16), "cuda": 128}  # larger batches no longer fit the caches
WORKERS = min(cores(), 8)
CROP_DRAWS = 10  # as in torchvision, a random crop that does not fit in the image is drawn again


@dataclass(frozen=True)
class Step:
    epoch: int
    size: int  # of the batch, over all ranks
    inputs: Tensor  # this rank's part of the batch, which may be empty
    targets: Tensor


def plain_batches(paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    return pixel_batches(paths, lambda path: load_pixels(path, preprocessing))


def pixel_batches(paths: Sequence[Path], load: Callable[[Path], np.ndarray]) -> Iterator[np.ndarray]:
    size = EMBEDDING_BATCH[best_device()]
    return (np.stack(batch) for batch in batched(ordered_map(load, paths, WORKERS, 2 * size), size))


def augmented_steps(
    paths: Sequence[Path], labels: Sequence[int], preprocessing: Preprocessing, settings: TrainSettings, seed: int
) -> Iterator[Step]:
    """Yield the shuffled steps of every epoch. Each image has its own seed, so any number of ranks gives the same."""

    def load(planned: tuple[int, list[int]]) -> Step:
        epoch, batch = planned
        own = ranks.share(batch)
        pictures = [
            _crop_and_flip(
                decode(paths[index], preprocessing),
                preprocessing,
                settings,
                np.random.default_rng((seed, epoch, 1, index)),
            )
            for index in own
        ]
        return Step(
            epoch, len(batch), torch.from_numpy(np.array(pictures)), torch.tensor([labels[i] for i in own]).long()
        )

    return ordered_map(load, shuffled_batches(len(paths), settings, seed), WORKERS, WORKERS)


def shuffled_batches(count: int, settings: TrainSettings, seed: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each step's epoch, with the indices of its images."""
    for epoch in range(settings.epochs):
        for batch in batched(np.random.default_rng((seed, epoch)).permutation(count).tolist(), settings.batch_size):
            yield epoch, batch


def _crop_and_flip(
    image: Image.Image, preprocessing: Preprocessing, settings: TrainSettings, random: np.random.Generator
) -> np.ndarray:
    # A centre crop keeps the proportions, whereas a whole frame is squeezed into a square.
    stretch = image.height / image.width if preprocessing.crop else 1
    for _ in range(CROP_DRAWS):
        area, aspect = random.uniform(settings.min_crop, 1), stretch * (4 / 3) ** random.uniform(-1, 1)
        if max(area * aspect, area / aspect) <= 1:
            break
    width, height = image.width * min(1, math.sqrt(area * aspect)), image.height * min(1, math.sqrt(area / aspect))
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    pixels = np.asarray(image.resize((preprocessing.size,) * 2, Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if settings.flip and random.random() < 0.5 else pixels
