"""The model folder: immutable blobs, and a manifest whose atomic replacement makes a revision visible."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import PARTIAL, Damaged, read_by_digest, write_atomically, write_by_digest
from edge_cil_runtime.model.manifest import FORMAT, Manifest, digest_of

HISTORY = 20

Arrays = Mapping[str, np.ndarray]


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.exports = self.folder / "exports"
        self.cache = self.folder / "cache"
        self._current = self.folder / "model.json"
        self._blobs = self.folder / "blobs"
        self._history = self.folder / "history"
        self._lock = FileLock(self.folder / ".lock")

    def exists(self) -> bool:
        return self._current.exists() or bool(self.revisions())

    def check_vacant(self) -> None:
        """Refuse to start a model among someone's other files."""
        ours = (".", self._blobs.name, self._history.name, self.exports.name, self.cache.name)
        if self.folder.is_file() or any(not path.name.startswith(ours) for path in self.folder.glob("*")):
            raise EdgeCilError(f"{self.folder} exists and is not a model; name a new or empty folder")

    def stamp(self) -> tuple[int, ...] | None:
        """Changes with every revision, and costs one system call. None if there is no manifest."""
        try:
            status = self._current.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def manifest(self) -> Manifest:
        if not self.exists():
            raise EdgeCilError(
                f"{self.folder} is not a model: {'no model.json' if self.folder.exists() else 'no such folder'}"
            )
        with self._offering_recovery():
            return _read_manifest(self._current)

    def revisions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._history.glob("*.json") if path.stem.isdigit())

    def changes(self) -> list[dict[str, Any]]:
        """What each revision in the history did, leaving out any that is damaged."""
        listed = []
        for number in self.revisions():
            with suppress(Damaged):
                manifest = _read_manifest(self._revision_path(number))
                listed.append({"revision": number, "change": manifest.change, "classes": len(manifest.classes)})
        return listed

    def revision(self, number: int) -> Manifest:
        """A revision from the history, with every blob verified."""
        if number not in self.revisions():
            raise EdgeCilError(f"{self.folder} has no revision {number}; its history holds {self.revisions()}")
        manifest = _read_manifest(self._revision_path(number))
        for digest in manifest.blobs():
            read_by_digest(self._blob_path(digest))
        return manifest

    def get(self, digest: str) -> dict[str, np.ndarray]:
        with self._offering_recovery():
            return safetensors.numpy.load(read_by_digest(self._blob_path(digest)))

    def put(self, arrays: Arrays) -> str:
        """Store a blob. Hold the lock until a commit names it, or another writer may clear it away."""
        return write_by_digest(self._blobs, ".safetensors", serialise(arrays)).stem

    @staticmethod
    def name_of(arrays: Arrays) -> str:
        return digest_of(serialise(arrays))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other writers, in this process and in others. Readers never wait."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise EdgeCilError(f"cannot write to {self.folder}: {error.strerror}") from error
        try:
            yield
        finally:
            self._lock.release()

    def commit(self, manifest: Manifest, change: str, past: tuple[int, ...] | None = None) -> Manifest:
        """Make a manifest the current revision. By default, undo returns to the one that it replaces."""
        past = self._undo_trail() if past is None else past
        number = max([manifest.revision, *self.revisions()]) + 1
        manifest = manifest.model_copy(update={"revision": number, "past": past, "change": change})
        fields = manifest.model_dump(mode="json")
        content = json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode()
        write_atomically(self._revision_path(number), content)
        try:
            write_atomically(self._current, content)
        except EdgeCilError:
            self._revision_path(number).unlink()
            raise
        self.keep_only({*past, *self.revisions()[-HISTORY:]})
        return manifest

    def keep_only(self, revisions: set[int]) -> None:
        """Delete all other revisions, and the blobs that only they named."""
        for number in set(self.revisions()) - revisions:
            self._revision_path(number).unlink()
        # Searched as text, so that a damaged manifest still protects the blobs that it names.
        manifests = b"".join(path.read_bytes() for path in (self._current, *self._history.glob("*.json")))
        named = {digest.decode() for digest in set(re.findall(rb'"([0-9a-f]{32})"', manifests))}
        for name in os.listdir(self._blobs):
            if name.partition(".")[0] not in named:
                (self._blobs / name).unlink()
        for path in (*self.folder.glob(f"*{PARTIAL}"), *self._history.glob(f"*{PARTIAL}")):
            path.unlink()

    def copy_blobs(self, manifest: Manifest, destination: "Store") -> None:
        for digest in manifest.blobs():
            write_by_digest(destination._blobs, ".safetensors", read_by_digest(self._blob_path(digest)))

    def _undo_trail(self) -> tuple[int, ...]:
        if not self._current.exists():
            return ()
        current = self.manifest()
        return (*current.past, current.revision)[-HISTORY:]

    @contextmanager
    def _offering_recovery(self) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            for number in reversed(self.revisions()):
                with suppress(Damaged):
                    self.revision(number)
                    offer = (
                        f"revision {number} is whole; to return to it, run: edge-cil undo {self.folder} --to {number}"
                    )
                    raise EdgeCilError(f"{damage}; {offer}") from damage
            raise EdgeCilError(f"{damage}; every revision needs it, so restore it from a copy") from damage

    def _blob_path(self, digest: str) -> Path:
        return self._blobs / f"{digest}.safetensors"

    def _revision_path(self, number: int) -> Path:
        return self._history / f"{number:06}.json"


def serialise(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({name: np.array(x, order="C") for name, x in arrays.items()}, metadata)


def _checksum(fields: dict[str, object]) -> str:
    return digest_of(json.dumps(fields, sort_keys=True).encode())


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise EdgeCilError(f"{path} has format {fields['format']}, newer than this edge-cil's {FORMAT}; upgrade it")
        if fields.pop("checksum") != _checksum(fields):
            raise Damaged(path, "its content does not match its checksum")
        return Manifest.model_validate(fields)
    except OSError as error:
        raise Damaged(path, str(error.strerror)) from error
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path, "it is not a manifest") from error
