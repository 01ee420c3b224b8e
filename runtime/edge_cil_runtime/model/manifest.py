"""The manifest describes one revision of a model. It refers to arrays and to the change log by digest."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from edge_cil_runtime.model.origins import Id, Mark, View
from edge_cil_runtime.settings import DEFAULT_REJECT_RATE, Method, Tuning

FORMAT = 2
SSF_ROWS = 13  # SSF has this many scale vectors in a block, and as many shift vectors

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
ShardName = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{2}$")]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def id_of(*parts: object) -> str:
    """Return a one-way hash of some values, as 16 hex digits."""
    return digest_of("\n".join(map(str, parts)).encode())[:16]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def digest(self) -> str:
        return digest_of(self.model_dump_json().encode())


class Preprocessing(Record):
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop: float | None = None  # the fraction of the short side that a centre crop keeps; None uses the whole frame


def optional(default: Any) -> Any:
    """A field that is not written while it has its default, so that the digests of stored networks stay the same."""
    return Field(default, exclude_if=lambda value: value == default)


class TimmModel(Record):
    """How to build a backbone from timm's definition."""

    architecture: str
    arguments: dict[str, Any] = {}
    norm_widths: tuple[int, ...] = ()  # the length of each row of `norms`; only a ConvNeXt has them
    patch_level: int | None = None  # for the others: which of timm's intermediate maps gives the patch features
    patch_width: int

    def __hash__(self) -> int:
        return hash(self.digest())


class Backbone(Record):
    name: str
    weights: Digest
    norms: Digest  # stored separately, so that an exported model runs without reading the weights
    width: int
    depth: int
    heads: int = 0  # this and the next two describe a ViT with a class token
    eps: float = 0.0
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"] = "gelu"
    timm: TimmModel | None = optional(None)  # this describes any other backbone

    @property
    def norm_widths(self) -> tuple[int, ...]:
        """The length of each LayerNorm's scale, and of its bias, in the order of use."""
        return self.timm.norm_widths if self.timm else (self.width,) * (4 * self.depth + 2)

    @property
    def is_tunable(self) -> bool:
        """Whether it takes adapters and LayerNorm values."""
        return bool(self.norm_widths)

    @property
    def limitation(self) -> str:
        """What to tell the user of a backbone that is not tunable."""
        return f"{self.name} has no adapters and no LayerNorm step, which need a ConvNeXt or a ViT with a class token"


