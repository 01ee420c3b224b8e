"""The four questions that a sync asks of each side, and their answers."""

from typing import Annotated, Protocol

from pydantic import Field

from edge_cil_runtime.model.manifest import Digest, Id, ShardName
from edge_cil_runtime.model.records import Records, Strict, Text
from edge_cil_runtime.teach.packs import Pack

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_SHARDS = 32  # in one request
MAX_IDS = 20_000  # in one request
# This message never repeats the address, which may hold a token.
BAD_ADDRESS = "the address to sync with must have the form http://HOST:PORT"

Ids = Annotated[list[Id], Field(max_length=MAX_IDS)]


class State(Strict):
    """A summary whose size does not grow with the model. Equal digests mean that a shard needs no sync."""

    format: int
    device: Text
    backbone: Text
    embedding_key: Digest
    width: int = Field(ge=1, le=2**16)
    keep_photos: bool
    room: int = Field(ge=0)  # how many more photos it can keep
    shards: dict[ShardName, Digest]  # of the records, and of which photos have no embedding
    unkept: dict[ShardName, Digest]  # of which photos have no JPEG


class InventoryRequest(Strict):
    shards: Annotated[list[ShardName], Field(max_length=MAX_SHARDS)]


class Inventory(Strict):
    """What a model has in some shards."""

    records: Records
    not_embedded: list[Id]  # the photos that lack their embedding or their patch features
    jpeg_bytes: dict[Id, Annotated[int, Field(ge=0)]]  # the size of each kept photo
    patch_bytes: dict[Id, Annotated[int, Field(ge=0)]] = Field(
        default_factory=dict
    )  # the size of each photo's patch features

    def embedded(self) -> set[str]:
        return self.records.photo_ids().difference(self.not_embedded)


class FetchRequest(Strict):
    embeddings: Ids
    jpegs: Ids


class Peer(Protocol):
    name: str

    def state(self) -> State: ...

    def inventory(self, request: InventoryRequest) -> Inventory: ...

    def fetch(self, request: FetchRequest) -> Pack: ...

    def receive(self, pack: Pack, sender: str, continued: bool) -> None:
        """Merge a pack as one revision. `continued` makes it one undo step with the pack before it."""
