"""Listing and identifying a model's photos, and writing them out as files."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike, describe
from edge_cil_runtime.model.kept import with_id
from edge_cil_runtime.model.manifest import ClassEntry, id_of
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.grades import DEFECTIVE_SUFFIX
from edge_cil_runtime.teach.inspected import report_on
from edge_cil_runtime.teach.intake import decode_photo
from edge_cil_runtime.teach.suspects import find_suspects

Suspects = dict[tuple[str, str], str | None]  # what each (class, photo id) looks like, the most doubtful first

PHOTO_ID = re.compile("[0-9a-f]{16}")
UNSAFE_IN_A_PATH = re.compile(r'[/\\:*?"<>|%]|^\.|\.$')
MAX_FOLDER_BYTES = 200


def suspects_of(draft: Draft) -> Suspects:
    names = [entry.name for entry in draft.refit().classes]
    found = find_suspects(draft.fit, names, draft.background) if draft.fit else []
    suspects = {(one.label, draft.photos(draft.entry(one.label)).ids[one.index]): one.looks_like for one in found}
    for logged in draft.log.inspected_classes():
        # A known defect is meant to be unlike the others, and a good photo is suspect if it looks defective.
        defects = {(logged.name, id_) for id_, record in logged.photos.items() if record.defective}
        flagged = report_on(draft.manifest, logged, draft.read).suspects if logged.name in names else []
        suspects = {key: one for key, one in suspects.items() if key not in defects}
        suspects = dict.fromkeys((logged.name, one.id) for one in flagged) | suspects
    return suspects


def optional_fields(draft: Draft, entry: ClassEntry) -> dict[str, Any]:
    """Return a class's marks, regions and number of boxes, leaving out those that are empty."""
    logged = draft.log.find(entry.name) if draft.manifest.patches else None
    values: dict[str, Any] = {
        **dict.fromkeys(map(str, entry.marks), True),
        "regions": [view.model_dump(mode="json") for view in entry.views],
        "boxes": len(logged.cutouts) if logged else 0,
    }
    return {name: value for name, value in values.items() if value}


def list_photos(draft: Draft, name: str | None, suspects: Suspects) -> list[dict[str, Any]]:
    """Describe the photos of one class or of all: suspects first, then by class and from the oldest."""
    classes = draft.log.all_classes() if name is None else filter(None, [draft.log.find(draft.name_of(name))])
    listed = [
        {
            "id": id_,
            "label": logged.name,
            "source": record.source or None,
            "added": record.added or None,
            "suspect": (logged.name, id_) in suspects,
            "looks_like": suspects.get((logged.name, id_)),
        }
        | ({"defective": True} if record.defective else {})
        for logged in classes
        for id_, record in sorted(logged.photos.items(), key=lambda item: (item[1].added, item[1].source))
    ]
    rank: dict[tuple[Any, Any], int] = {suspect: number for number, suspect in enumerate(suspects)}
    return sorted(listed, key=lambda photo: rank.get((photo["label"], photo["id"]), len(rank)))


def identify(draft: Draft, image: ImageLike, name: str, held: set[str]) -> set[str]:
    """Return the id of a photo of a class, given as its id, as the image, or as the file that `photos` wrote.

    For a photo that was taught with boxes or in a region, return the ids of the parts that the class has.
    """
    if isinstance(image, str | os.PathLike) and Path(image).name.removesuffix(".jpg") in held:
        return {Path(image).stem}
    if isinstance(image, str) and PHOTO_ID.fullmatch(image) and not os.path.exists(image):
        return {image}  # the caller reports that the class does not have it
    photo = decode_photo(image, draft.manifest.network.preprocessing, draft.manifest.format_1_preprocessing)
    found = held & {photo.id, photo.format_1_id}
    if logged := draft.log.find(name):
        found |= {id_ for id_, cutout in logged.cutouts.items() if cutout.scene == photo.id}
        for view in () if found else logged.views:
            found |= held & {decode_photo(image, draft.manifest.network.preprocessing, roi=view.region).id}
    if not found:
        raise EdgeCilError(f"{describe(image)} is not one of the photos of {name!r}")
    return found


def write_photos(draft: Draft, name: str | None, out: Path) -> list[Path]:
    """Write the kept photos as OUT/CLASS/ID.jpg. Known defects go apart, so that nobody teaches them as good."""
    written = []
    for photo in list_photos(draft, name, {}):
        if jpeg := draft.store.kept.read(photo["id"]):
            folder = folder_name(photo["label"]) + (DEFECTIVE_SUFFIX if photo.get("defective") else "")
            path = out / folder / f"{photo['id']}.jpg"
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(with_id(jpeg, photo["id"]))
            except OSError as error:
                raise EdgeCilError(f"cannot write {path}: {error.strerror}") from error
            written.append(path)
    return written


def folder_name(name: str) -> str:
    """Percent-encode what a file system would refuse or misread, so that each class gets one folder of its own."""
    encoded = UNSAFE_IN_A_PATH.sub(lambda match: quote(match[0], safe="").replace(".", "%2E"), name).encode()
    if len(encoded) <= MAX_FOLDER_BYTES:
        return encoded.decode()
    return f"{encoded[:MAX_FOLDER_BYTES].decode(errors='ignore')}-{id_of(name)}"