class Network(Record):
    """Everything that an exported graph depends on."""

    backbone: Backbone
    preprocessing: Preprocessing
    tuning: Tuning
    rank: int
    blocks: int  # adapters sit in this many last blocks
    patch_blocks: tuple[int, ...] = optional(())  # see `patch_depths`
    mean_patch: float = optional(0)  # the weight of the mean patch feature in the embedding; 0 leaves it out
    # A ConvNeXt pools with Gaussian weights of this deviation, as a fraction of the side. 0 means a plain mean.
    pooling_spread: float = optional(0)

    @property
    def patch_depths(self) -> tuple[int, ...]:
        """The blocks that give the patch features, counted from 1."""
        return self.patch_blocks or (max(1, 2 * self.backbone.depth // 3),)

    @property
    def patch_width(self) -> int:
        return self.backbone.timm.patch_width if self.backbone.timm else len(self.patch_depths) * self.backbone.width

    @property
    def embedding_width(self) -> int:
        return self.backbone.width + (self.patch_width if self.mean_patch else 0)

    @property
    def embedding_parts(self) -> tuple[str, ...]:
        """All that the frozen backbone's embeddings depend on."""
        backbone, middle = self.backbone, f"{self.mean_patch:g} {self.patch_depths}" if self.mean_patch else ""
        pooling = f" {self.pooling_spread:g}" if self.pooling_spread else ""
        return backbone.weights, backbone.norms, self.preprocessing.digest(), middle + pooling

    @property
    def norms_shape(self) -> tuple[int, int]:
        """Each row is padded to the backbone's width. A backbone that is not tunable ignores its one row."""
        return len(self.backbone.norm_widths) or 1, self.backbone.width

    @property
    def adapter_shape(self) -> tuple[int, int, int]:
        """The shape of what a task trains: [blocks, rows, width]. Zeros leave the backbone unchanged."""
        if not self.blocks:
            return 1, 1, 1  # it is ignored, but every graph has the same inputs
        rows = {
            "adapter": 2 * self.rank + 2,  # the down weight, the up weight, the up bias, the down bias padded to a row
            "vpt": self.rank,  # prompt tokens
            "ssf": 2 * SSF_ROWS,
        }
        return self.blocks, rows[self.tuning], self.backbone.width


class ClassEntry(Record):
    """A class as the model answers with it."""

    id: Id
    name: str
    photos: Digest  # the blob with the embeddings of its photos
    images: int
    adapter: Digest | None = None  # the adapter of the task that was trained on this class
    marks: tuple[Mark, ...] = optional(())
    views: tuple[View, ...] = optional(())  # the regions and zones in which it was taught

    @model_validator(mode="before")
    @classmethod
    def _give_format_1_an_id(cls, fields: Any) -> Any:
        """Derive the id from the name, so that two copies of an old model agree on it."""
        return fields if "id" in fields else {**fields, "id": id_of(fields["name"].casefold(), 0)}


class Task(Record):
    adapter: Digest
    head: Digest
    fitted_on: Digest  # a digest of its classes' embeddings, to notice when the head is out of date
    helps: bool  # the cascade runs only adapters that beat the first pass on their own classes


class Fitted(Record):
    """A head that works on patch features."""

    blob: Digest
    fitted_on: Digest  # a digest of all that it depends on, to notice when it is out of date


class Manifest(Record):
    format: int = FORMAT
    revision: int = 0
    change: str = ""  # what this revision did
    device: str = ""  # where it was made
    time: str = ""
    past: tuple[int, ...] = ()  # the revisions that undo steps back through, oldest first
    undoable: str = ""  # the change that the next undo takes back
    network: Network
    method: Method
    keep_photos: bool = False
    reject_rate: float = DEFAULT_REJECT_RATE
    log: dict[ShardName, Digest] = {}  # the files of the change log
    background: Digest  # embeddings of blank and noisy pictures
    first_adapter: Digest | None = None  # the adapter of the first pass, for methods that have one
    classes: tuple[ClassEntry, ...] = ()  # sorted by name, so that the order of teaching makes no difference
    damaged: tuple[ClassEntry, ...] = ()  # classes that are set aside because their embeddings cannot be read
    tasks: tuple[Task, ...] = ()
    head: Digest | None = None
    patches: dict[Id, Digest] = optional({})  # the patch features of the photos that need them
    fitted: dict[str, Fitted] = optional({})  # by name
    pending: tuple[tuple[str, ...], ...] = ()  # the tasks that an interrupted training run has still to learn
    sources: tuple[str, ...] = ()  # the paths of the training data, for export to calibrate on
    format_1_preprocessing: Preprocessing | None = None  # needed to recognise the photos that format 1 stored

    @property
    def embedding_key(self) -> str:
        """A digest that is equal for two models exactly when their first passes give the same embeddings."""
        return digest_of("".join((*self.network.embedding_parts, self.first_adapter or "")).encode())

    @property
    def patch_key(self) -> str:
        """The same for patch features."""
        return digest_of(f"{self.embedding_key} {self.network.patch_depths}".encode())

    def blobs(self) -> set[str]:
        """Return the digests of the blobs that this revision needs."""
        backbone = self.network.backbone
        named = {backbone.weights, backbone.norms, self.background, self.first_adapter, self.head}
        named |= {entry.photos for entry in self.classes}
        named |= {blob for task in self.tasks for blob in (task.adapter, task.head)}
        named |= {*self.patches.values(), *(one.blob for one in self.fitted.values())}
        return {blob for blob in named if blob}
