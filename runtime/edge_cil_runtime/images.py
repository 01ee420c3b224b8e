"""Turns a file, an upload, a PIL image or an array into the RGB picture that an image viewer would show."""

import io
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from edge_cil_runtime.bit_depth import load_eight_bit, strips
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.limits import MAX_IMAGE_BYTES, MAX_PIXELS, MAX_PIXELS_BY_FORMAT, MAX_SIDE

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
SUFFIXES = HEIC_SUFFIXES | JPEG_SUFFIXES | {".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Pillow reads many more formats, but runs other programs for some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
LARGE_PIXELS = 25_000_000  # larger images are decoded one at a time, and shrunk before any copy is made
NUMBER = re.compile(r"([0-9]{9,}\.[0-9]+|[0-9]+)")  # a whole number, or a Unix time with a fraction

_decoding_large = threading.Lock()

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # on odd metadata


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES and not is_hidden(name)


def find_images(folder: Path) -> list[Path]:
    """List every image below a folder in natural order (1, 2, 10), skipping hidden and system files."""
    found: list[Path] = []
    ancestors = {str(folder): {os.path.realpath(folder)}}

    def refuse(error: OSError) -> None:
        raise EdgeCilError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        above = ancestors.pop(parent)
        real = {name: os.path.realpath(os.path.join(parent, name)) for name in folders if not is_hidden(name)}
        folders[:] = [name for name in real if real[name] not in above]  # a link to an ancestor would loop
        ancestors |= {os.path.join(parent, name): above | {real[name]} for name in folders}
        found += [Path(parent, name) for name in files if is_image_name(name)]
    return sorted(found, key=lambda path: ([_natural_key(name) for name in (*path.parent.parts, path.stem)], path))


def _natural_key(name: str) -> list[str | Decimal]:
    return [Decimal(piece) if index % 2 else piece for index, piece in enumerate(NUMBER.split(name))]


def expand_folders(sources: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    """Turn one source or several into a list of images, replacing each folder with the images below it."""
    if isinstance(sources, str | os.PathLike | bytes | Image.Image | np.ndarray):
        sources = [sources]
    elif not isinstance(sources, Iterable):
        raise EdgeCilError(f"give an image or a list of them, not {sources!r}")
    expanded: list[ImageLike] = []
    for source in sources:
        images = (
            find_images(Path(source)) if isinstance(source, str | os.PathLike) and os.path.isdir(source) else [source]
        )
        if not images:
            raise EdgeCilError(f"there are no images in {describe(source)}")
        expanded += images
    return expanded


def describe(source: ImageLike) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "image"


def open_image(
    source: ImageLike, enough: int | None = None, name: str | None = None, shrink_large: bool = False
) -> Image.Image:
    """Decode an image to upright 8-bit sRGB.

    Args:
        source: A path, a file's bytes, a PIL image or an array.
        enough: The pixels needed on each side. A JPEG is then decoded at a fraction of its size.
            It implies `shrink_large`.
        name: What an error calls the image.
        shrink_large: Shrink an image of more than LARGE_PIXELS to at most that, in the same way for every format.
    """
    shrink_large = shrink_large or bool(enough)
    try:
        if isinstance(source, np.ndarray | Image.Image):
            return _decode(_from_array(source) if isinstance(source, np.ndarray) else source, None, shrink_large)
        with _open(source) as image:
            return _decode(image, enough, shrink_large, reopen=partial(_open, source))
    except Image.DecompressionBombError:
        cause = f"it has more than {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        cause = "it is empty, or not an image"
    except Exception as error:  # on a damaged file, Pillow's parsers raise errors of every kind
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
    raise EdgeCilError(f"cannot read {name or describe(source)}: {cause}")


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"it must be a path, a file's bytes, a PIL image or an array, not {type(source).__name__}")
    if (len(source) if isinstance(source, bytes) else os.path.getsize(source)) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        # Check the content, because phones and chat programs give HEIC pictures the extension .jpg.
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as opened:
            if opened.read(12)[8:] not in HEIC_BRANDS:
                raise
    _enable_heic()
    return Image.open(file, formats=["HEIF"])


@cache
def _enable_heic() -> None:
    require("pillow_heif", "heic").register_heif_opener()


def _from_array(array: np.ndarray) -> Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    grey = array.ndim == 2
    if not (array.size and (array.dtype == np.uint8 or (grey and array.dtype == np.uint16))) or not (
        grey or array.shape[2:] in ((3,), (4,))
    ):
        raise ValueError(f"an array must be uint8 RGB of shape (height, width, 3), not {array.dtype} {array.shape}")
    return Image.fromarray(array)


def _decode(
    image: Image.Image, enough: int | None, shrink_large: bool, reopen: Callable[[], Image.Image] | None = None
) -> Image.Image:
    _check_size(image)
    # A progressive JPEG needs memory for its full size, however small it is decoded.
    is_costly = image.width * image.height > LARGE_PIXELS and "progressive" in image.info
    if enough:
        image.draft(None, (enough, enough))
    is_large = image.width * image.height > LARGE_PIXELS
    with _decoding_large if is_large or is_costly else nullcontext():
        loaded = load_eight_bit(image, reopen)
        turn = None
        # ImageOps.exif_transpose would also rewrite the metadata, which fails on what many cameras store there.
        with suppress(Exception):
            turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        shown = _large_as_rgb(loaded, shrink_large) if is_large else _as_rgb(loaded)
        if reopen and is_large:
            image.close()  # free its pixels before the next large image starts
    if turn is not None:
        shown = shown.transpose(turn)
        shown.info = {}  # otherwise decoding the result again would rotate it twice
    return shown


def _check_size(image: Image.Image) -> None:
    pixels = image.width * image.height
    if not pixels:
        raise Image.UnidentifiedImageError
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    if pixels > (limit := MAX_PIXELS_BY_FORMAT.get(image.format or "", MAX_PIXELS)):
        raise ValueError(f"it has more than {limit // 10**6} megapixels, the limit for {image.format}; save it as JPEG")
    if max(image.size) > MAX_SIDE:
        raise ValueError(f"it has more than {MAX_SIDE:,} pixels on one side")


def _large_as_rgb(image: Image.Image, shrink: bool) -> Image.Image:
    factor = math.ceil(math.sqrt(image.width * image.height / LARGE_PIXELS)) if shrink else 1
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for box in strips(image, factor):
        result.paste(_as_rgb(image.crop(box)).reduce(factor), (0, box[1] // factor))
    return result


def _as_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers also ignore a profile that does not fit the image
            image = _to_srgb(profile, image.mode).apply(image)
            del image.info["icc_profile"]
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
