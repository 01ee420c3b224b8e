"""The records of the change log. They also arrive from other devices, so every field is validated and bounded."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Id, id_of
from edge_cil_runtime.model.names import clean_name
from edge_cil_runtime.model.origins import MAX_TEXT, Mark, Origin, Text

MAX_CLOCK = 2**62
MAX_FORMER_NAMES = 100


def check_name(name: str) -> str:
    try:
        if clean_name(name) != name:
            raise ValueError(f"class name {name[:20]!r} is not normalised")
    except EdgeCilError as error:
        raise ValueError(str(error)) from error
    return name


Name = Annotated[str, AfterValidator(check_name)]
PhotoKey = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{24}$")]
NameHashes = Annotated[tuple[Id, ...], Field(max_length=MAX_FORMER_NAMES)]


def as_text(text: str) -> str:
    """Make a file name or a host name fit a `Text` field."""
    return "".join(character if character.isprintable() else "?" for character in text[-MAX_TEXT:])


def name_hash(name: str) -> str:
    """The log remembers old names only as hashes, so that a purge leaves no readable name behind."""
    return id_of("name", name.casefold())


def photo_hash(photo: str) -> str:
    """Return the start of the key of each of this photo's records."""
    return id_of("photo", photo)


def photo_key(photo: str, name: str, attempt: int = 0) -> str:
    """Two devices that teach the same photo under the same name choose the same key."""
    return photo_hash(photo) + id_of(photo, name.casefold(), attempt)[:8]


def scene_key(scene: str) -> str:
    return photo_key(scene, "")


def shard_of(key: str) -> str:
    return key[:2]


class Strict(BaseModel):
    """An immutable value that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


class Change(Strict):
    """The latest value of one key. Of two values for a key, every device chooses the same one."""

    clock: int = Field(default=0, ge=0, le=MAX_CLOCK)  # in ms; 0 for an import, so that any correction overrides it
    device: Text = ""
    amended: int = Field(default=0, ge=0, le=MAX_CLOCK)  # counts rewrites that must not override anyone else's change

    def supersedes(self, other: "Change | None") -> bool:
        return other is None or (self != other and self._rank() > other._rank())

    def value(self) -> dict[str, Any]:
        """Return the fields that say what was changed, without those that say when and where."""
        return self.model_dump(exclude=set(Change.model_fields))

    def _rank(self) -> tuple[int, str, int, str]:
        return self.clock, self.device, self.amended, json.dumps(self.value(), sort_keys=True)


class ClassRecord(Change):
    name: Name | None = None  # None once the class is gone
    former_names: NameHashes = ()
    forgotten: bool = False  # true if someone removed it as a whole


class PhotoRecord(Change):
    """Says that a photo belongs to a class. With no `photo`, it is a tombstone, which says that it was removed.

    With a photo but no class, it says that the photo is a scene. Each of a scene's boxes is a photo of its own.
    """

    photo: Id | None = None
    class_id: Id | None = None
    label: Name | None = None  # names the class if another device has removed the class's own name meanwhile
    source: Text = ""  # the file's name, or the camera's
    added: Text = ""  # ISO 8601
    removed_from: NameHashes = ()  # the classes that someone took this photo out of
    origin: Origin | None = None
    blank: bool = False  # a scene that was taught with no boxes, to show the background
    defective: bool = False  # a known defect of an inspected class, whose other photos are good parts
    # A class has every mark that one of its photos has. So a mark and a rename on two devices both hold.
    marks: Annotated[tuple[Mark, ...], Field(max_length=len(get_args(Mark)))] = ()

    @model_validator(mode="after")
    def _check_complete(self) -> "PhotoRecord":
        if (self.class_id is None) != (self.label is None) or (self.class_id and not self.photo):
            raise ValueError("a photo's record needs a photo, a class and a label, or none of them")
        if self.origin and not self.class_id:
            raise ValueError("only a class's photo has an origin")
        return self


AnyChange = TypeVar("AnyChange", ClassRecord, PhotoRecord)


class Records(Strict):
    """Any part of a change log."""

    classes: dict[Id, ClassRecord] = {}
    photos: dict[PhotoKey, PhotoRecord] = {}

    @model_validator(mode="after")
    def _check_keys(self) -> "Records":
        if any(record.photo and not key.startswith(photo_hash(record.photo)) for key, record in self.photos.items()):
            raise ValueError("a photo's record is filed under another photo's key")
        return self

    @classmethod
    def of(cls, classes: dict[str, ClassRecord], photos: dict[str, PhotoRecord]) -> "Records":
        """Collect records that are already validated. They are sorted, so that equal content gives equal files."""
        return cls.model_construct(classes=dict(sorted(classes.items())), photos=dict(sorted(photos.items())))

    @classmethod
    def union(cls, parts: Iterable["Records"]) -> "Records":
        """Combine sets of records. For a key that is in several, the last set wins."""
        classes: dict[str, ClassRecord] = {}
        photos: dict[str, PhotoRecord] = {}
        for part in parts:
            classes |= part.classes
            photos |= part.photos
        return cls.of(classes, photos)

    def newer_than(self, other: "Records") -> "Records":
        """Return the records that would change `other`."""
        return Records.of(_newer(self.classes, other.classes), _newer(self.photos, other.photos))

    def photo_ids(self) -> set[str]:
        return {record.photo for record in self.photos.values() if record.photo}

    def class_photo_ids(self) -> set[str]:
        """Return the photos that need an embedding, which a scene does not."""
        return {record.photo for record in self.photos.values() if record.photo and record.class_id}

    def __len__(self) -> int:
        return len(self.classes) + len(self.photos)


def _newer(records: dict[str, AnyChange], others: dict[str, AnyChange]) -> dict[str, AnyChange]:
    return {key: record for key, record in records.items() if record.supersedes(others.get(key))}
