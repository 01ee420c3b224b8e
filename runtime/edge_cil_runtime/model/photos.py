"""What a model computes from its photos: an id, image statistics and embeddings."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from edge_cil_runtime.model.manifest import digest_of
from edge_cil_runtime.model.store import Arrays

HASHED_ROWS = 64  # hashing strip by strip avoids a second copy of a large image


def photo_id(image: Image.Image) -> str:
    """Hash a fully decoded RGB image. The file's name and format, and the model's backbone, make no difference."""
    hashed = hashlib.sha256(f"{image.width}x{image.height}".encode())
    for top in range(0, image.height, HASHED_ROWS):
        hashed.update(image.crop((0, top, image.width, min(top + HASHED_ROWS, image.height))).tobytes())
    return hashed.hexdigest()[:16]


def format_1_photo_id(pixels: np.ndarray) -> str:
    """Format 1 hashed the network's input. The photos that it stored keep those ids."""
    return digest_of(pixels.tobytes())[:16]


@dataclass(frozen=True)
class Photos:
    """The features of some photos, with a row for each."""

    keys: np.ndarray  # [photos] uint64: the ids, ascending
    looks: np.ndarray  # [photos, LOOK_SIZE]: image statistics
    raw: np.ndarray  # [photos, width]: embeddings from the first pass
    adapted: np.ndarray  # [photos, width]: embeddings through the class's adapter; NaN where there is none
    engines: np.ndarray  # [photos] uint32: the `int8_id` of the encoder that made them

    @classmethod
    def of(
        cls,
        ids: Sequence[str],
        looks: ArrayLike,
        raw: np.ndarray,
        adapted: np.ndarray | None = None,
        *,
        engine: int = 0,
    ) -> "Photos":
        adapted = np.full_like(raw, np.nan) if adapted is None else adapted
        return cls.join(
            [cls(as_keys(ids), np.asarray(looks, np.float32), raw, adapted, np.full(len(ids), engine, np.uint32))]
        )

    @classmethod
    def join(cls, parts: Sequence["Photos"]) -> "Photos":
        """Combine sets of photos. For a photo that is in several, the first row wins."""
        if not (parts := [part for part in parts if len(part)]):
            return NO_PHOTOS
        joined = cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))
        return joined[np.unique(joined.keys, return_index=True)[1]]

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Photos":
        # Most classes have no adapter, and a broadcast view takes no memory.
        absent = np.broadcast_to(np.float32(np.nan), arrays["raw"].shape)
        engines = arrays.get("engines", np.zeros(len(absent), np.uint32))
        return cls(arrays["keys"], arrays["looks"], arrays["raw"], arrays.get("adapted", absent), engines)

    def to_arrays(self) -> Arrays:
        unused = {"adapted": not self.has_adapted.any(), "engines": not self.engines.any()}
        return {name: array for name, array in vars(self).items() if not unused.get(name)}

    @property
    def ids(self) -> list[str]:
        return [f"{key:016x}" for key in self.keys.tolist()]

    @property
    def has_adapted(self) -> np.ndarray:
        return ~np.isnan(self.adapted[:, 0])

    def without_adapter(self) -> "Photos":
        return Photos.from_arrays({name: array for name, array in vars(self).items() if name != "adapted"})

    def select(self, ids: Collection[str]) -> "Photos":
        """Return the rows with these ids, and ignore the ids that have no row."""
        if not len(self):
            return self
        keys = np.unique(as_keys(ids))
        rows = np.searchsorted(self.keys, keys).clip(max=len(self) - 1)
        return self[rows[self.keys[rows] == keys]]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> "Photos":
        return Photos(*(array[rows] for array in vars(self).values()))


def as_keys(ids: Collection[str]) -> np.ndarray:
    return np.array([int(id_, 16) for id_ in ids], np.uint64)


_NO_ROWS = np.empty((0, 1), np.float32)
NO_PHOTOS = Photos(np.empty(0, np.uint64), _NO_ROWS, _NO_ROWS, _NO_ROWS, np.empty(0, np.uint32))
