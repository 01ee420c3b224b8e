"""From the images that users give, or that a model has kept, to photo ids and embeddings."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.looks import look_of
from edge_cil_runtime.classify.preprocess import cut_out, enough_side, load_pixels, to_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike, open_image
from edge_cil_runtime.model.kept import LEAST_SIDE, appended_id, shrink, to_jpeg
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.model.origins import Origin, View
from edge_cil_runtime.model.photos import Photos, format_1_photo_id, photo_id
from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Roi
from edge_cil_runtime.threads import batched, ordered_map

BATCH = 16  # photos that are held in memory and embedded together


@dataclass(frozen=True)
class NamedImage:
    """An image that has no path, with the name of its upload or its camera."""

    image: ImageLike | Callable[[], bytes]  # a function puts off reading an upload until its turn
    name: str


@dataclass(frozen=True)
class DecodedPhoto:
    id: str
    format_1_id: str
    source: str
    pixels: np.ndarray  # the network's input
    image: Image.Image
    origin: Origin | None = None


def decode_photo(
    source: ImageLike | NamedImage,
    preprocessing: Preprocessing,
    format_1: Preprocessing | None = None,
    roi: Roi | None = None,
) -> DecodedPhoto:
    """Decode a photo, or a region of it. `format_1` is the preprocessing that a migrated model had in format 1."""
    content, name = (source.image, source.name) if isinstance(source, NamedImage) else (source, None)
    content = content() if callable(content) else content
    shown_name, view = as_text(name or file_name(content)), None
    if roi is not None:
        content, region, _ = cut_out(content, roi, name)
        view = View.of(region)
    image, side = open_image(content, name=name, shrink_large=True), enough_side(preprocessing)
    id_, is_large = appended_id(content) or photo_id(image), min(image.size) >= 2 * side
    # A query decodes a large JPEG at a reduced size, and a taught photo must get the same input.
    pixels = load_pixels(content, preprocessing, name) if is_large else to_pixels(image, preprocessing)
    old_pixels = load_pixels(content, format_1, name) if format_1 and format_1 != preprocessing else pixels
    return DecodedPhoto(id_, format_1_photo_id(old_pixels), shown_name, pixels, image, view)


def decode_photos(
    sources: Iterable[ImageLike | NamedImage],
    preprocessing: Preprocessing,
    format_1: Preprocessing | None = None,
    roi: Roi | None = None,
    shrunk: Callable[[Image.Image], Image.Image] | None = None,
) -> Iterator[DecodedPhoto]:
    """Decode photos up to the first that cannot be read. Then raise an error that names every unreadable one.

    Their images are shrunk to the size at which they are kept, unless `shrunk` is given to do that.
    """

    def decode(source: ImageLike | NamedImage) -> DecodedPhoto | str:
        try:
            photo = decode_photo(source, preprocessing, format_1, roi)
            return replace(
                photo, image=shrunk(photo.image) if shrunk else shrink(photo.image, enough_side(preprocessing))
            )
        except EdgeCilError as error:
            return str(error)

    errors = []
    for result in ordered_map(decode, sources, 1, 2):
        if isinstance(result, str):
            errors.append(result)
        elif not errors:
            yield result
    if errors:
        raise EdgeCilError("\n".join(errors))


def file_name(source: ImageLike) -> str:
    return os.path.basename(source) if isinstance(source, str | os.PathLike) else ""


def jpeg_of(image: Image.Image, preprocessing: Preprocessing) -> bytes:
    return to_jpeg(image, enough_side(preprocessing))


def jpeg_of_file(path: os.PathLike[str], preprocessing: Preprocessing) -> bytes:
    return jpeg_of(open_image(path, max(LEAST_SIDE, enough_side(preprocessing))), preprocessing)


def embed(
    photos: Iterable[tuple[str, np.ndarray]],
    snapshot: Snapshot,
    adapter: str | None = None,
    known: Mapping[str, np.ndarray] = {},
) -> Photos:
    """Embed (id, network input) pairs with the first pass, unless it is `known`, and with a task's adapter if named."""
    parts = []
    for batch in batched(photos, BATCH):
        ids, pictures = zip(*batch, strict=True)
        adapted = snapshot.embed(pictures, snapshot.classifier.adapters[adapter]) if adapter else None
        new = [pixels for id_, pixels in batch if id_ not in known]
        embedded = iter(snapshot.embed(new) if new else ())
        looks = list(map(look_of, pictures))
        raw = np.stack([known[id_] if id_ in known else next(embedded) for id_ in ids])
        parts.append(Photos.of(ids, looks, raw, adapted, engine=snapshot.encoder.int8_id))
    return Photos.join(parts)


def embed_jpegs(
    ids: Sequence[str], read: Callable[[str], bytes | None], snapshot: Snapshot, adapter: str | None = None
) -> Photos:
    """Embed kept photos, and skip those that `read` does not have."""

    def decode(id_: str) -> tuple[str, np.ndarray] | None:
        jpeg = read(id_)
        return (id_, load_pixels(jpeg, snapshot.preprocessing, f"photo {id_}")) if jpeg else None

    return embed(filter(None, ordered_map(decode, ids, 1, BATCH)), snapshot, adapter)
