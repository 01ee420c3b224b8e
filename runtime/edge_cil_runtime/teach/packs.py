"""A pack carries records, embeddings and photos between models: as a file for `merge`, or as a message of `sync`."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from PIL import Image
from pydantic import ValidationError

from edge_cil_runtime.classify.looks import LOOK_SIZE
from edge_cil_runtime.detect.grid import folded_width
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.inspecting import blocks_of
from edge_cil_runtime.inspection.inspector import REFERENCE, checked_reference, is_reference
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.manifest import FORMAT, Digest, Id, Manifest, digest_of, id_of
from edge_cil_runtime.model.photos import NO_PHOTOS, Photos
from edge_cil_runtime.model.records import Records, Strict, Text, as_text, check_name
from edge_cil_runtime.model.store import Arrays, check_format, serialise

CHECKSUM = "edge-cil pack"  # the name of the metadata entry
MAX_JPEG_BYTES = 16 * 2**20
MAX_JPEG_PIXELS = 16 * 10**6
MAX_GRID = 256  # patches on a side
MAX_VALUE = 1e6  # no real feature comes near this, and larger ones would overflow the fitting


class Description(Strict):
    format: int
    embedding_key: Digest
    backbone: Text
    records: Records
    jpegs: dict[Id, int]  # the length of each, in the order of the `jpegs` array
    patch_key: Digest | None = None
    patches: tuple[Id, ...] = ()  # each has arrays of its own, whose names begin with the id


@dataclass(frozen=True)
class Pack:
    embedding_key: str
    backbone: str
    records: Records = field(default_factory=Records)
    photos: Photos = NO_PHOTOS  # first-pass features
    jpegs: dict[str, bytes] = field(default_factory=dict)
    patches: dict[str, Arrays] = field(default_factory=dict)  # patch features, by photo id
    patch_key: str | None = None

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        records: Records,
        photos: Photos,
        jpegs: dict[str, bytes],
        patches: dict[str, Arrays] | None = None,
    ) -> "Pack":
        backbone, patch_key = as_text(manifest.network.backbone.name), manifest.patch_key if patches else None
        return cls(manifest.embedding_key, backbone, records, photos, jpegs, patches or {}, patch_key)

    def patches_for(self, manifest: Manifest) -> dict[str, Arrays]:
        """Return the pack's patch features, or none if they are from another network."""
        if self.patch_key != manifest.patch_key:
            return {}
        network = manifest.network
        widths = {False: folded_width(network.patch_width), True: network.patch_width // blocks_of(network)}
        if any(arrays["levels"].shape[-1] != widths[is_reference(arrays)] for arrays in self.patches.values()):
            raise EdgeCilError("the patch features that arrived do not fit this model's backbone")
        return self.patches

    def embeddings_for(self, manifest: Manifest) -> Photos:
        """Return the pack's embeddings, or none if they are from another network."""
        if self.embedding_key != manifest.embedding_key or not len(self.photos):
            return NO_PHOTOS
        if self.photos.raw.shape[1] != manifest.network.embedding_width:
            raise EdgeCilError("the embeddings that arrived do not fit this model's backbone")
        return self.photos

    def to_bytes(self) -> bytes:
        description = Description.model_construct(
            format=FORMAT,
            embedding_key=self.embedding_key,
            backbone=self.backbone,
            records=self.records,
            jpegs={id_: len(jpeg) for id_, jpeg in self.jpegs.items()},
            patch_key=self.patch_key,
            patches=tuple(self.patches),
        )
        arrays = {
            **self.photos.without_adapter().to_arrays(),
            **{f"{id_}.{name}": array for id_, own in self.patches.items() for name, array in own.items()},
            "description": np.frombuffer(description.to_json(), np.uint8),
            "jpegs": np.frombuffer(b"".join(self.jpegs.values()), np.uint8),
        }
        return serialise(arrays, {CHECKSUM: digest_of(serialise(arrays))})

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> "Pack":
        """Parse and validate a pack, which may come from anywhere. `name` is what errors call it."""
        try:
            arrays = safetensors.numpy.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            if header["__metadata__"][CHECKSUM] != digest_of(serialise(arrays)):
                raise ValueError("wrong checksum")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise EdgeCilError(f"{name} is not a pack of classes, or is damaged") from error
        try:
            return _unpack(arrays, name)
        except ValidationError as error:
            raise EdgeCilError(f"{name} is not a pack of classes: {error.errors()[0]['msg']}") from error
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise EdgeCilError(f"{name} is not a pack of classes: {error}") from error


def write_pack(file: Path, pack: Pack) -> None:
    if file.exists() and file.stat().st_size and not _is_pack(file):
        raise EdgeCilError(f"{file} exists and is not a pack; name another file")
    write_atomically(file, pack.to_bytes())


def read_pack(file: Path) -> Pack:
    if not file.is_file():
        raise EdgeCilError(f"{file}: no such file")
    if not _is_pack(file):  # checked first, so that a huge file of another kind is not read
        raise EdgeCilError(f"{file} is not a pack of classes, or is damaged")
    return Pack.from_bytes(file.read_bytes(), file)


def _is_pack(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return CHECKSUM in (opened.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def _unpack(arrays: Arrays, name: object) -> Pack:
    fields = json.loads(arrays["description"].tobytes())
    check_format(name, fields["format"])
    rows = _checked_rows(arrays)
    description = Description.model_validate(_migrate(fields, rows) if fields["format"] == 1 else fields)
    stream = io.BytesIO(arrays["jpegs"].tobytes() if description.jpegs else b"")
    jpegs = {id_: _read_jpeg(stream, length) for id_, length in description.jpegs.items()}
    patches = {id_: _checked_patches(arrays, id_) for id_ in description.patches}
    key, backbone, records = description.embedding_key, description.backbone, description.records
    return Pack(key, backbone, records, Photos.join([rows]), jpegs, patches, description.patch_key)


def _checked_patches(arrays: Arrays, id_: str) -> Arrays:
    if f"{id_}.grid" in arrays:
        return checked_reference({name: arrays[f"{id_}.{name}"] for name in REFERENCE})
    own = {name: arrays[f"{id_}.{name}"] for name in ("levels", "low", "step")}
    (views, rows, columns, width), ranges = own["levels"].shape, (own["low"], own["step"])
    fits = views == 2 and 0 < rows == columns <= MAX_GRID and all(one.shape == (width,) for one in ranges)
    if not fits or [one.dtype for one in own.values()] != [np.uint8, np.float32, np.float32]:
        raise ValueError("its patch features have the wrong shapes or types")
    if not all((np.abs(values) < MAX_VALUE).all() for values in ranges):
        raise ValueError("it holds values that are not numbers, or are out of range")
    return own


def _checked_rows(arrays: Arrays) -> Photos:
    rows = Photos.from_arrays(arrays).without_adapter()
    keys, looks, raw = rows.keys, rows.looks, rows.raw
    if [one.dtype for one in (keys, rows.engines, looks, raw)] != [np.uint64, np.uint32, np.float32, np.float32]:
        raise ValueError("its arrays have the wrong types")
    shapes = (keys.shape, rows.engines.shape, raw.shape[:-1], looks.shape[:-1])
    if set(shapes) != {(keys.size,)} or (keys.size and looks.shape[1] != LOOK_SIZE):
        raise ValueError("its arrays do not fit each other")
    if not all((np.abs(values) < MAX_VALUE).all() for values in (looks, raw)):
        raise ValueError("it holds values that are not numbers, or are out of range")
    return rows


def _migrate(fields: dict, rows: Photos) -> dict:
    """A format-1 pack gives the number of photos in each class, and holds their rows one class after another."""
    counts, ids, changes = fields.pop("classes"), rows.ids, ChangeLog()
    if sum(counts.values()) != len(ids) or min(counts.values()) < 1:
        raise ValueError("its arrays do not fit its classes")
    start = 0
    for name, count in counts.items():
        changes.adopt(id_of(check_name(name).casefold(), 0), name, ids[start : start + count])
        start += count
    return fields | {"records": changes.records(), "jpegs": {}, "backbone": as_text(fields["backbone"])}


def _read_jpeg(stream: io.BytesIO, length: int) -> bytes:
    if not 0 < length <= MAX_JPEG_BYTES or len(jpeg := stream.read(length)) != length:
        raise ValueError("a photo in it is too large, or is cut short")
    try:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
            if image.width * image.height > MAX_JPEG_PIXELS:
                raise ValueError("a photo in it has too many pixels")
            image.draft(None, (1, 1))
            image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a photo in it is not a whole JPEG") from error
    return jpeg
