"""A model folder as one side of a sync. The server answers other devices with this too."""

from collections import defaultdict
from collections.abc import Iterable

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_KEPT_PHOTOS
from edge_cil_runtime.model.manifest import FORMAT, digest_of
from edge_cil_runtime.model.records import Records, as_text, photo_hash, shard_of
from edge_cil_runtime.sync.peer import BAD_ADDRESS, MAX_MESSAGE_BYTES, FetchRequest, Inventory, InventoryRequest, State
from edge_cil_runtime.teach.differences import differences, summarise
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.features import features_to_receive
from edge_cil_runtime.teach.packs import Pack
from edge_cil_runtime.teach.patches import complete_patches


class LocalPeer:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.store, self.name = editor, editor.store, str(editor.store.folder)
        if "#token=" in self.name and not self.store.exists():  # the usual error would print the token
            raise EdgeCilError(BAD_ADDRESS)
        self._state: tuple[object, State] | None = None  # an idle hub is asked for it again and again
        self._current: tuple[object, Draft] | None = None

    def checked(self) -> "LocalPeer":
        """Read every kept photo, so that the sync replaces the damaged ones. This is too slow to do unasked."""
        draft = self.current()
        for id_ in draft.log.photo_ids():
            draft.lacks(id_)
        return self

    def current(self) -> Draft:
        """Return the current revision, for reading only. It is kept, because indexing a large change log is slow."""
        stamp, cached = self.store.stamp(), self._current
        if cached is None or cached[0] != stamp:
            cached = self._current = stamp, self.editor.read()
        return cached[1]

    def state(self) -> State:
        stamp, cached = (self.store.stamp(), self.store.kept.damaged), self._state
        if cached is None or cached[0] != stamp:
            cached = self._state = stamp, self._read_state()
        return cached[1]

    def inventory(self, request: InventoryRequest) -> Inventory:
        draft = self.current()
        records = Records.union(draft.log.shards(request.shards).values())
        ids = records.photo_ids()
        paths = {id_: self.store.kept.path(id_) for id_ in ids - self.store.kept.damaged if draft.manifest.keep_photos}
        sizes = {id_: path.stat().st_size for id_, path in paths.items() if path.exists()}
        patches = {id_: self.store.size_of(digest) for id_, digest in draft.manifest.patches.items() if id_ in ids}
        return Inventory.model_construct(
            records=records, not_embedded=sorted(ids & draft.incomplete_ids()), jpeg_bytes=sizes, patch_bytes=patches
        )

    def fetch(self, request: FetchRequest) -> Pack:
        draft = self.current()
        # The history may still hold a forgotten photo, which must not leave.
        allowed = draft.log.photo_ids().intersection(request.jpegs if draft.manifest.keep_photos else ())
        paths = map(self.store.kept.path, allowed)
        patches = (draft.manifest.patches[id_] for id_ in draft.manifest.patches.keys() & request.embeddings)
        size = sum(path.stat().st_size for path in paths if path.exists()) + sum(map(self.store.size_of, patches))
        if size > MAX_MESSAGE_BYTES:
            raise EdgeCilError(f"ask for at most {MAX_MESSAGE_BYTES // 2**20} MiB of photos at a time")
        jpegs = {id_: jpeg for id_ in sorted(allowed) if (jpeg := self.store.kept.read(id_))}
        return Pack.of(
            draft.manifest, Records(), draft.embeddings(request.embeddings), jpegs, draft.patches(request.embeddings)
        )

    def receive(self, pack: Pack, sender: str, continued: bool) -> None:
        draft = self.current()
        # Embedding may be slow, so it happens before other writers are locked out.
        in_classes = draft.log.records().class_photo_ids() | pack.records.class_photo_ids()
        features = features_to_receive(pack, draft, in_classes & {*pack.photos.ids, *pack.jpegs}, self.editor.snapshot)
        with self.editor.write(draft.manifest.embedding_key) as draft:
            current, before = draft.manifest, draft.log.all_classes()
            draft.receive(pack.records, features)
            complete_patches(draft, pack.patches_for(draft.manifest), pack.jpegs.get, self.editor.snapshot)
            draft.keep(filter(draft.lacks, draft.log.photo_ids() & pack.jpegs.keys()), pack.jpegs.get)
            if draft.has_changes:
                changes, change = differences(before, draft.log.all_classes()), f"sync with {sender}"
                # A revision that changes no class is not an undo step of its own. Photos that this model cannot learn
                # count as a change, or undoing the step before would remove them from every device.
                changes_a_class = bool(changes) or draft.has_new_classes
                joins_last_step = not changes_a_class or (continued and current.undoable.startswith(change))
                draft.commit(f"{change}: {summarise(changes)}", like=current if joins_last_step else None)

    def _read_state(self) -> State:
        draft = self.current()
        manifest, live, kept = draft.manifest, draft.log.photo_ids(), draft.kept_ids() - self.store.kept.damaged
        gaps = _digests_by_shard(live & draft.incomplete_ids())
        return State(
            format=FORMAT,
            device=self.store.device,
            backbone=as_text(manifest.network.backbone.name),
            embedding_key=manifest.embedding_key,
            width=manifest.network.embedding_width,
            keep_photos=manifest.keep_photos,
            room=max(0, MAX_KEPT_PHOTOS - len(kept)),
            shards={
                name: digest_of((one + gaps.get(name, "")).encode()) for name, one in draft.shard_digests().items()
            },
            unkept=_digests_by_shard(live - kept) if manifest.keep_photos else {},
        )


def _digests_by_shard(ids: Iterable[str]) -> dict[str, str]:
    shards = defaultdict(list)
    for id_ in sorted(ids):
        shards[shard_of(photo_hash(id_))].append(id_)
    return {name: digest_of("".join(members).encode()) for name, members in shards.items()}
