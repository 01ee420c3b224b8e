"""Every change to a model's classes. Each is one revision, and none needs torch."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike, expand_folders
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.names import clean_name, name_key
from edge_cil_runtime.model.origins import Mark, View
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Roi
from edge_cil_runtime.teach import gallery
from edge_cil_runtime.teach.boxed import BoxedPhoto, BoxLesson, of_class
from edge_cil_runtime.teach.differences import differences, summarise
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.features import Lesson, adapter_of, features_of_kept, features_to_receive
from edge_cil_runtime.teach.grades import grades_of, refuse_mixed_grades, warn_of_regrading
from edge_cil_runtime.teach.inspected import detailed
from edge_cil_runtime.teach.intake import NamedImage, decode_photos
from edge_cil_runtime.teach.packing import merge_classes
from edge_cil_runtime.teach.packs import read_pack
from edge_cil_runtime.teach.parts import PartLesson
from edge_cil_runtime.teach.patches import complete_patches, complete_references, patches_for
from edge_cil_runtime.teach.reader import Reader, as_path
from edge_cil_runtime.teach.report import TeachReport, counted, judge

log = logging.getLogger("edge_cil")

FORMAT_1_UNDO = re.compile(r"return to revision \d+")  # it does not say which change the next undo takes back
SYNC = "sync with "  # how the description of a sync's change begins

Images = ImageLike | Iterable[ImageLike]


class Conflict(EdgeCilError):
    """Someone else has changed the model since the caller looked at it."""


class Editor(Reader):
    """Threads may share it. `open_snapshot` gives the newest revision with its engine, and is called only to embed."""

    def __init__(self, store: Store, open_snapshot: Callable[[], Snapshot] | None = None) -> None:
        super().__init__(store)
        self._open_snapshot = open_snapshot

    def teach(
        self,
        name: str,
        photos: Images | Sequence[ImageLike | NamedImage | BoxedPhoto],
        snapshot: Snapshot,
        dry_run: bool = False,
        keep_photos: bool | None = None,
        reject_rate: float | None = None,
        *,
        roi: Roi | None = None,
        view: View | None = None,
        marks: Mapping[Mark, bool | None] = {},
        defective: bool = False,
    ) -> TeachReport:
        """Add photos to a class. `Model.teach` describes the arguments."""
        name, images = clean_name(name), expand_folders(photos)  # type: ignore[arg-type]
        if not images:
            raise EdgeCilError(f"there are no photos to teach {name!r} from")
        draft = self.read()
        draft.configure(keep_photos, reject_rate)
        if snapshot.encoder.int8_id and not snapshot.encoder.bias:
            command = self.store.command("export")
            log.warning("this old int8 export favours taught classes over trained ones; to fix it, run: %s", command)
        # Embedding is the slow part, so it happens before other writers are locked out.
        lesson: Lesson | BoxLesson
        parts = PartLesson.of(draft, name, snapshot, marks, defective)
        if parts:
            refuse_mixed_grades(images)
        if boxed := [one for one in images if isinstance(one, BoxedPhoto)]:
            if roi is not None or len(boxed) < len(images):
                raise EdgeCilError("photos with boxes cannot be taught with a region, or together with plain photos")
            lesson = BoxLesson.of(draft, of_class(boxed, name), snapshot)
            offered = len(lesson.classes[name].sources)
        else:
            lesson, offered = Lesson(adapter_of(draft, name, snapshot)), len(images)
            decoded = decode_photos(
                images, snapshot.preprocessing, draft.manifest.format_1_preprocessing, roi, detailed if parts else None
            )
            decoded = parts.learn(decoded, lesson) if parts else decoded
            lesson.embed(draft, name, (replace(one, origin=view or one.origin) for one in decoded), snapshot)
        with self.write(snapshot.manifest.embedding_key, dry_run) as draft:
            draft.configure(keep_photos, reject_rate)
            held = draft.ids(name)
            lesson.add_to(draft) if isinstance(lesson, BoxLesson) else lesson.add_to(draft, name)
            for mark, on in marks.items():
                draft.mark(name, mark, on)
            if parts:
                grades = grades_of(draft, name)
                parts.add_to(draft, name, held)
                warn_of_regrading({id_: grades[id_] for id_ in held}, grades_of(draft, name))
            complete_references(draft, lambda: snapshot)
            entry, revision = draft.entry(name), draft.refit().revision
            findings = _judge_class(draft, entry.name) | (parts.judge(draft, entry.name) if parts else {})
            if draft.has_changes and not dry_run:
                revision = draft.commit(f"teach {entry.name}").revision
        added = len(draft.ids(name) - held)
        return TeachReport(entry.name, added, offered - added, entry.images, None if dry_run else revision, **findings)

    def teach_boxes(
        self,
        photos: Sequence[BoxedPhoto],
        keep_photos: bool | None = None,
        reject_rate: float | None = None,
        restore: bool = False,
        advance: Callable[[int], None] = lambda _: None,
    ) -> dict[str, int]:
        """Learn the boxes of all classes in some photos, as `train` does. The model then finds objects.

        Args:
            photos: The photos with their boxes.
            keep_photos, reject_rate: Change these settings of the model, as `configure` does.
            restore: Also learn the boxes and classes that were forgotten or moved.
            advance: It is called with 1 after each photo.

        Returns:
            How many boxes each class gained.

        Example:
            >>> model.teach_boxes([edge_cil.BoxedPhoto("tray.jpg", [("fig", (40, 62, 118, 131))])])
            {'fig': 1}
        """
        snapshot, draft = self.snapshot(), self.read()
        draft.configure(keep_photos, reject_rate)
        lesson = BoxLesson.of(draft, photos, snapshot, advance)
        with self.write(snapshot.manifest.embedding_key) as draft:
            draft.configure(keep_photos, reject_rate)
            gained = lesson.add_to(draft, imported=True, restore=restore)
            if draft.has_changes:
                draft.commit(f"train on {counted(sum(gained.values()), 'box', 'boxes')}")
        return gained

    def configure(self, keep_photos: bool | None = None, reject_rate: float | None = None) -> Manifest:
        """Change the model's settings.

        Args:
            keep_photos: Whether to keep the photos that it learns from now on.
            reject_rate: The fraction of known things that it may call unknown, and of good parts that it may reject.

        Returns:
            The current revision.

        Example:
            >>> model.configure(reject_rate=0.01).reject_rate
            0.01
        """
        with self.write(dry_run=keep_photos is None and reject_rate is None) as draft:
            draft.configure(keep_photos, reject_rate)
            return draft.commit("change the settings") if draft.has_changes else draft.manifest

    def rename(self, name: str, new_name: str) -> Manifest:
        """Give a class another name.

        Args:
            name: The class.
            new_name: A name that no other class has.

        Returns:
            The new revision.

        Example:
            >>> model.rename("kiwi", "Kiwi, gold").change
            'rename kiwi to Kiwi, gold'
        """
        with self.write() as draft:
            entry, new_name = draft.entry(name), clean_name(new_name)
            if draft.find(new_name) not in (None, entry):
                command = self.store.command("forget", entry.name, "--move-to", new_name)
                raise EdgeCilError(f"there is already a class {new_name!r}; to merge them, run: {command}")
            draft.rename(name, new_name)
            return draft.commit(f"rename {entry.name} to {new_name}")

    def forget(self, name: str, photos: Images | None = None, move_to: str | None = None) -> Manifest:
        """Remove a class or some of its photos, or move them to another class.

        Args:
            name: The class.
            photos: Only these photos, given as images, folders or ids.
            move_to: The class that gets the photos. It may be new.

        Returns:
            The new revision.

        Example:
            >>> model.forget("kiwi", "avocado.jpg", move_to="avocado")
        """
        if photos is None:
            return self.forget_ids(name, None, move_to)
        draft = self.read()
        name, held = draft.name_of(name), draft.logged_ids(name)
        ids = [id_ for one in expand_folders(photos) for id_ in gallery.identify(draft, one, name, held)]
        return self.forget_ids(name, ids, move_to)

    def forget_ids(self, name: str, ids: Collection[str] | None, move_to: str | None = None) -> Manifest:
        """Do what `forget` does, but never take a string for a path."""
        with self.write() as draft:
            name = what = draft.name_of(name)
            if ids is not None:
                if not ids:
                    raise EdgeCilError(f"no photo of {name!r} is given to forget")
                if missing := set(ids) - draft.logged_ids(name):
                    raise EdgeCilError(f"{min(missing)!r} is not one of the photos of {name!r}")
                what = f"{len(set(ids))} of {name}'s photos"
            if move_to is not None and name_key(move_to) == name_key(name):
                raise EdgeCilError(f"these photos are already in {name!r}")
            draft.remove(name, ids, move_to)
            complete_references(draft, self.snapshot)
            draft.refit(set_aside_damaged=True)  # otherwise two damaged classes would block each other's removal
            return draft.commit(f"forget {what}" if move_to is None else f"move {what} to {draft.name_of(move_to)}")

    def undo(self, to: int | None = None, expect: int | None = None) -> Manifest:
        """Take back the last change, or return to any revision in the history.

        Args:
            to: The revision to return to. This works even if the current one is damaged.
            expect: Refuse unless this is still the current revision, so that nobody else's change is undone.
                A sync is taken back only with this or `to`, because it holds other devices' changes.

        Returns:
            The new revision, whose `change` says what was taken back.

        Example:
            >>> report = model.teach("kiwi", "kiwis/")
            >>> model.undo(expect=report.revision).change
            'return to revision 7, taking back: teach kiwi'
        """
        if not all(isinstance(number, int | None) for number in (to, expect)):
            raise EdgeCilError(f"a revision is a whole number, not {to if expect is None else expect!r}")
        with self._locked():
            current = (to is not None and next(self.store.readable_manifests(), None)) or self.store.manifest()
            if expect not in (None, current.revision):
                raise Conflict(
                    f"nothing was undone: the current revision is {current.revision} ({current.change}), not {expect}"
                )
            kept = self.store.revisions()
            undo_steps = [number for number in current.past if number in kept]
            if to is None and not undo_steps:
                raise EdgeCilError("there is nothing to undo")
            undone = current.undoable or current.change
            if to is None and expect is None and undone.startswith(SYNC):
                command = self.store.command("undo", "--expect", current.revision)
                raise Conflict(
                    f"nothing was undone, because the last change came from another device ({undone}), and the next "
                    f"sync would take it back on every device; to do that, run: {command}"
                )
            earlier = self.store.revision(undo_steps[-1] if to is None else to)
            draft = Draft(self.store, current, self._cache)
            before = draft.log.all_classes()
            draft.restore(earlier)
            if to is not None:
                return draft.commit(
                    f"return to revision {to}: {summarise(differences(before, draft.log.all_classes()))}"
                )
            if FORMAT_1_UNDO.fullmatch(undone):
                undone = summarise(differences(draft.log.all_classes(), before))
            return draft.commit(f"return to revision {earlier.revision}, taking back: {undone}", like=earlier)

    def purge(self) -> Manifest:
        """Delete every earlier revision, and with them the photos, embeddings and names that were forgotten.

        It also deletes the frames that wait in the web page's review queue. In a model that does not keep photos,
        it deletes those that were kept earlier.

        Returns:
            The only revision that is left.

        Example:
            >>> model.forget("faces")
            >>> model.purge()
        """
        with self.write() as draft:
            self.store.keep_only({draft.manifest.revision})  # first, so that it makes room on a full disk
            draft.log.erase_old_names()
            draft.refit(set_aside_damaged=True)
            manifest = draft.commit("purge the history", like=draft.manifest.model_copy(update={"past": ()}))
            self.store.keep_only({manifest.revision})
            self.store.kept.keep_only(draft.log.photo_ids() if manifest.keep_photos else ())
            self.store.delete_review_queues()
            return manifest

    def merge(self, file: str | os.PathLike[str], restore: bool = False) -> dict[str, int]:
        """Add a pack's classes. What was forgotten, moved or renamed here stays so.

        Args:
            file: A file that `pack` wrote.
            restore: Also add the photos and classes that were forgotten or moved.

        Returns:
            How many photos each class gained.

        Example:
            >>> model.merge("week3.pack")
            {'kiwi': 5, 'mango': 0}
        """
        pack, draft = read_pack(as_path(file)), self.read()
        if pack.embedding_key != draft.manifest.embedding_key and pack.records.photo_ids() - pack.jpegs.keys():
            raise EdgeCilError(
                f"{file} was made by another network or preprocessing (on {pack.backbone}), so its embeddings mean "
                "nothing to this model; pack it with --with-photos, or teach those classes from their photos"
            )
        features = features_to_receive(pack, draft, pack.records.class_photo_ids(), self.snapshot)
        with self.write(draft.manifest.embedding_key) as draft:
            gained = merge_classes(draft, pack, features, restore)
            complete_patches(draft, pack.patches_for(draft.manifest), pack.jpegs.get, self.snapshot)
            if draft.has_changes:
                draft.commit(f"merge {counted(len(gained), 'class', 'classes')}")
        return gained

    def embed_again(self) -> Manifest:
        """Embed all kept photos again, on this engine. Other photos keep the embeddings that they have."""
        draft = self.read()
        if not (kept := draft.kept_ids()):
            raise EdgeCilError(f"{self.store.folder} keeps no photos to rebuild from")
        with self._embedded_again(draft, kept) as draft:
            return draft.commit(f"rebuild from {counted(len(kept), 'photo', 'photos')}")

    def update_embeddings(self) -> None:
        """Embed again the kept photos that another int8 export embedded."""
        draft = self.read()
        kept = draft.embeddings(draft.kept_ids())
        if kept.engines.any() and len(old := kept[~np.isin(kept.engines, [0, self.snapshot().encoder.int8_id])]):
            log.info("embedding %s again, for the new export", counted(len(old), "taught photo", "taught photos"))
            with self._embedded_again(draft, set(old.ids)) as draft:
                draft.commit("embed the taught photos on the new export", like=draft.manifest)

    def snapshot(self) -> Snapshot:
        if not self._open_snapshot:
            raise EdgeCilError(f"{self.store.folder} is open without an engine, so it cannot embed photos")
        return self._open_snapshot()

    @contextmanager
    def write(self, embedding_key: str | None = None, dry_run: bool = False) -> Iterator[Draft]:
        """Lock the model, and give a transaction. With `embedding_key`, the network must still be that one."""
        with nullcontext() if dry_run else self._locked():
            draft = self.read()
            if embedding_key not in (None, draft.manifest.embedding_key):
                raise Conflict(f"{self.store.folder} was changed to another network meanwhile; try again")
            yield draft

    @contextmanager
    def _embedded_again(self, draft: Draft, ids: set[str]) -> Iterator[Draft]:
        """Embed these kept photos, and then give a transaction that has their new embeddings."""
        snapshot = self.snapshot()
        classes = features_of_kept(draft, ids, snapshot)
        patches = patches_for(draft, ids & draft.log.patch_ids(), self.store.kept.read, lambda: snapshot)
        with self.write(snapshot.manifest.embedding_key) as draft:
            draft.add_patches(patches)
            for name, photos, adapter in classes:
                draft.replace_embeddings(name, photos, adapter if draft.find(name) else None)
            yield draft

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self.store.exists():
            self.store.manifest()  # raises the error now, before the lock would create the folder
        with self.store.locked():
            yield


def _judge_class(draft: Draft, name: str) -> dict[str, Any]:
    """Return the fields of a `TeachReport` that describe the class."""
    logged, ids = draft.log.find(name), draft.photos(draft.entry(name)).ids
    assert draft.fit and logged
    names = [entry.name for entry in draft.manifest.classes]
    holders = {draft.log.name_of(one.class_id or "") for id_ in ids for one in draft.log.records_of(id_).values()}
    photos = [(id_, logged.photos[id_].source) for id_ in ids]
    also_in = [other for other in names if other in holders and other != name]
    return {"also_in": also_in, **judge(draft.fit, names, names.index(name), photos, draft.background)}
