"""Listing a model's classes, photos and history, and copying them out. Nothing here changes the model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach import gallery
from edge_cil_runtime.teach.draft import Cache, Draft, forget_unused
from edge_cil_runtime.teach.packing import pack_classes
from edge_cil_runtime.teach.packs import write_pack


class Reader:
    """Threads may share it. Each call reads the current revision."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._cache: Cache = {}
        self._suspects: tuple[Manifest | None, gallery.Suspects] = (None, {})

    def classes(self, photos: bool = False) -> list[dict[str, Any]]:
        """List the classes.

        Args:
            photos: Also give the ids of each class's photos.

        Returns:
            Each class's `name`, its number of `images`, and its `task`, which is None without an adapter. Where they
            apply, it also has `empty`, the `regions` that it was taught in, and how many of its images are `boxes`.

        Example:
            >>> model.classes()
            [{'name': 'kiwi', 'images': 5, 'task': None}]
        """
        draft = self.read()
        tasks: dict[str | None, int] = {task.adapter: n for n, task in enumerate(draft.manifest.tasks, 1)}
        return [
            {"name": entry.name, "images": entry.images, "task": tasks.get(entry.adapter)}
            | gallery.optional_fields(draft, entry)
            | ({"photos": draft.photos(entry).ids} if photos else {})
            for entry in draft.entries()
        ]

    def photos(self, name: str | None = None, kept_only: bool = True) -> list[dict[str, Any]]:
        """List the kept photos, with those that are probably in the wrong class first.

        Args:
            name: List only this class's photos.
            kept_only: False also lists the photos that the model has learned but not kept.

        Returns:
            Each photo's `id`, `label`, `source`, `added`, `suspect` and `looks_like`.

        Example:
            >>> [photo["source"] for photo in model.photos("kiwi") if photo["suspect"]]
            ['avocado.jpg']
        """
        draft = self.read()
        manifest, (cached_for, suspects) = draft.manifest, self._suspects
        if not cached_for or (cached_for.classes, cached_for.fitted) != (manifest.classes, manifest.fitted):
            self._suspects = manifest, (suspects := gallery.suspects_of(draft))
        listed = gallery.list_photos(draft, name, suspects)
        return [photo for photo in listed if not kept_only or self.store.kept.path(photo["id"]).exists()]

    def photo(self, photo_id: str) -> bytes | None:
        """Return one kept photo.

        Args:
            photo_id: An `id` from `photos`.

        Returns:
            The JPEG file's bytes, or None if the model does not keep this photo or has forgotten it.

        Example:
            >>> Path("suspect.jpg").write_bytes(model.photo(model.photos()[0]["id"]))
        """
        return (
            self.store.kept.read(photo_id)
            if gallery.PHOTO_ID.fullmatch(str(photo_id)) and self.read().holds(photo_id)
            else None
        )

    def write_photos(self, out: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Write the kept photos out, with a folder for each class.

        Args:
            out: The folder to write to.
            name: Write only this class's photos.

        Returns:
            The paths of the files.

        Example:
            >>> model.write_photos("photos-of-the-shop")
        """
        return gallery.write_photos(self.read(), name, as_path(out))

    def history(self) -> list[dict[str, Any]]:
        """List the revisions that `undo` can return to.

        Returns:
            Each one's `revision`, `change`, number of `classes`, `device` and `time`, oldest first.

        Example:
            >>> model.history()[-1]["change"]
            'teach kiwi'
        """
        return self.store.changes()

    def pack(self, file: str | os.PathLike[str], names: Sequence[str] = (), with_photos: bool = False) -> list[str]:
        """Write classes to one file, for `merge`.

        Args:
            file: The file to write.
            names: The classes; all by default.
            with_photos: Include the kept photos, so that a model with another backbone can merge it too.

        Returns:
            The names of the classes in the file.

        Example:
            >>> model.pack("week3.pack", ["kiwi", "mango"])
        """
        draft = self.read()
        entries = [
            draft.entry(name) for name in ([names] if isinstance(names, str) else names or ())
        ] or draft.entries()
        if not entries:
            raise EdgeCilError("there are no classes to pack")
        write_pack(as_path(file), pack_classes(draft, [entry.name for entry in entries], with_photos))
        return list(dict.fromkeys(entry.name for entry in entries))

    def read(self) -> Draft:
        """Return a transaction on the current revision, for reading."""
        manifest = self.store.manifest()
        forget_unused(self._cache, manifest)
        return Draft(self.store, manifest, self._cache)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise EdgeCilError(f"a path is needed, not {path!r}")
    return Path(path)
