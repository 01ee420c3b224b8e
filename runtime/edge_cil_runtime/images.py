"""The one way from a file, an upload, a PIL image or an array to the RGB picture that a viewer would show."""

import io
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.limits import MAX_IMAGE_BYTES, MAX_PIXELS

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
SUFFIXES = HEIC_SUFFIXES | JPEG_SUFFIXES | {".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Pillow knows many more, and hands some of those to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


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
        found += [Path(parent, name) for name in files if Path(name).suffix.lower() in SUFFIXES and not is_hidden(name)]
    return sorted(found)


def expand_folders(sources: Iterable[ImageLike]) -> list[ImageLike]:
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


def open_image(source: ImageLike, enough: int | None = None, name: str | None = None) -> Image.Image:
    """Decode an image. A large JPEG is decoded at a fraction of its size, with `enough` pixels left on each side."""
    try:
        if isinstance(source, np.ndarray):
            return _as_shown(_from_array(source))
        if isinstance(source, Image.Image):
            return _as_shown(ImageOps.exif_transpose(source) if source.getexif() else source)
        with _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if enough:
                image.draft(None, (enough, enough))
            ImageOps.exif_transpose(image, in_place=True)
            return _as_shown(image)
    except Image.DecompressionBombError:
        cause = f"it has more than {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        cause = "it is empty, or not an image"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, EdgeCilError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
    raise EdgeCilError(f"cannot read {name or describe(source)}: {cause}")


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    if (len(source) if isinstance(source, bytes) else os.path.getsize(source)) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        if not (source[4:8] == b"ftyp" if isinstance(source, bytes) else Path(source).suffix.lower() in HEIC_SUFFIXES):
            raise
    _enable_heic()
    return Image.open(file, formats=["HEIF"])


@cache
def _enable_heic() -> None:
    require("pillow_heif", "heic").register_heif_opener()


def _from_array(array: np.ndarray) -> Image.Image:
    grey = array.ndim == 2
    if not (array.size and (array.dtype == np.uint8 or (grey and array.dtype == np.uint16))) or not (
        grey or array.shape[2:] in ((3,), (4,))
    ):
        raise ValueError(f"an array must be uint8 RGB of shape (height, width, 3), not {array.dtype} {array.shape}")
    return Image.fromarray(array)


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers, too, ignore a profile that does not fit
            image = _to_srgb(profile, image.mode).apply(image)
            del image.info["icc_profile"]
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255 instead of scaling it."""
    values = np.asarray(image)
    bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # TIFF's BitsPerSample
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    grey = np.where(values == image.info.get("transparency"), 255, values * np.float32(255 / white))
    return Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
