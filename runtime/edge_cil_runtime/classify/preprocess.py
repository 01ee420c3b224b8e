"""From a picture to the network's input. Training, evaluation and the device all call this."""

import numpy as np
from PIL import Image

from edge_cil_runtime.images import ImageLike, open_image
from edge_cil_runtime.model.manifest import Preprocessing

# Large pictures are first averaged down by a whole factor, which is cheap, to no less than this times the input's size.
HEADROOM = 1.5


def enough_side(preprocessing: Preprocessing) -> int:
    return round(HEADROOM * preprocessing.size)


def decode(source: ImageLike, preprocessing: Preprocessing, name: str | None = None) -> Image.Image:
    return open_image(source, enough_side(preprocessing), name)


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """[size, size, 3] uint8. The network itself subtracts the mean and divides by the deviation."""
    box = None
    if preprocessing.crop:
        side = preprocessing.crop * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
    size = preprocessing.size
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=HEADROOM))


def compact(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """The smallest picture that still gives this image's input: that input, with any margin that a crop takes off."""
    if preprocessing.crop:
        preprocessing = preprocessing.model_copy(
            update={"size": round(preprocessing.size / preprocessing.crop), "crop": 1}
        )
    return to_pixels(image, preprocessing)


def load_pixels(source: ImageLike, preprocessing: Preprocessing, name: str | None = None) -> np.ndarray:
    return to_pixels(decode(source, preprocessing, name), preprocessing)
