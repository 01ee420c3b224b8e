"""What a model keeps of a class's photos: their hashes, looks and embeddings, never the pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edge_cil_runtime.model.manifest import digest_of
from edge_cil_runtime.model.store import Arrays


def photo_id(pixels: np.ndarray) -> str:
    """Taken from the network's input, so that a renamed or losslessly converted copy is the same photo."""
    return digest_of(pixels.tobytes())[:16]


@dataclass(frozen=True)
class Photos:
    keys: np.ndarray  # [photos] uint64: the ids, ascending
    looks: np.ndarray  # [photos, LOOK_SIZE]
    raw: np.ndarray  # [photos, width]: from the first pass
    adapted: np.ndarray  # [photos, width]: through the adapter of the class's task; NaN where there is none

    @classmethod
    def of(cls, ids: Sequence[str], looks: ArrayLike, raw: np.ndarray, adapted: np.ndarray | None = None) -> "Photos":
        keys = np.array([int(id_, 16) for id_ in ids], np.uint64)
        adapted = np.full_like(raw, np.nan) if adapted is None else adapted
        return cls(keys, np.asarray(looks, np.float32), raw, adapted)._distinct()

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Photos":
        # A view, not a copy: most classes have no adapter.
        absent = np.broadcast_to(np.float32(np.nan), arrays["raw"].shape)
        return cls(arrays["keys"], arrays["looks"], arrays["raw"], arrays.get("adapted", absent))

    def to_arrays(self) -> Arrays:
        return {name: x for name, x in vars(self).items() if name != "adapted" or self.has_adapted.any()}

    @property
    def ids(self) -> list[str]:
        return [f"{key:016x}" for key in self.keys.tolist()]

    @property
    def has_adapted(self) -> np.ndarray:
        return ~np.isnan(self.adapted[:, 0])

    def without_adapter(self) -> "Photos":
        return Photos.of(self.ids, self.looks, self.raw)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> "Photos":
        return Photos(*(array[rows] for array in vars(self).values()))

    def __add__(self, other: "Photos") -> "Photos":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Photos(*(np.concatenate(pair) for pair in pairs))._distinct()

    def _distinct(self) -> "Photos":
        return self[np.unique(self.keys, return_index=True)[1]]
