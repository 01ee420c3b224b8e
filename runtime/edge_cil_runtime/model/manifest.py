"""What one revision of a model consists of. Arrays live in blobs, which the manifest names by digest."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints

from edge_cil_runtime.settings import Method, Tuning

FORMAT = 1
SSF_ROWS = 13  # of scales in a block, and as many of shifts

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def digest(self) -> str:
        return digest_of(self.model_dump_json().encode())


class Preprocessing(Record):
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop: float | None = None  # the share of the short side that a centre crop keeps; None shows the whole frame


class Backbone(Record):
    name: str
    weights: Digest
    norms: Digest  # apart from the weights, so that an exported model runs without reading those
    width: int
    depth: int
    heads: int
    eps: float
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"]


class Network(Record):
    """All that an exported graph depends on. It is fixed when a model is created."""

    backbone: Backbone
    preprocessing: Preprocessing
    tuning: Tuning
    rank: int
    blocks: int  # adapters sit in this many last blocks

    @property
    def adapter_shape(self) -> tuple[int, int, int]:
        """What a task trains, as [blocks, rows, width]. In every form, zeros leave the backbone as it is."""
        rows = {
            "adapter": 2 * self.rank + 2,  # the down weight, the up weight, the up bias, the down bias padded to a row
            "vpt": self.rank,  # prompt tokens
            "ssf": 2 * SSF_ROWS,
        }
        return self.blocks, rows[self.tuning], self.backbone.width


class ClassEntry(Record):
    name: str
    photos: Digest
    images: int
    adapter: Digest | None = None  # of the task that has seen this class


class Task(Record):
    adapter: Digest
    head: Digest
    fitted_on: Digest  # its classes' photos when the head was fitted
    helps: bool  # whether it beats the first pass on them; the cascade visits no other


class Manifest(Record):
    format: int = FORMAT
    revision: int = 0
    past: tuple[int, ...] = ()  # the revisions that undo walks back through, oldest first
    change: str = ""
    network: Network
    method: Method
    background: Digest  # embeddings of pictures that show nothing
    first_adapter: Digest | None = None  # the adapter of the first pass, for methods that have one
    classes: tuple[ClassEntry, ...] = ()  # sorted by name, so that the order of teaching leaves no trace
    tasks: tuple[Task, ...] = ()
    head: Digest | None = None
    pending: tuple[tuple[str, ...], ...] = ()  # the tasks that a stopped training run had yet to learn
    sources: tuple[str, ...] = ()  # where the training images lay, for export to calibrate on

    @property
    def embedding_key(self) -> str:
        """Equal for two models exactly when their first passes give the same embeddings."""
        backbone = self.network.backbone
        parts = (backbone.weights, backbone.norms, self.network.preprocessing.digest(), self.first_adapter or "")
        return digest_of("".join(parts).encode())

    def blobs(self) -> set[str]:
        backbone = self.network.backbone
        named = {backbone.weights, backbone.norms, self.background, self.first_adapter, self.head}
        named |= {entry.photos for entry in self.classes}
        named |= {blob for task in self.tasks for blob in (task.adapter, task.head)}
        return {blob for blob in named if blob}
