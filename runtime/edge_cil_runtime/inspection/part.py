"""Where a part lies on a plain background, and how it is turned. It works on pixels, and costs no backbone pass."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

SIDE = 96  # of the thumbnail in which a part is looked for
BORDER = 2  # the width of the thumbnail's rim, which shows the background
LEAST_CONTRAST = 24  # grey levels between a part and its background
NOISE_FACTOR = 5  # a part also differs by this many times the background's own median deviation
MOST_ON_BORDER = 0.08  # with more of the rim unlike the rest, the background is not plain
LEAST_PIXELS = 6  # of the thumbnail
LEAST_FILL = 0.05  # of the circle around it; scattered marks on a surface are no part
CRUMBS = 0.05  # at most this fraction of the mask is taken for crumbs
APART = 1.3  # they lie beyond this many radii of the rest
OUTLINE = 16  # the contrast of a part's mask, in grey levels
RINGS, ANGLES = 8, 120
SIGNATURE_SHAPE = (2 * RINGS, ANGLES)
DIRECTIONS = np.exp(2j * np.pi * np.arange(16) / 16)

_STEPS = (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE
_RIM = np.pad(np.zeros((SIDE - 2 * BORDER,) * 2, bool), BORDER, constant_values=True)
_CIRCLES = np.outer((np.arange(RINGS) + 0.5) / RINGS, np.exp(2j * np.pi * np.arange(ANGLES) / ANGLES))


@dataclass(frozen=True, eq=False)
class Part:
    centre: complex  # x + iy, in pixels
    radius: float  # of the circle around the centre that holds all of it
    reach: np.ndarray  # its convex hull: how far it extends from the origin in each of DIRECTIONS
    background: tuple[int, ...]  # RGB
    signature: np.ndarray  # see `signature_of`


def thumbnail_of(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)


def find_part(thumbnail: np.ndarray, size: tuple[float, float]) -> Part | None:
    """Find all that differs from a plain background, in the thumbnail of a picture of this size."""
    red, green, blue = np.abs(_without_background(thumbnail)).transpose(2, 0, 1)
    difference = np.maximum(np.maximum(red, green), blue)
    differs = difference > max(LEAST_CONTRAST, NOISE_FACTOR * float(np.median(difference[_RIM])))
    if differs[_RIM].mean() > MOST_ON_BORDER:
        return None
    mask = differs & (_neighbours(differs) >= 4)  # a speck is no part
    if mask.sum() < LEAST_PIXELS:
        return None
    places = _STEPS * size[0] + 1j * _STEPS[:, None] * size[1]
    mask = _without_crumbs(_without_other_parts(mask), places)
    points = places[mask]
    centre = complex(points.mean())
    radius = float(np.abs(points - centre).max()) + max(size) / SIDE / 2
    if mask.mean() * size[0] * size[1] < LEAST_FILL * np.pi * radius**2:
        return None
    colour = tuple(round(float(one)) for one in np.median(thumbnail[~mask][::8], 0))
    reach = (points[:, None] / DIRECTIONS).real.max(0) + max(size) / SIDE
    return Part(centre, radius, reach, colour, signature_of(thumbnail, mask, size, centre, radius))


def frame_signature(thumbnail: np.ndarray) -> np.ndarray:
    return signature_of(thumbnail, np.zeros((SIDE, SIDE)), (1, 1), 0.5 + 0.5j, 0.5)


def signature_of(
    thumbnail: np.ndarray, mask: np.ndarray, size: tuple[float, float], centre: complex, radius: float
) -> np.ndarray:
    """Sample the brightness and the mask on circles. Turning the picture only shifts the result along its rows."""
    points = centre + radius * _CIRCLES
    columns = (points.real / size[0] * SIDE).clip(0, SIDE - 1).astype(int)
    rows = (points.imag / size[1] * SIDE).clip(0, SIDE - 1).astype(int)
    samples = np.stack([thumbnail[rows, columns].mean(2), OUTLINE * mask[rows, columns]])
    samples -= samples.mean(2, keepdims=True)
    # Both count the same, unless one is nearly even all round: the added grey levels keep noise from matching.
    samples /= np.linalg.norm(samples, axis=(1, 2), keepdims=True) + 2 * np.sqrt(RINGS * ANGLES)
    return (samples / max(1, np.linalg.norm(samples))).reshape(SIGNATURE_SHAPE).astype(np.float32)


def correlations(signature: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Return [others, ANGLES]: how well it matches each other signature turned clockwise by each angle.

    `spectra` is the real FFT of the other signatures.
    """
    return np.fft.irfft(np.einsum("rf,orf->of", np.fft.rfft(signature), spectra.conj()), ANGLES)


def _without_background(thumbnail: np.ndarray) -> np.ndarray:
    """Subtract what opposite edges have in common: uneven light, and stripes such as a belt's rails and seams."""
    rest = thumbnail
    for _ in ("rows", "columns"):
        edges = rest[:, :BORDER].mean(1), rest[:, -BORDER:].mean(1)
        one, other = (edge - np.median(edge, 0) for edge in edges)
        # Where they disagree, something lies on one of them.
        rest = (rest - np.where(np.abs(one) < np.abs(other), one, other)[:, None]).swapaxes(0, 1)
    return rest - np.median(rest[_RIM], 0)


def _without_other_parts(mask: np.ndarray) -> np.ndarray:
    """Remove what reaches in from the rim, such as the next part on a belt, unless that is most of the mask."""
    outer = _connected(mask & _RIM, mask)
    return mask & ~outer if 2 * outer.sum() < mask.sum() else mask


def _without_crumbs(mask: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Remove small pieces that lie apart from the rest. A thin lead that is attached to the part stays."""
    distances = np.abs(places - places[mask].mean())
    return _connected(mask & (distances <= APART * np.quantile(distances[mask], 1 - CRUMBS)), mask)


def _connected(seeds: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the components of the mask that hold a seed."""
    while not np.array_equal(grown := mask & (_neighbours(seeds) > 0), seeds):
        seeds = grown
    return seeds


def _neighbours(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask.astype(np.uint8), 1)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
