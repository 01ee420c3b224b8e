"""The manifest describes one revision of a model. It refers to arrays and to the change log by digest."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from edge_cil_runtime.settings import DEFAULT_REJECT_RATE, Method, Tuning

FORMAT = 2
SSF_ROWS = 13  # SSF has this many scale vectors in a block, and as many shift vectors

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]  # of a photo or a class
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


class Backbone(Record):
    name: str
    weights: Digest
    norms: Digest  # stored separately, so that an exported model runs without reading the weights
    width: int
    depth: int
    heads: int
    eps: float
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"]


class Network(Record):
    """Everything that an exported graph depends on."""

    backbone: Backbone
    preprocessing: Preprocessing
    tuning: Tuning
    rank: int
    blocks: int  # adapters sit in this many last blocks

    @property
    def adapter_shape(self) -> tuple[int, int, int]:
        """The shape of what a task trains: [blocks, rows, width]. Zeros leave the backbone unchanged."""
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
    pending: tuple[tuple[str, ...], ...] = ()  # the tasks that an interrupted training run has still to learn
    sources: tuple[str, ...] = ()  # the paths of the training data, for export to calibrate on
    format_1_preprocessing: Preprocessing | None = None  # needed to recognise the photos that format 1 stored

    @property
    def embedding_key(self) -> str:
        """A digest that is equal for two models exactly when their first passes give the same embeddings."""
        backbone = self.network.backbone
        parts = (backbone.weights, backbone.norms, self.network.preprocessing.digest(), self.first_adapter or "")
        return digest_of("".join(parts).encode())

    def blobs(self) -> set[str]:
        """Return the digests of the blobs that this revision needs."""
        backbone = self.network.backbone
        named = {backbone.weights, backbone.norms, self.background, self.first_adapter, self.head}
        named |= {entry.photos for entry in self.classes}
        named |= {blob for task in self.tasks for blob in (task.adapter, task.head)}
        return {blob for blob in named if blob}
