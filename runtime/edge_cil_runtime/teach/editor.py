"""Every change to a model's classes. Each is one revision, and none needs torch."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edge_cil_runtime.classify.looks import look_of
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike, describe, expand_folders
from edge_cil_runtime.model.manifest import Manifest, Preprocessing
from edge_cil_runtime.model.names import clean_name, name_key
from edge_cil_runtime.model.photos import Photos, photo_id
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.packs import read_pack, write_pack
from edge_cil_runtime.teach.report import TeachReport, counted, judge
from edge_cil_runtime.threads import ordered_map

Images = ImageLike | Iterable[ImageLike]


class Editor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: dict[str, Photos] = {}
        self._mutex = threading.RLock()  # guards `_known`

    def classes(self, photos: bool = False) -> list[dict[str, Any]]:
        """Each class's name, image count and task (None without an adapter), and on request its photos' ids."""
        with self._reading() as draft:
            tasks: dict[str | None, int] = {task.adapter: n for n, task in enumerate(draft.manifest.tasks, 1)}
            return [
                {"name": entry.name, "images": entry.images, "task": tasks.get(entry.adapter)}
                | ({"photos": draft.photos(entry).ids} if photos else {})
                for entry in draft.manifest.classes
            ]

    def teach(self, name: str, photos: Images, snapshot: Snapshot, dry_run: bool = False) -> TeachReport:
        classifier = snapshot.classifier
        name, sources = clean_name(name), expand_folders(photos)
        if not sources:
            raise EdgeCilError(f"there are no photos to teach {name!r} from")
        with self._reading() as draft:
            entry, held = draft.find(name), draft.ids(name)
        adapter = entry.adapter if entry and entry.adapter in classifier.adapters else None
        adapters = [classifier.first_adapter, *([classifier.adapters[adapter]] if adapter else [])]
        offered: set[str] = set()
        embedded: dict[str, np.ndarray] = {}
        looks = []
        # Embedding is the slow part, so other writers are not kept out meanwhile.
        for pixels in read_photos(sources, classifier.manifest.network.preprocessing):
            offered.add(id_ := photo_id(pixels))
            if id_ not in held and id_ not in embedded:
                embedded[id_] = np.concatenate([snapshot.embed([pixels], one) for one in adapters])
                looks.append(look_of(pixels))
        with self._reading() if dry_run else self._writing() as draft:
            entry, held = draft.find(name), draft.ids(name)
            if (
                draft.manifest.embedding_key != classifier.manifest.embedding_key
                or offered - held - embedded.keys()
                or (adapter and not entry)
            ):
                raise EdgeCilError(f"{self.store.folder} was changed meanwhile; teach {name!r} again")
            if embedded:
                draft.add(name, Photos.of(list(embedded), looks, *np.stack(list(embedded.values()), axis=1)), adapter)
            entry, manifest = draft.entry(name), draft.refit()
            assert draft.fit is not None
            names, added = [one.name for one in manifest.classes], entry.images - len(held)
            background = draft.read(manifest.background)["embeddings"]
            described = [(id_, "") for id_ in draft.photos(entry).ids]
            judgement: dict[str, Any] = judge(draft.fit, names, names.index(entry.name), described, background)
            also_in = [other for other in _holders(draft, draft.photos(entry)) if other != entry.name]
            if added and not dry_run:
                manifest = draft.commit(f"teach {entry.name}")
        revision = None if dry_run else manifest.revision
        return TeachReport(entry.name, added, len(sources) - added, entry.images, revision, also_in, **judgement)

    def rename(self, name: str, new_name: str) -> Manifest:
        with self._writing() as draft:
            entry, new_name = draft.entry(name), clean_name(new_name)
            if draft.find(new_name) not in (None, entry):
                raise EdgeCilError(f"there is already a class {new_name!r}; to join them, forget --move-to it")
            draft.remove(name)
            draft.add(new_name, draft.photos(entry), entry.adapter)
            return draft.commit(f"rename {entry.name} to {new_name}")

    def forget(self, name: str, photos: Images | None = None, move_to: str | None = None) -> Manifest:
        """Remove a class, or some of its photos (images, folders or ids). `move_to` gives them to another class."""
        with self._writing() as draft:
            entry = draft.entry(name)
            gone = None
            if photos is not None:
                held = draft.photos(entry)
                ids = [_identify(photo, entry.name, held, draft.manifest) for photo in expand_folders(photos)]
                if not ids:
                    raise EdgeCilError(f"no photo of {entry.name!r} is given to forget")
                chosen = np.isin(held.ids, ids)
                draft.replace(entry.name, held[~chosen], entry.adapter)
                gone = held[chosen]
            else:
                draft.remove(name)
            what = entry.name if gone is None else f"{len(gone)} of {entry.name}'s photos"
            if move_to is None:
                return draft.commit(f"forget {what}")
            if name_key(move_to) == name_key(entry.name):
                raise EdgeCilError(f"these photos are already in {entry.name!r}")
            draft.add(move_to, (draft.photos(entry) if gone is None else gone).without_adapter())
            return draft.commit(f"move {what} to {draft.entry(move_to).name}")

    def undo(self, to: int | None = None) -> Manifest:
        """Take back the last change, or return to any revision in the history, even when the current is damaged."""
        with self._locked():
            if to is not None:
                return self.store.commit(self.store.revision(to), f"return to revision {to}")
            kept = self.store.revisions()
            trail = [number for number in self.store.manifest().past if number in kept]
            if not trail:
                raise EdgeCilError("there is nothing to undo")
            to = trail.pop()
            return self.store.commit(self.store.revision(to), f"return to revision {to}", past=tuple(trail))

    def history(self) -> list[dict[str, Any]]:
        return self.store.changes()

    def purge(self) -> Manifest:
        """Delete every earlier revision, and with them all that was forgotten."""
        with self._writing() as draft:
            self.store.keep_only({draft.manifest.revision})  # first, so that it makes room on a full disk
            manifest = self.store.commit(draft.manifest, "purge the history", past=())
            self.store.keep_only({manifest.revision})
            return manifest

    def pack(self, file: str | os.PathLike[str], names: Sequence[str] = ()) -> list[str]:
        """Write these classes, or all, to one file."""
        names = [names] if isinstance(names, str) else names
        with self._reading() as draft:
            entries = [draft.entry(name) for name in names] or draft.manifest.classes
            classes = {entry.name: draft.photos(entry) for entry in entries}
            write_pack(Path(file), draft.manifest, classes)
            return list(classes)

    def merge(self, file: str | os.PathLike[str]) -> dict[str, int]:
        """Add a pack's classes. Returns how many photos each gained."""
        with self._writing() as draft:
            gained = {}
            for name, photos in read_pack(Path(file), draft.manifest).items():
                before = len(draft.ids(name))
                draft.add(name, photos)
                gained[draft.entry(name).name] = draft.entry(name).images - before
            if any(gained.values()):
                draft.commit(f"merge {counted(len(gained), 'class', 'classes')}")
            return gained

    @contextmanager
    def _reading(self) -> Iterator[Draft]:
        with self._mutex:
            yield Draft(self.store, self.store.manifest(), self._known)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self.store.exists():
            self.store.manifest()  # says so, before the lock would create the folder
        with self.store.locked():
            yield

    @contextmanager
    def _writing(self) -> Iterator[Draft]:
        with self._locked(), self._reading() as draft:
            yield draft


def read_photos(sources: Iterable[ImageLike], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Their pixels, up to the first that cannot be read. Then it names all that cannot."""

    def read(source: ImageLike) -> np.ndarray | str:
        try:
            return load_pixels(source, preprocessing)
        except EdgeCilError as error:
            return str(error)

    errors = []
    for result in ordered_map(read, sources, 1, 2):
        if isinstance(result, str):
            errors.append(result)
        elif not errors:
            yield result
    if errors:
        raise EdgeCilError("\n".join(errors))


def _holders(draft: Draft, photos: Photos) -> list[str]:
    """The classes that hold any of these photos."""
    keys = set(photos.keys.tolist())
    return [entry.name for entry in draft.manifest.classes if not keys.isdisjoint(draft.photos(entry).keys.tolist())]


def _identify(photo: ImageLike, name: str, held: Photos, manifest: Manifest) -> str:
    if isinstance(photo, str) and photo in held.ids:
        return photo
    if (id_ := photo_id(load_pixels(photo, manifest.network.preprocessing))) not in held.ids:
        raise EdgeCilError(f"{describe(photo)} is not one of the photos of {name!r}")
    return id_
