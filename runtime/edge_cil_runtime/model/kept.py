"""The kept photos: one JPEG file for each photo id."""

import io
import logging
import os
import re
from collections.abc import Container
from contextlib import suppress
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
ID_TAG = re.compile(rb"edge-cil photo ([0-9a-f]{16})")
ID_TAG_BYTES = len("edge-cil photo ") + 16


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


def with_id(jpeg: bytes, photo: str) -> bytes:
    """Append a photo's id to a kept JPEG that leaves the model. Its pixels no longer hash to that id."""
    return _with_checksum(jpeg + f"edge-cil photo {photo}".encode())


def appended_id(source: object) -> str | None:
    """Return the id that `with_id` gave a file or its bytes, unless the file has been edited since."""
    if not (isinstance(source, bytes) or (isinstance(source, str | os.PathLike) and os.path.isfile(source))):
        return None
    with suppress(OSError), io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        file.seek(-ID_TAG_BYTES - CHECKSUM_BYTES, os.SEEK_END)
        if tag := ID_TAG.match(file.read()):
            file.seek(0)
            return tag[1].decode() if _without_checksum(file.read()) else None
    return None


class KeptPhotos:
    """The files are in one folder for each shard of the change log. Ids must be valid: they become file names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: frozenset[str] = frozenset()  # as reading has found them; other threads may hold the old set

    def path(self, photo: str) -> Path:
        return Path(self._file(photo))

    def ids(self) -> set[str]:
        """Return the id of every file, including those that only the history needs."""
        names = (name for shard in self.folder.glob("??") if shard.is_dir() for name in os.listdir(shard))
        return {name.removesuffix(".jpg") for name in names if FILE_NAME.fullmatch(name)}

    def read(self, photo: str) -> bytes | None:
        """Return a photo's JPEG, or None if it is not kept or is damaged."""
        path = self._file(photo)
        try:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
        except FileNotFoundError:
            return None
        if jpeg := _without_checksum(content):
            self.damaged -= {photo}
            return jpeg
        self.damaged |= {photo}
        log.warning("%s is damaged; to repair it, teach the same photo again, or sync", path)
        return None

    def write(self, photo: str, jpeg: bytes) -> None:
        write_atomically(self.path(photo), _with_checksum(jpeg))
        self.damaged -= {photo}

    def keep_only(self, photos: Container[str], shard: str = "??") -> None:
        """Delete all other photos and all partly written files, in one shard or in all."""
        for path in self.folder.glob(f"{shard}/*"):
            if path.suffix == PARTIAL or (FILE_NAME.fullmatch(path.name) and path.stem not in photos):
                path.unlink()

    def _file(self, photo: str) -> str:
        """A sync reads every photo, and building a `Path` takes longer than reading a small file."""
        return f"{self.folder}/{shard_of(photo_hash(photo))}/{photo}.jpg"


def _with_checksum(content: bytes) -> bytes:
    return content + digest_of(content).encode()


def _without_checksum(stored: bytes) -> bytes | None:
    """Return the content, or None if it does not match its checksum."""
    content = stored[:-CHECKSUM_BYTES]
    return content if _with_checksum(content) == stored else None
