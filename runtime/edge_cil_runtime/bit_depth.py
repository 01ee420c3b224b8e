"""Reduces images of more than 8 bits to 8, by the depth that the file states. An unclear depth is an error.

Pillow's own conversion clips deep grey at 255, and keeps only the high byte of deep colour.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

Box = tuple[int, int, int, int]
Samples = Callable[[], Iterator[np.ndarray]]  # reads an image's values, strip by strip

FULL = 2**16 - 1
SENSOR_MAX = 2**14 - 1  # 16-bit values that never exceed this may come from a sensor of 10, 12 or 14 bits
SENSOR_WHITES = {2**bits - 1 for bits in range(8, 16)}
FLOAT_OVERSHOOT = 0.1  # resizing and sharpening leave floats a little outside their range
STRIP_PIXELS = 2**20
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}  # endings of Pillow's raw modes


def strips(image: Image.Image, multiple: int = 1) -> list[Box]:
    """Horizontal strips that cover an image, so that no step needs a second copy of all of it."""
    rows = multiple * max(1, STRIP_PIXELS // (image.width * multiple))
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def load_eight_bit(image: Image.Image, reopen: Callable[[], Image.Image] | None) -> Image.Image:
    """Load an image, and return it with 8 bits a channel. `reopen` opens its file again, if it has one."""
    if image.mode.startswith(("I", "F")):
        stated = _stated_white(image)
        image.load()
        return _scale_grey(image, stated)
    is_deep = image.mode in ("RGB", "RGBA") and any(_is_sixteen_bit(tile) for tile in getattr(image, "tile", ()))
    image.load()
    if reopen and is_deep and np.array(image.getextrema())[:3].max() <= SENSOR_MAX >> 8:
        with reopen() as again:
            _scale_colour_in_place(image, again)
    return image


def _scale_grey(image: Image.Image, stated: int | None) -> Image.Image:
    def samples() -> Iterator[np.ndarray]:
        return (np.asarray(image.crop(box)) for box in strips(image))

    white = _float_white(samples, stated) if image.mode == "F" else _integer_white(samples, stated, image.format)
    grey = Image.new("L", image.size)
    for box, values in zip(strips(image), samples(), strict=True):
        grey.paste(_scaled(np.where(values == image.info.get("transparency"), white, values), white), box)
    return grey


def _scale_colour_in_place(image: Image.Image, again: Any) -> None:
    """`again` is the same file, unloaded. Decoding it in the other byte order gives the bytes that Pillow dropped."""
    stated = _stated_white(again)
    if not all(re.fullmatch("RGB[AX]?;16[BLN]", _arguments(tile)[0]) for tile in again.tile):
        raise _unclear_depth(f"stay below {SENSOR_MAX + 1}")
    for index, tile in enumerate(again.tile):
        raw_mode, *rest = _arguments(tile)
        again.tile[index] = tile._replace(args=(raw_mode[:-4] + OTHER_BYTE_ORDER[raw_mode[-4:]], *rest))

    def samples() -> Iterator[np.ndarray]:
        for box in strips(image):
            yield (np.asarray(image.crop(box), np.uint16) << 8 | np.asarray(again.crop(box)))[..., :3]

    if (white := _integer_white(samples, stated, image.format)) != FULL:
        for box, values in zip(strips(image), samples(), strict=True):
            strip = _scaled(values, white)
            if image.mode == "RGBA":
                strip.putalpha(image.crop(box).getchannel("A"))
            image.paste(strip, box)


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray(np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))


def _float_white(samples: Samples, stated: int | None) -> int:
    white, (least, most) = stated or 1, _range(values[np.isfinite(values)] for values in samples())
    if least < -FLOAT_OVERSHOOT * white or most > (1 + FLOAT_OVERSHOOT) * white:
        raise ValueError(
            f"its floats run from {least:g} to {most:g}, not from 0 to {white}, so it is unclear which value is white. "
            "Save it with 8 bits. If white is 255, run: magick IN.tif -evaluate divide 255 -depth 8 OUT.png"
        )
    return white


def _integer_white(samples: Samples, stated: int | None, file_format: str | None) -> int:
    least, most = _range(samples())
    if least < 0 or most > FULL:
        raise ValueError(f"its values run from {least:.0f} to {most:.0f}, not from 0 to {FULL}. Save it with 8 bits")
    if most > (stated or SENSOR_MAX) or stated == FULL:
        return FULL
    # A PNG that states 12 bits may hold them at the top of its 16, which leaves the lowest bits unused.
    if stated and (file_format != "PNG" or any((x % ((FULL + 1) // (stated + 1)) > 1).any() for x in samples())):
        return stated
    if not any((values % 257).any() for values in samples()):  # 8-bit values that were scaled to 16
        return FULL
    raise _unclear_depth(f"reach only {most:.0f}")


def _unclear_depth(extent: str) -> ValueError:
    return ValueError(
        f"its 16-bit values {extent}, so it is unclear whether it is very dark or from a sensor of fewer bits. "
        "Save it with 8 bits. For 12-bit data, run: magick IN.png -evaluate multiply 16 -depth 8 OUT.png"
    )


def _range(parts: Iterator[np.ndarray]) -> tuple[float, float]:
    ends = np.array([(values.min(), values.max()) for values in parts if values.size] or [(0, 0)], float)
    return ends.min(), ends.max()


def _stated_white(image: Any) -> int | None:
    """The value of white according to the file's header, if it gives one."""
    if image.format == "TIFF":
        # Some programs put the picture's own maximum in these tags, so only a sensor's full scale counts.
        whites = [np.max(image.tag_v2.get(tag, 0)) for tag in (ExifTags.Base.MaxSampleValue, 341)]  # SMaxSampleValue
        whites.append(2 ** max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) - 1)
        return next((int(white) for white in whites if white in SENSOR_WHITES), None)
    if image.format == "PPM" and image.mode == "I" and not any(map(_is_sixteen_bit, image.tile)):
        return FULL  # Pillow scales by the header's maximum
    if image.format == "PNG" and image.fp:
        image.fp.seek(8)
        length, kind = struct.unpack(">I4s", image.fp.read(8))
        while kind not in (b"sBIT", b"IDAT"):
            image.fp.seek(length + 4, 1)
            length, kind = struct.unpack(">I4s", image.fp.read(8))
        if kind == b"sBIT":
            return 2 ** min(image.fp.read(1)[0], 16) - 1 or None
    return None


def _arguments(tile: Any) -> tuple[Any, ...]:
    """The arguments of a tile's decoder, which start with its raw mode."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _is_sixteen_bit(tile: Any) -> bool:
    arguments = _arguments(tile)
    return arguments[-1] == FULL if "ppm" in tile.codec_name else str(arguments[0])[-4:] in OTHER_BYTE_ORDER
