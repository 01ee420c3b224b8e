"""One sync: find the shards that differ, and send each side what it lacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.records import ClassRecord, PhotoRecord, Records, photo_hash, shard_of
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.peer import (
    MAX_MESSAGE_BYTES,
    MAX_SHARDS,
    FetchRequest,
    Inventory,
    InventoryRequest,
    Peer,
    State,
)
from edge_cil_runtime.teach.differences import ClassChange, differences
from edge_cil_runtime.teach.packs import Pack
from edge_cil_runtime.threads import batched

BATCH_BYTES = MAX_MESSAGE_BYTES // 2
LEAST_JPEG_COST = 32_000  # small photos count as this many bytes, which bounds the time to embed a batch
LEAST_EMBEDDING_COST = 2_000  # the same for embeddings, which bounds the ids in a request
MAX_RECORDS = 5_000_000  # that another device may send


@dataclass(frozen=True)
class Update:
    """What a sync changes on one side.

    Attributes:
        changes: The classes that change.
        embeddings: The number of embeddings that it is sent.
        photos: The number of kept photos that it is sent.
        unusable: The number of photos that it cannot learn, because they are from another backbone and were not kept.

    Example:
        >>> [str(change) for change in model.sync("other-shop").here.changes]
        ['kiwi: new, with 5 photos']
    """

    changes: list[ClassChange] = field(default_factory=list)
    embeddings: int = 0
    photos: int = 0
    unusable: int = 0


@dataclass(frozen=True)
class SyncReport:
    """What a sync changed or, in a dry run, would change.

    Attributes:
        here: The changes to this model.
        there: The changes to the other.

    Example:
        >>> model.sync("other-shop", dry_run=True).there.photos
        5
    """

    here: Update = Update()
    there: Update = Update()


@dataclass(frozen=True)
class _Side:
    peer: Peer
    state: State
    inventory: Inventory


@dataclass
class _Batch:
    classes: dict[str, ClassRecord] = field(default_factory=dict)
    photos: dict[str, PhotoRecord] = field(default_factory=dict)
    embeddings: list[str] = field(default_factory=list)
    jpegs: list[str] = field(default_factory=list)
    size: int = 0


def sync(local: LocalPeer, other: Peer, dry_run: bool = False) -> SyncReport:
    """Each batch is a valid revision, so a sync that is interrupted loses nothing, and the next one goes on."""
    ours, theirs = local.state(), other.state()
    _check_compatible(local.name, ours, other.name, theirs)
    shards = _differing(ours.shards, theirs.shards)
    if ours.keep_photos and theirs.keep_photos and (ours.room or theirs.room):
        shards |= _differing(ours.unkept, theirs.unkept)
    if not shards:
        return SyncReport()
    here, there = _Side(local, ours, _inventory(local, shards)), _Side(other, theirs, _inventory(other, shards))
    # Outside these shards the two logs are equal, so the local one supplies the rest of both.
    log = local.current().log
    common = log.shards({shard_of(key) for key in (*log.classes, *log.photos)} - shards).values()
    other_log = ChangeLog([*common, there.inventory.records])
    ours_before, theirs_before = log.all_classes(), other_log.all_classes()
    other_log.merge(here.inventory.records)
    merged = other_log.all_classes()
    updates = [
        replace(_send(source, target, dry_run), changes=differences(before, merged))
        for source, target, before in ((there, here, ours_before), (here, there, theirs_before))
    ]
    return SyncReport(*updates)


def _check_compatible(name: str, ours: State, other_name: str, theirs: State) -> None:
    if ours.embedding_key != theirs.embedding_key and not (ours.keep_photos and theirs.keep_photos):
        raise EdgeCilError(
            f"{name} (on {ours.backbone}) and {other_name} (on {theirs.backbone}) differ in network or preprocessing, "
            f"so they can sync only through photos, and {other_name if ours.keep_photos else name} keeps none"
        )


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> set[str]:
    return {name for name, _ in ours.items() ^ theirs.items()}


def _inventory(peer: Peer, shards: set[str]) -> Inventory:
    parts: list[Inventory] = []
    for names in batched(sorted(shards), MAX_SHARDS):
        parts.append(peer.inventory(InventoryRequest(shards=names)))
        if sum(len(part.records) for part in parts) > MAX_RECORDS:
            raise EdgeCilError(f"{peer.name} has more than the {MAX_RECORDS:,} records that a sync can take")
    return Inventory.model_construct(
        records=Records.union(part.records for part in parts),
        not_embedded=[id_ for part in parts for id_ in part.not_embedded],
        jpeg_bytes={id_: size for part in parts for id_, size in part.jpeg_bytes.items()},
        patch_bytes={id_: size for part in parts for id_, size in part.patch_bytes.items()},
    )


def _send(source: _Side, target: _Side, dry_run: bool) -> Update:
    records = source.inventory.records.newer_than(target.inventory.records)
    live = Records.union([target.inventory.records, records]).photo_ids()
    # A photo that was in the target keeps its embedding, even if it moves to another class.
    lacking = live - target.inventory.embedded()
    same_network = source.state.embedding_key == target.state.embedding_key
    embeddings = lacking & source.inventory.embedded() if same_network else set()
    jpegs: set[str] = set()
    if source.state.keep_photos and target.state.keep_photos:
        offered = live & source.inventory.jpeg_bytes.keys()
        to_keep = islice(sorted(offered - target.inventory.jpeg_bytes.keys()), min(target.state.room, len(offered)))
        jpegs = (offered & (lacking - embeddings)).union(to_keep)
    for number, batch in enumerate(() if dry_run else _batches(records, embeddings, jpegs, source)):
        pack = Pack(source.state.embedding_key, source.state.backbone)
        if batch.embeddings or batch.jpegs:
            pack = source.peer.fetch(FetchRequest(embeddings=batch.embeddings, jpegs=batch.jpegs))
            jpegs = jpegs - (set(batch.jpegs) - pack.jpegs.keys())  # a damaged photo is not sent
        pack = replace(pack, records=Records.of(batch.classes, batch.photos))
        target.peer.receive(pack, source.state.device, continued=number > 0)
    return Update([], len(embeddings), len(jpegs), len(lacking - embeddings - jpegs))


def _batches(records: Records, embeddings: set[str], jpegs: set[str], source: _Side) -> Iterator[_Batch]:
    """Split what is to be sent. All records of one photo travel together with its content."""
    keys = defaultdict(list)
    for key in records.photos:
        keys[key[:16]].append(key)
    ids = {photo_hash(id_): id_ for id_ in embeddings | jpegs}
    batch = _Batch(dict(records.classes), size=sum(len(one.to_json()) + 32 for one in records.classes.values()))
    for hashed in sorted(keys.keys() | ids.keys()):
        if batch.size >= BATCH_BYTES:
            yield batch
            batch = _Batch()
        for key in keys[hashed]:
            batch.photos[key] = records.photos[key]
            batch.size += len(records.photos[key].to_json()) + 32
        if (id_ := ids.get(hashed, "")) in embeddings:
            batch.embeddings.append(id_)
            batch.size += LEAST_EMBEDDING_COST + 4 * source.state.width + source.inventory.patch_bytes.get(id_, 0)
        if id_ in jpegs:
            batch.jpegs.append(id_)
            batch.size += max(LEAST_JPEG_COST, source.inventory.jpeg_bytes[id_])
    if batch.size:
        yield batch
