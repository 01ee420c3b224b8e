"""The 15 common corruptions (Hendrycks and Dietterich, 2019), and two that lighting causes."""

import warnings
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock

import numpy as np

from edge_cil_runtime.classify.preprocess import compact, decode
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.manifest import Preprocessing

COMMON = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEEDED = ("impulse_noise", "glass_blur")  # these have generators of their own
NAMES = (*COMMON, "dark", "colour_cast")
SYNONYMS = {"noise": "gaussian_noise", "blur": "defocus_blur", "low_contrast": "contrast", "color_cast": "colour_cast"}
DEFAULT_SEVERITY = 3
DARK_GAINS = (0.5, 0.3, 0.2, 0.12, 0.07)
READ_NOISE = 1.5  # grey levels; it does not fade with the light
CAST_GAINS = ((1.1, 1, 0.8), (1.15, 0.95, 0.65), (1.2, 0.9, 0.5), (1.25, 0.8, 0.35), (1.3, 0.7, 0.2))

Corruption = Callable[[np.ndarray, int], np.ndarray]  # from pixels and a seed

_global_generator = Lock()


@cache
def parse_corruption(text: str) -> Corruption:
    written, _, level = text.lower().replace("-", "_").partition(":")
    name = SYNONYMS.get(written, written)
    if name not in NAMES:
        raise EdgeCilError(f"there is no corruption {written!r}; choose from {', '.join(NAMES)}")
    if level not in ("", *"12345"):
        raise EdgeCilError(f"a severity is 1 to 5, not {level!r}")
    severity = int(level or DEFAULT_SEVERITY)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library = require("imagecorruptions", "research") if name in COMMON else None

    def corrupt(pixels: np.ndarray, seed: int) -> np.ndarray:
        if library:
            with _global_generator:  # the library draws from numpy's
                np.random.seed(seed % 2**32)
                return library.corrupt(pixels, severity, name, **({"seed": seed} if name in SEEDED else {}))
        if name == "dark":
            changed = np.random.default_rng(seed).normal(pixels * DARK_GAINS[severity - 1], READ_NOISE)
        else:
            changed = pixels * np.array(CAST_GAINS[severity - 1])
        return changed.round().clip(0, 255).astype(np.uint8)

    return corrupt


def corrupted_picture(path: Path, preprocessing: Preprocessing, corrupt: Corruption, seed: int = 0) -> np.ndarray:
    """At the network's size, as ImageNet-C is, and seeded by the image, so that the order changes nothing."""
    pixels = compact(decode(path, preprocessing), preprocessing)
    return corrupt(pixels, zlib.crc32(pixels.tobytes(), seed))
