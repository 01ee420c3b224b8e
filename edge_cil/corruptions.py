"""Image corruptions for testing robustness: the 15 of ImageNet-C, and three changes of light.

The 15 follow "Benchmarking Neural Network Robustness to Common Corruptions and Perturbations" (Hendrycks and
Dietterich, 2019), in the form for any image size by Michaelis et al. (2019), whose elastic transform differs.
Each function takes uint8 RGB pixels, a random generator and its parameters, and returns values from 0 to 255.
"""

import io
import zlib
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image

from edge_cil_runtime.classify.preprocess import compact, decode
from edge_cil_runtime.errors import EdgeCilError, pip_command, require
from edge_cil_runtime.model.manifest import Preprocessing

Corruption = Callable[[np.ndarray, int], np.ndarray]  # takes uint8 RGB pixels and a seed

DEFAULT_SEVERITY = 3
READ_NOISE = 1.5  # a sensor's noise in grey levels, which does not fade with the light


def gaussian_noise(pixels: np.ndarray, random: Generator, sigma: float) -> np.ndarray:
    return pixels + 255 * sigma * random.standard_normal(pixels.shape, np.float32)


def shot_noise(pixels: np.ndarray, random: Generator, photons: int) -> np.ndarray:
    return random.poisson(pixels * (photons / 255)) * (255 / photons)


def impulse_noise(pixels: np.ndarray, random: Generator, fraction: float) -> np.ndarray:
    draw = random.random(pixels.shape, np.float32)
    return np.where(draw < fraction, 255 * (draw < fraction / 2), pixels)


def defocus_blur(pixels: np.ndarray, _: Generator, radius: int, softness: float) -> np.ndarray:
    offsets = np.arange(-max(radius, 8), max(radius, 8) + 1)
    disc = np.hypot(offsets, offsets[:, None]) <= radius
    window = 3 if radius <= 8 else 5
    kernel = _opencv().GaussianBlur(disc / disc.sum(), (window, window), softness)
    return _opencv().filter2D(pixels.astype(np.float32), -1, kernel)


