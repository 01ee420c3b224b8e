"""Teaching from boxes. Each box becomes a photo of its class, and the whole photo a scene for the detector."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import ExifTags, Image

from edge_cil_runtime.classify.preprocess import to_pixels
from edge_cil_runtime.detect.boxes import iou
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.found import to_box
from edge_cil_runtime.images import ImageLike, describe, open_image
from edge_cil_runtime.limits import MAX_BOXES, MAX_SCENES
from edge_cil_runtime.model.manifest import id_of
from edge_cil_runtime.model.names import clean_name, name_key, name_some
from edge_cil_runtime.model.origins import DIGITS, Cutout
from edge_cil_runtime.model.photos import photo_id
from edge_cil_runtime.model.records import as_text
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.corrections import admit
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.features import Lesson, adapter_of
from edge_cil_runtime.teach.intake import DecodedPhoto, file_name
from edge_cil_runtime.teach.patches import compute_patches, large_jpeg

REDRAWN = 0.7  # a new box with a higher IoU than this replaces an old one


@dataclass(frozen=True)
class BoxedPhoto:
    """A photo with the boxes of its objects.

    Attributes:
        image: The photo, in any form that `predict` takes.
        boxes: Each object's class and its box: left, top, right and bottom, in pixels, or in fractions of the photo if
            none is above 1. With no boxes, the photo shows only background.
        size: The width and height that the boxes refer to, if it is not the photo's own.
        crowds: Boxes around many objects, as COCO has them. They are not taught, and `eval` ignores what is in them.

    Example:
        >>> BoxedPhoto("tray.jpg", [("fig", (40, 62, 118, 131)), ("date", (210, 80, 300, 122))])
    """

    image: ImageLike
    boxes: Sequence[tuple[str, Sequence[float]]] = ()
    size: tuple[float, float] | None = None
    crowds: Sequence[tuple[str, Sequence[float]]] = ()

    def __post_init__(self) -> None:
        try:
            for part in ("boxes", "crowds"):
                pairs = [(clean_name(label), tuple(map(float, box))) for label, box in getattr(self, part)]
                if any(len(box) != 4 for _, box in pairs):
                    raise ValueError
                object.__setattr__(self, part, pairs)
        except (TypeError, ValueError) as error:
            message = "each box needs a class and four numbers: left, top, right and bottom"
            raise EdgeCilError(f"{describe(self.image)}: {message}") from error
        except EdgeCilError as error:
            raise EdgeCilError(f"{describe(self.image)}: {error}") from error

    def decode(self) -> tuple[Image.Image, list[str], np.ndarray]:
        """Return the picture, the classes, and the boxes in fractions, followed by the crowds."""
        image, name = open_image(self.image), describe(self.image)
        pairs = [*self.boxes, *self.crowds]
        given = np.array([box for _, box in pairs]).reshape(-1, 4)
        size = self.size or ((1, 1) if given.max(initial=0) <= 1 else image.size)
        boxes = given / np.tile(size, 2)
        if tuple(size[::-1]) == image.size != tuple(size):
            boxes = _upright(boxes, self.image)
        boxes = boxes.clip(0, 1).round(DIGITS)
        for box in given[~(boxes[:, 2:] > boxes[:, :2]).all(1)]:
            numbers = ",".join(f"{one:g}" for one in box)
            raise EdgeCilError(
                f"{name}: the box {numbers} (left, top, right, bottom) covers no part of the photo, "
                f"which is {size[0]:g}x{size[1]:g}"
            )
        return image, [label for label, _ in pairs], boxes


def check_form(photos: object) -> None:
    if not isinstance(photos, Sequence) or not all(isinstance(photo, BoxedPhoto) for photo in photos):
        raise EdgeCilError("photos with boxes must be given as a list of edge_cil.BoxedPhoto")


def check_photos(photos: Sequence[BoxedPhoto]) -> None:
    """Raise an error that names every photo that cannot be taught, before any time is spent on the others."""
    check_form(photos)
    _check_count(len(photos))
    errors, boxes = [], 0
    for photo in photos:
        try:
            count = len(photo.decode()[1]) - len(photo.crowds)
            if count > MAX_BOXES:
                raise EdgeCilError(f"{describe(photo.image)} has {count:,} boxes; a photo may have at most {MAX_BOXES}")
            boxes += count
        except EdgeCilError as error:
            errors.append(str(error))
    if errors or not boxes:
        raise EdgeCilError("\n".join(errors) or "none of the photos has a box")


def of_class(photos: Sequence[BoxedPhoto], name: str) -> list[BoxedPhoto]:
    """Keep only this class's boxes, and only the photos that have one. If all are of one class, they get this name."""
    labels = {name_key(label): label for photo in photos for label, _ in photo.boxes}
    if name_key(name) not in labels and len(labels) > 1:
        raise EdgeCilError(f"no box is of class {name!r}; they are of {name_some(sorted(labels.values()))}")
    wanted = {name_key(name)} if name_key(name) in labels else labels.keys()
    chosen = [
        replace(one, boxes=[(name, box) for label, box in one.boxes if name_key(label) in wanted]) for one in photos
    ]
    return [one for one in chosen if one.boxes]


