"""From a picture to the network's input. Training, evaluation and the device all use these functions."""

import numpy as np
from PIL import Image

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike, describe, open_image
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.sources.frames import Region, Roi
from edge_cil_runtime.zones import Zone

# A large picture is first averaged down by a whole factor, which is cheap, to at least this times the input's size.
HEADROOM = 1.5


def enough_side(preprocessing: Preprocessing) -> int:
    """Return the shortest side to which a picture may be shrunk before it is scaled."""
    return round(HEADROOM * preprocessing.size)


def picture_size(picture: ImageLike) -> tuple[int, int]:
    return (picture.shape[1], picture.shape[0]) if isinstance(picture, np.ndarray) else open_image(picture).size


def crop(picture: ImageLike, region: Region | None) -> ImageLike:
    """Cut out a region. With no region, a file stays undecoded."""
    if region is None:
        return picture
    pixels = picture if isinstance(picture, np.ndarray) else np.asarray(open_image(picture))
    left, top, right, bottom = region.box(picture_size(pixels))
    return pixels[top:bottom, left:right]


def cut_out(source: ImageLike, roi: Roi, name: str | None = None) -> tuple[Image.Image, Region, tuple[int, int]]:
    """Cut a region, as users give it, out of a photo. Return it, its fractions, and its left and top in pixels."""
    roi, image = Zone(roi).roi or roi, open_image(source, name=name)  # a zone checks the numbers
    try:
        region = Region.of(roi, image.size)
    except EdgeCilError as error:
        raise EdgeCilError(f"{name or describe(source)}: {error}") from error
    box = region.box(image.size)
    return image.crop(box), region, box[:2]


def decode(source: ImageLike, preprocessing: Preprocessing, name: str | None = None) -> Image.Image:
    return open_image(source, enough_side(preprocessing), name)


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return [size, size, 3] uint8. The network itself subtracts the mean and divides by the deviation."""
    box = None
    if preprocessing.crop:
        side = preprocessing.crop * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
    size = preprocessing.size
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=HEADROOM))


def compact(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return the smallest picture that gives the same input: the input itself, plus any margin that is cropped off."""
    if preprocessing.crop:
        preprocessing = preprocessing.model_copy(
            update={"size": round(preprocessing.size / preprocessing.crop), "crop": 1}
        )
    return to_pixels(image, preprocessing)


def load_pixels(source: ImageLike, preprocessing: Preprocessing, name: str | None = None) -> np.ndarray:
    return to_pixels(decode(source, preprocessing, name), preprocessing)
