"""Classes in one small file, to carry from model to model."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import FORMAT, Manifest
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Store, serialise


def write_pack(file: Path, manifest: Manifest, classes: dict[str, Photos]) -> None:
    if not classes:
        raise EdgeCilError("there are no classes to pack")
    if file.exists() and not _stored_checksum(file):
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
        "raw": np.concatenate([photos.raw for photos in classes.values()]),
    }
    write_atomically(file, serialise(arrays, {"edge-cil pack": Store.name_of(arrays)}))


def read_pack(file: Path, manifest: Manifest) -> dict[str, Photos]:
    if not file.is_file():
        raise EdgeCilError(f"{file}: no such file")
    checksum = _stored_checksum(file)
    if not checksum or checksum != Store.name_of(arrays := safetensors.numpy.load_file(file)):
        raise EdgeCilError(f"{file} is not a pack of classes, or is damaged")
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
    bounds = np.cumsum(list(description["classes"].values()))[:-1]
    parts = zip(description["classes"], np.split(arrays["keys"], bounds), np.split(arrays["raw"], bounds), strict=True)
    return {name: Photos.from_arrays({"keys": keys, "raw": raw}) for name, keys, raw in parts}


def _stored_checksum(file: Path) -> str | None:
    """A pack's checksum, or None for any other file."""
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return (opened.metadata() or {}).get("edge-cil pack")
    except (safetensors.SafetensorError, OSError):
        return None
