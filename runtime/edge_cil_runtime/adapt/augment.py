"""The augmentation that PLASTIC takes from MEMO: a padded crop, a flip, and AugMix at its lowest severity.

It is written on Pillow, because NVIDIA's torch for Jetson comes without torchvision.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

PADDING = 4
CHAINS = 3
LONGEST_CHAIN = 3


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


# Each takes an image and a strength from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "posterize": lambda image, _: ImageOps.posterize(image, 4),
    "solarize": lambda image, strength: ImageOps.solarize(image, 256 - int(25.6 * abs(strength))),
    "rotate": lambda image, strength: image.rotate(int(3 * strength), Image.Resampling.BILINEAR),
    "shear x": lambda image, strength: _affine(image, 1, 0.03 * strength, 0, 0, 1, 0),
    "shear y": lambda image, strength: _affine(image, 1, 0, 0, 0.03 * strength, 1, 0),
    "translate x": lambda image, strength: image.rotate(0, translate=(round(strength), 0)),
    "translate y": lambda image, strength: image.rotate(0, translate=(0, round(strength))),
}


def augment(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return one random view of [size, size, 3] uint8 pixels, in the same form."""
    height, width = pixels.shape[:2]
    left, top = random.integers(-PADDING, PADDING + 1, 2).tolist()
    view = Image.fromarray(pixels).crop((left, top, left + width, top + height))
    if random.random() < 0.5:
        view = ImageOps.mirror(view)
    augmented_fraction = random.random()
    mix = np.asarray(view, np.float32) * (1 - augmented_fraction)
    for weight in random.dirichlet([1] * CHAINS).tolist():
        image = view
        for name in random.choice(list(OPERATIONS), random.integers(1, LONGEST_CHAIN + 1)):
            image = OPERATIONS[name](image, random.uniform(-1, 1))
        mix += np.asarray(image, np.float32) * (augmented_fraction * weight)
    return mix.round().astype(np.uint8)
