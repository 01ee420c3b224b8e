"""Classes in one small file, to carry from model to model."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from edge_cil_runtime.classify.looks import LOOK_SIZE
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import FORMAT, Manifest
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Arrays, Store, serialise


def write_pack(file: Path, manifest: Manifest, classes: dict[str, Photos]) -> None:
    if not classes:
        raise EdgeCilError("there are no classes to pack")
    if file.exists() and file.stat().st_size and not _stored_checksum(file):
        raise EdgeCilError(f"{file} exists and is not a pack; name another file")
    description = {
        "format": FORMAT,
        "embedding_key": manifest.embedding_key,
        "backbone": manifest.network.backbone.name,
        "classes": {name: len(photos) for name, photos in classes.items()},
    }
    arrays = {
        "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
        "keys": np.concatenate([photos.keys for photos in classes.values()]),
        "looks": np.concatenate([photos.looks for photos in classes.values()]),
        "raw": np.concatenate([photos.raw for photos in classes.values()]),
    }
    write_atomically(file, serialise(arrays, {"edge-cil pack": Store.name_of(arrays)}))


def read_pack(file: Path, manifest: Manifest) -> dict[str, Photos]:
    if not file.is_file():
        raise EdgeCilError(f"{file}: no such file")
    checksum = _stored_checksum(file)
    if not checksum or checksum != Store.name_of(arrays := safetensors.numpy.load_file(file)):
        raise EdgeCilError(f"{file} is not a pack of classes, or is damaged")
    try:
        return _unpack(file, arrays, manifest)
    except (KeyError, TypeError, ValueError) as error:
        raise EdgeCilError(f"{file} is not a pack of classes: {error}") from error


def _unpack(file: Path, arrays: Arrays, manifest: Manifest) -> dict[str, Photos]:
    description = json.loads(arrays["description"].tobytes())
    if description["format"] > FORMAT:
        raise EdgeCilError(
            f"{file} has format {description['format']}, newer than this edge-cil's {FORMAT}; upgrade it"
        )
    if description["embedding_key"] != manifest.embedding_key:
        raise EdgeCilError(
            f"{file} was made by another network or preprocessing (on {description['backbone']}), "
            "so its embeddings mean nothing to this model; teach those classes from their photos"
        )
    counts, keys, raw = dict(description["classes"]), arrays["keys"], arrays["raw"]
    total, width = sum(counts.values()), manifest.network.backbone.width
    if (keys.shape, keys.dtype, raw.shape, raw.dtype) != ((total,), np.uint64, (total, width), np.float32):
        raise ValueError("its arrays do not fit its classes")
    if arrays["looks"].shape != (total, LOOK_SIZE) or not np.isfinite(arrays["looks"]).all():
        raise ValueError("its looks do not fit its classes")
    if min(counts.values()) < 1 or not np.isfinite(raw).all():
        raise ValueError("it holds an empty class, or values that are not numbers")
    photos, ends = Photos.from_arrays(arrays), np.cumsum(list(counts.values()))
    return {name: photos[np.arange(end - count, end)] for (name, count), end in zip(counts.items(), ends, strict=True)}


def _stored_checksum(file: Path) -> str | None:
    """A pack's checksum, or None for any other file."""
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return (opened.metadata() or {}).get("edge-cil pack")
    except (safetensors.SafetensorError, OSError):
        return None