@dataclass
class BoxLesson:
    """Photos with boxes that are ready to join a model. The last four fields are by scene id."""

    classes: dict[str, Lesson] = field(default_factory=dict)
    blank: set[str] = field(default_factory=set)
    sources: dict[str, str] = field(default_factory=dict)
    jpegs: dict[str, bytes] = field(default_factory=dict)
    patches: dict[str, Arrays] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        draft: Draft,
        photos: Sequence[BoxedPhoto],
        snapshot: Snapshot,
        advance: Callable[[int], None] = lambda _: None,
    ) -> "BoxLesson":
        """Compute all features. That is slow, so it happens before other writers are locked out."""
        check_photos(photos)
        self, spellings = cls(), dict[str, str]()
        for photo in photos:
            image, labels, boxes = photo.decode()
            scene = photo_id(open_image(image, shrink_large=True))
            self.sources.setdefault(scene, as_text(file_name(photo.image)))
            self.jpegs[scene] = large_jpeg(image)
            _check_count(len(draft.log.scenes().keys() | self.sources.keys()))
            if scene not in draft.manifest.patches or scene not in draft.log.scenes():  # it may have been a reference
                self.patches |= compute_patches([scene], self.jpegs.get, lambda: snapshot)
            if not labels:
                self.blank.add(scene)
            names = [spellings.setdefault(name_key(label), label) for label in labels[: len(photo.boxes)]]
            for name in dict.fromkeys(names):
                cutouts = [
                    Cutout(scene=scene, box=box) for one, box in zip(names, boxes.tolist(), strict=False) if one == name
                ]
                lesson = self.classes.setdefault(name, Lesson(adapter_of(draft, name, snapshot)))
                lesson.embed(draft, name, self._crops(image, cutouts, snapshot), snapshot)
            advance(1)
        return self

    def add_to(self, draft: Draft, imported: bool = False, restore: bool = False) -> dict[str, int]:
        """Return how many boxes each class gained. `imported` boxes yield to corrections, unless `restore` is set."""
        before = {logged.name: logged.cutouts for logged in draft.log.all_classes()}
        gained, offered, new = dict[str, int](), set(), dict[str, Cutout]()
        for name, lesson in self.classes.items():
            only = None
            if imported:
                admission = admit(draft.log, name, lesson.sources, restore=restore)
                admission.explain()
                name, only = admission.name, admission.photos
            held = draft.ids(name)
            lesson.add_to(draft, name, only, imported and not restore)
            added = draft.ids(name) - held
            gained[name] = gained.get(name, 0) + len(added)
            offered |= {(name_key(name), id_) for id_ in lesson.sources}
            new |= {id_: origin for id_ in added if isinstance(origin := lesson.origins[id_], Cutout)}
        for name, cutouts in before.items():
            others = {id_: one for id_, one in cutouts.items() if (name_key(name), id_) not in offered}
            if redrawn := _overlapped(others, list(new.values())):
                draft.remove(name, redrawn)
        for scene in {one.scene for one in new.values()} | self.blank.difference(draft.log.scenes()):
            draft.log.add_scene(scene, self.sources[scene], scene in self.blank)
        draft.add_patches({id_: self.patches[id_] for id_ in draft.log.scenes().keys() & self.patches.keys()})
        draft.keep_larger(self.jpegs)
        return gained

    def _crops(self, image: Image.Image, cutouts: list[Cutout], snapshot: Snapshot) -> Iterator[DecodedPhoto]:
        for cutout in cutouts:
            crop, id_ = image.crop(to_box(cutout.box, image.size)), id_of(cutout.scene, *cutout.box)
            pixels = to_pixels(crop, snapshot.preprocessing)
            yield DecodedPhoto(id_, id_, self.sources[cutout.scene], pixels, crop, cutout)


def _upright(boxes: np.ndarray, source: ImageLike) -> np.ndarray:
    """Turn boxes that were drawn by a tool that ignores EXIF rotation."""
    orientation = None
    with suppress(Exception), Image.open(source) as stored:  # type: ignore[arg-type]
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    if orientation not in (5, 6, 7, 8):
        raise EdgeCilError(f"the boxes of {describe(source)} were drawn before the photo was turned; draw them again")
    xs, ys = boxes[:, 1::2], boxes[:, ::2]
    xs, ys = 1 - xs[:, ::-1] if orientation in (6, 7) else xs, 1 - ys[:, ::-1] if orientation in (7, 8) else ys
    return np.stack([xs, ys], -1).reshape(-1, 4)


def _overlapped(old: dict[str, Cutout], new: list[Cutout]) -> list[str]:
    """Return the ids of the old boxes that were drawn again, perhaps under another name."""
    scenes = {scene: np.array([one.box for one in new if one.scene == scene]) for scene in {one.scene for one in new}}
    return [
        id_
        for id_, one in old.items()
        if one.scene in scenes and iou(np.array([one.box]), scenes[one.scene]).max() > REDRAWN
    ]


def _check_count(scenes: int) -> None:
    if scenes > MAX_SCENES:
        raise EdgeCilError(
            f"that makes {scenes:,} photos with boxes, and a model takes at most {MAX_SCENES}; "
            "a few varied ones of each class are enough"
        )