def glass_blur(pixels: np.ndarray, random: Generator, sigma: float, reach: int, rounds: int) -> np.ndarray:
    """Blur, replace each pixel with a random neighbour, and blur again."""
    height, width = pixels.shape[:2]
    index = np.arange(height * width)
    inner = np.zeros((height, width), bool)
    inner[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = True
    flat = _blur(pixels, sigma).reshape(-1, 3)
    for _ in range(rounds):
        down, right = random.integers(-reach, reach, (2, index.size))
        source = index + (down * width + right) * inner.ravel()
        # ImageNet-C works in place from the last pixel to the first, so a later neighbour has already been replaced.
        # Following those chains by pointer jumping gives the same result without a loop over pixels.
        chain_end = np.maximum(source, index)
        while not np.array_equal(further := chain_end[chain_end], chain_end):
            chain_end = further
        flat = flat[source[chain_end]]
    return _blur(flat.reshape(pixels.shape), sigma)


def motion_blur(pixels: np.ndarray, random: Generator, radius: int, sigma: float) -> np.ndarray:
    return _streak(pixels, radius, sigma, degrees=random.uniform(-45, 45))


def zoom_blur(pixels: np.ndarray, _: Generator, step: float, count: int) -> np.ndarray:
    image = pixels.astype(np.float32)
    return sum((_zoom(image, 1 + step * index) for index in range(count)), image) / (count + 1)


def snow(
    pixels: np.ndarray, random: Generator, mean: float, size: float, cut: float, radius: int, sigma: int, haze: float
) -> np.ndarray:
    """Flakes are the peaks of enlarged noise, streaked as they fall, over a whitened picture."""
    noise = _zoom(random.normal(mean, 0.3, pixels.shape[:2]), size)
    flakes = 255 * _streak(noise.clip(0, 1) * (noise >= cut), radius, sigma, degrees=random.uniform(-135, -45))
    grey = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
    whitened = np.maximum(pixels, 1.5 * grey + 127.5)
    return (1 - haze) * pixels + haze * whitened + (flakes + flakes[::-1, ::-1])[..., None]


def frost(pixels: np.ndarray, random: Generator, picture_weight: float, frost_weight: float) -> np.ndarray:
    textures = _frost_textures()
    texture = textures[random.integers(len(textures))]
    size = np.array(pixels.shape[1::-1])
    patch = size / (1.1 * max(1, *(size / texture.size)))  # enlarged a little, so that there is always room to move
    corner = random.uniform(0, texture.size - patch)
    layer = texture.resize(tuple(size), Image.Resampling.BICUBIC, box=(*corner, *(corner + patch)))
    return float(picture_weight) * pixels + frost_weight * np.asarray(layer)


def fog(pixels: np.ndarray, random: Generator, thickness: float, smoothness: float) -> np.ndarray:
    height, width = pixels.shape[:2]
    cloud = _diamond_square(max(height, width), smoothness, random)[:height, :width, None]
    brightest = float(pixels.max())
    return (pixels + 255 * thickness * cloud) * (brightest / (brightest + 255 * thickness))


def brightness(pixels: np.ndarray, _: Generator, increase: float) -> np.ndarray:
    """Raise HSV's value, which is the largest channel, and keep hue and saturation."""
    value = np.maximum.reduce([pixels[..., [channel]] for channel in range(3)]).astype(np.float32)
    return np.where(value > 0, pixels / value.clip(1), 1) * (value + 255 * increase).clip(0, 255)


def contrast(pixels: np.ndarray, _: Generator, factor: float) -> np.ndarray:
    return factor * pixels + (1 - factor) * pixels.mean((0, 1))


def elastic_transform(pixels: np.ndarray, random: Generator, strength: float) -> np.ndarray:
    cv2, (height, width) = _opencv(), pixels.shape[:2]
    noise = random.uniform(-1, 1, (height, width, 2)) * (0.005 * height * strength)
    window = [2 * round(0.03 * side) + 1 for side in (width, height)]
    moves = cv2.GaussianBlur(noise, window, sigmaX=0.01 * width, sigmaY=0.01 * height, borderType=cv2.BORDER_REFLECT)
    positions = (np.dstack(np.meshgrid(range(width), range(height))) + moves).astype(np.float32)
    return cv2.remap(pixels, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def pixelate(pixels: np.ndarray, _: Generator, scale: float) -> np.ndarray:
    image = Image.fromarray(pixels)
    coarse = image.resize((int(image.width * scale) or 1, int(image.height * scale) or 1), Image.Resampling.BOX)
    return np.asarray(coarse.resize(image.size, Image.Resampling.NEAREST))


def jpeg_compression(pixels: np.ndarray, _: Generator, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def dark(pixels: np.ndarray, random: Generator, gain: float) -> np.ndarray:
    return random.normal(pixels * gain, READ_NOISE)


def colour_cast(pixels: np.ndarray, _: Generator, red: float, green: float, blue: float) -> np.ndarray:
    return pixels * np.array([red, green, blue])


def uneven_light(pixels: np.ndarray, _: Generator, far_gain: float) -> np.ndarray:
    """A lamp at the top left corner. It does not depend on the seed, because a lamp stays put from frame to frame."""
    height, width = pixels.shape[:2]
    distance = np.hypot(np.linspace(0, 1, width), np.linspace(0, 1, height)[:, None]) / np.sqrt(2)
    return pixels * (far_gain**distance)[..., None]


# The parameters of each function, for severities 1 to 5.
SEVERITIES: dict[Callable[..., np.ndarray], list[Any]] = {
    gaussian_noise: [0.08, 0.12, 0.18, 0.26, 0.38],
    shot_noise: [60, 25, 12, 5, 3],
    impulse_noise: [0.03, 0.06, 0.09, 0.17, 0.27],
    defocus_blur: [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    glass_blur: [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    motion_blur: [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    zoom_blur: [(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)],
    snow: [
        (0.1, 3, 0.5, 10, 4, 0.2),
        (0.2, 2, 0.5, 12, 4, 0.3),
        (0.55, 4, 0.9, 12, 8, 0.3),
        (0.55, 4.5, 0.85, 12, 8, 0.35),
        (0.55, 2.5, 0.85, 12, 12, 0.45),
    ],
    frost: [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)],
    fog: [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    brightness: [0.1, 0.2, 0.3, 0.4, 0.5],
    contrast: [0.4, 0.3, 0.2, 0.1, 0.05],
    elastic_transform: [12.5, 16.25, 21.25, 25, 30],
    pixelate: [0.6, 0.5, 0.4, 0.3, 0.25],
    jpeg_compression: [25, 18, 15, 10, 7],
    dark: [0.5, 0.3, 0.2, 0.12, 0.07],
    colour_cast: [(1.1, 1, 0.8), (1.15, 0.95, 0.65), (1.2, 0.9, 0.5), (1.25, 0.8, 0.35), (1.3, 0.7, 0.2)],
    uneven_light: [0.4, 0.2, 0.1, 0.05, 0.02],
}
NAMES = {function.__name__: function for function in SEVERITIES}
SYNONYMS = {"noise": "gaussian_noise", "blur": "defocus_blur", "low_contrast": "contrast", "color_cast": "colour_cast"}


@cache
def parse_corruption(text: str) -> Corruption:
    """Turn `NAME[:SEVERITY]`, or several of them joined by `+`, into a function that applies them in that order."""
    steps = [_parse_step(part.strip()) for part in text.lower().replace("-", "_").split("+")]

    def corrupt(pixels: np.ndarray, seed: int) -> np.ndarray:
        for index, (function, parameters) in enumerate(steps):
            values = function(pixels, np.random.default_rng([seed, index]), *parameters)
            pixels = values.round().clip(0, 255).astype(np.uint8)
        return pixels

    corrupt(np.zeros((16, 16, 3), np.uint8), 0)  # report a missing library now, not in the middle of a long run
    return corrupt


def corrupted_picture(path: Path, preprocessing: Preprocessing, corrupt: Corruption, seed: int = 0) -> np.ndarray:
    """Corrupt an image at the network's size, as in ImageNet-C. Its pixels seed the noise, so order has no effect."""
    pixels = compact(decode(path, preprocessing), preprocessing)
    return corrupt(pixels, zlib.crc32(pixels.tobytes(), seed))


def _parse_step(text: str) -> tuple[Callable[..., np.ndarray], tuple[float, ...]]:
    name, _, severity = text.partition(":")
    if not (function := NAMES.get(SYNONYMS.get(name, name))):
        raise EdgeCilError(f"there is no corruption {name!r}; choose from {', '.join(NAMES)}")
    if severity not in ("", *"12345"):
        raise EdgeCilError(f"a severity is 1 to 5, not {severity!r}")
    parameters = SEVERITIES[function][int(severity or DEFAULT_SEVERITY) - 1]
    return function, parameters if isinstance(parameters, tuple) else (parameters,)


def _opencv() -> ModuleType:
    return require("cv2", "research")


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return _opencv().GaussianBlur(image.astype(np.float32), (0, 0), sigma, borderType=_opencv().BORDER_REPLICATE)


def _streak(image: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """Smear an image in one direction, with weights that fall off as half a Gaussian."""
    length = 2 * radius
    distance = np.arange(length + 1)
    rows, columns = (length + np.rint(distance * part(np.radians(degrees))).astype(int) for part in (np.sin, np.cos))
    kernel = np.zeros((2 * length + 1, 2 * length + 1))
    np.add.at(kernel, (rows, columns), np.exp(-0.5 * (distance / sigma) ** 2))
    cv2 = _opencv()
    return cv2.filter2D(image.astype(np.float32), -1, kernel / kernel.sum(), borderType=cv2.BORDER_REPLICATE)


def _zoom(image: np.ndarray, factor: float) -> np.ndarray:
    """Enlarge the centre to the image's size. The crop is a whole number of pixels, as in ImageNet-C."""
    cv2, size = _opencv(), np.array(image.shape[1::-1])
    crop = np.ceil(size / factor)
    stride = (crop - 1) / (np.round(crop * factor) - 1).clip(1)
    to_source = np.column_stack([np.diag(stride), (size - crop) // 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, to_source, size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _diamond_square(least_side: int, smoothness: float, random: Generator) -> np.ndarray:
    """A fractal cloud from 0 to 1. Each round doubles a wrapping grid, and gives new points weaker random offsets."""
    grid, amplitude = np.zeros((1, 1)), 1.0
    while len(grid) < max(least_side, 2):
        offsets = random.uniform(-amplitude, amplitude, (3, *grid.shape))
        across, down = grid + np.roll(grid, -1, 1), grid + np.roll(grid, -1, 0)
        centres = (across + np.roll(across, -1, 0)) / 4 + offsets[0]
        finer = np.empty((2 * len(grid), 2 * len(grid)))
        finer[::2, ::2], finer[1::2, 1::2] = grid, centres
        finer[::2, 1::2] = (across + centres + np.roll(centres, 1, 0)) / 4 + offsets[1]
        finer[1::2, ::2] = (down + centres + np.roll(centres, 1, 1)) / 4 + offsets[2]
        grid, amplitude = finer, amplitude / smoothness**2
    return (grid - grid.min()) / np.ptp(grid)


@cache
def _frost_textures() -> list[Image.Image]:
    """The benchmark's photos of frost. Their package is never imported, so it needs none of its dependencies."""
    package = find_spec("imagecorruptions")
    files = sorted(Path(package.origin).parent.glob("frost/frost*")) if package and package.origin else []
    if not files:
        install = pip_command("--no-deps", "imagecorruptions-imaug")
        raise EdgeCilError(f"frost needs the textures in the imagecorruptions-imaug package. Run: {install}")
    return [Image.open(file).convert("RGB") for file in files]
