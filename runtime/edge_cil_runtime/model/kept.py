"""The kept photos: one JPEG file for each photo id."""

import io
import logging
import re
from collections.abc import Container
from pathlib import Path

from PIL import Image

from edge_cil_runtime.model.files import PARTIAL, write_atomically
from edge_cil_runtime.model.manifest import digest_of
from edge_cil_runtime.model.records import photo_hash, shard_of

log = logging.getLogger("edge_cil")

LEAST_SIDE = 336  # 1.5 times the input of most backbones, so that a model can be rebuilt on any of them
LONGEST_ASPECT = 4
FILE_NAME = re.compile(r"[0-9a-f]{16}\.jpg")
CHECKSUM_BYTES = 32  # the digest follows the JPEG's end marker, where viewers ignore it


def shrink(image: Image.Image, side: int) -> Image.Image:
    """Scale an image down to the size at which it is kept. `side` is the short side that the network needs."""
    side = max(side, LEAST_SIDE)
    scale = min(side / min(image.size), LONGEST_ASPECT * side / max(image.size))
    if scale >= 1:
        return image
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)


def to_jpeg(image: Image.Image, side: int) -> bytes:
    """Encode a photo for keeping, without its metadata."""
    image, file = shrink(image, side), io.BytesIO()
    # The network enlarges a small image, and the JPEG artefacts with it.
    quality = 100 if min(image.size) < side / 2 else 90
    image.save(file, "JPEG", quality=quality, subsampling="4:4:4", optimize=True, comment=b"", xmp=b"")
    return file.getvalue()


class KeptPhotos:
    """The files are in one folder for each shard of the change log. Ids must be valid: they become file names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, photo: str) -> Path:
        return self.folder / shard_of(photo_hash(photo)) / f"{photo}.jpg"

    def ids(self) -> set[str]:
        """Return the id of every file, including those that only the history needs."""
        return {path.stem for path in self.folder.glob("??/*.jpg") if FILE_NAME.fullmatch(path.name)}

    def read(self, photo: str) -> bytes | None:
        """Return a photo's JPEG, or None if it is not kept or is damaged."""
        path = self.path(photo)
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        jpeg, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
        if digest_of(jpeg).encode() == checksum:
            return jpeg
        log.warning("%s is damaged; to repair it, teach the same photo again", path)
        return None

    def write(self, photo: str, jpeg: bytes) -> None:
        write_atomically(self.path(photo), jpeg + digest_of(jpeg).encode())

    def keep_only(self, photos: Container[str], shard: str = "??") -> None:
        """Delete all other photos and all partly written files, in one shard or in all."""
        for path in self.folder.glob(f"{shard}/*"):
            if path.suffix == PARTIAL or (FILE_NAME.fullmatch(path.name) and path.stem not in photos):
                path.unlink()
