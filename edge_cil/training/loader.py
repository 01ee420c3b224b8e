"""Batches of images, decoded by worker threads just ahead of their use."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.classify.preprocess import decode, load_pixels
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.threads import batched, cores, ordered_map

EMBEDDING_BATCH = 16
WORKERS = min(cores(), 8)


def plain_batches(paths: Sequence[Path], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    pictures = ordered_map(lambda path: load_pixels(path, preprocessing), paths, WORKERS, 2 * EMBEDDING_BATCH)
    return (np.stack(batch) for batch in batched(pictures, EMBEDDING_BATCH))


def augmented_batches(
    paths: Sequence[Path],
    labels: Sequence[int],
    preprocessing: Preprocessing,
    settings: TrainSettings,
    seed: tuple[int, ...],
) -> Iterator[tuple[Tensor, Tensor]]:
    """One shuffled epoch. Each image has its own generator, so the workers' timing changes nothing."""

    def load(index: int) -> tuple[np.ndarray, int]:
        random = np.random.default_rng((*seed, 1, index))
        return _crop_and_flip(decode(paths[index], preprocessing), preprocessing, settings.min_crop, random), labels[
            index
        ]

    order = np.random.default_rng(seed).permutation(len(paths)).tolist()
    for batch in batched(ordered_map(load, order, WORKERS, 2 * settings.batch_size), settings.batch_size):
        pictures, targets = zip(*batch, strict=True)
        yield torch.from_numpy(np.stack(pictures)), torch.tensor(targets)


def _crop_and_flip(
    image: Image.Image, preprocessing: Preprocessing, min_area: float, random: np.random.Generator
) -> np.ndarray:
    area, aspect = random.uniform(min_area, 1), math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    if preprocessing.crop:  # there the network sees true proportions; otherwise those of the squeezed frame
        aspect *= image.height / image.width
    width, height = image.width * min(1, math.sqrt(area * aspect)), image.height * min(1, math.sqrt(area / aspect))
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    pixels = np.asarray(image.resize((preprocessing.size,) * 2, Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if random.random() < 0.5 else pixels
