"""The one way from a file, an upload, a PIL image or an array to the RGB picture that a viewer would show."""

import io
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.limits import MAX_IMAGE_BYTES, MAX_PIXELS

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
SUFFIXES = HEIC_SUFFIXES | JPEG_SUFFIXES | {".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Pillow knows many more, and hands some of those to outside programs.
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

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")  # on odd metadata


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES and not is_hidden(name)


def find_images(folder: Path) -> list[Path]:
    """Every image below a folder, by name, without the files that operating systems leave about."""
    found: list[Path] = []
    ancestors = {str(folder): {os.path.realpath(folder)}}

    def refuse(error: OSError) -> None:
        raise EdgeCilError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        above = ancestors.pop(parent)
        real = {name: os.path.realpath(os.path.join(parent, name)) for name in folders if not is_hidden(name)}
        folders[:] = [name for name in real if real[name] not in above]  # a link back up would never end
        ancestors |= {os.path.join(parent, name): above | {real[name]} for name in folders}
        found += [Path(parent, name) for name in files if is_image_name(name)]
    return sorted(found)


def expand_folders(sources: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    """One image or several, with each folder replaced by the images below it."""
    expanded: list[ImageLike] = []
    for source in [sources] if isinstance(sources, str | os.PathLike | bytes | Image.Image | np.ndarray) else sources:
        images = (
            find_images(Path(source)) if isinstance(source, str | os.PathLike) and os.path.isdir(source) else [source]
        )
        if not images:
            raise EdgeCilError(f"there are no images in {describe(source)}")
        expanded += images
    return expanded


def describe(source: ImageLike) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "image"


def open_image(source: ImageLike, enough: int | None = None, name: str | None = None) -> Image.Image:
    """Decode an image. A large JPEG is decoded at a fraction of its size, with `enough` pixels left on each side."""
    try:
        if isinstance(source, np.ndarray | Image.Image):
            return _decode(_from_array(source) if isinstance(source, np.ndarray) else source)
        with _open(source) as image:
            return _decode(image, enough)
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
        # By content, because phones and chat programs leave HEIC pictures named .jpg.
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


def _decode(image: Image.Image, enough: int | None = None) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise Image.UnidentifiedImageError
    if enough:
        image.draft(None, (enough, enough))
    image.load()
    turn = None
    # Not ImageOps.exif_transpose, which also writes the metadata anew, and fails on much that cameras leave there.
    with suppress(Exception):
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    shown = _as_rgb(image)
    if turn is not None:
        shown = shown.transpose(turn)
        shown.info = {}  # or a second decoding would turn it again
    return shown


def _as_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers, too, ignore a profile that does not fit
            image = _to_srgb(profile, image.mode).apply(image)
            del image.info["icc_profile"]
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255 instead of scaling it."""
    values = np.asarray(image)
    bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # TIFF's BitsPerSample
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    grey = np.where(values == image.info.get("transparency"), 255, values * np.float32(255 / white))
    return Image.fromarray(np.nan_to_num(grey).round().clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
