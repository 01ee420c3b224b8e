"""The model folder: immutable blobs, and a manifest whose atomic replacement makes a revision visible."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import PARTIAL, Damaged, read_by_digest, write_atomically, write_by_digest
from edge_cil_runtime.model.manifest import FORMAT, Manifest, digest_of
from edge_cil_runtime.model.scratch import remove_abandoned_scratch

HISTORY = 20
BLOB_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")

Arrays = Mapping[str, np.ndarray]


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.exports = self.folder / "exports"
        self.cache = self.folder / "cache"
        self.regions = self.folder / "regions.json"
        self._current = self.folder / "model.json"
        self._blobs = self.folder / "blobs"
        self._history = self.folder / "history"
        self._lock = FileLock(self.folder / ".lock")

    def exists(self) -> bool:
        return self._current.exists() or bool(self.revisions())

    def check_vacant(self) -> None:
        """Refuse to start a model among someone's other files."""
        ours = {path.name for path in (self._blobs, self._history, self.exports, self.cache)}
        others = [path for path in self.folder.glob("*") if path.name not in ours and not path.name.startswith(".")]
        if others or self.folder.is_file():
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
        try:
            return _read_manifest(self._current)
        except Damaged as damage:
            raise EdgeCilError(f"{damage}; {self._recovery()}") from damage

    def revisions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._history.glob("??????*.json") if path.stem.isdecimal())

    def changes(self) -> list[dict[str, Any]]:
        """What each revision did, up to the current one, leaving out any that is damaged."""
        current, manifests = self.manifest(), []
        for number in self.revisions():
            with suppress(Damaged):
                manifests += [_read_manifest(self._revision_path(number))] if number < current.revision else []
        return [
            {"revision": manifest.revision, "change": manifest.change, "classes": len(manifest.classes)}
            for manifest in (*manifests, current)
        ]

    def revision(self, number: int) -> Manifest:
        """A revision from the history, with every blob verified."""
        if number not in self.revisions():
            raise EdgeCilError(f"{self.folder} has no revision {number}; its history holds {self.revisions()}")
        manifest = _read_manifest(self._revision_path(number))
        for digest in manifest.blobs():
            read_by_digest(self._blob_path(digest))
        return manifest

    def get(self, digest: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(read_by_digest(self._blob_path(digest)))
        except Damaged as damage:
            current = self.manifest()
            if digest not in current.blobs():  # a writer has cleared it away since the reader took its manifest
                raise EdgeCilError(f"{self.folder} changed while it was being read; try again") from damage
            owners = [entry.name for entry in current.classes if entry.photos == digest]
            cure = (
                f" (it holds only the photos of {owners[0]!r}, which you can forget and teach anew)" if owners else ""
            )
            raise EdgeCilError(f"{damage}{cure}; {self._recovery()}") from damage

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
        trail = manifest.past
        with suppress(Damaged):
            current = _read_manifest(self._current)
            trail = (*current.past, current.revision)
            if current.revision not in self.revisions():  # its writer was stopped before the copy below
                write_atomically(self._revision_path(current.revision), self._current.read_bytes())
        kept = self.revisions()
        past = tuple(number for number in (trail if past is None else past) if number in kept)[-HISTORY:]
        number = max([manifest.revision, *kept]) + 1
        manifest = manifest.model_copy(update={"revision": number, "past": past, "change": change})
        fields = manifest.model_dump(mode="json")
        content = json.dumps({**fields, "checksum": _checksum(fields)}).encode()
        write_atomically(self._current, content)
        with suppress(EdgeCilError, OSError):  # the change is made, and the next one finishes what fails here
            write_atomically(self._revision_path(number), content)
            self.keep_only({number, *past, *kept[-HISTORY:]})
        return manifest

    def keep_only(self, revisions: set[int]) -> None:
        """Delete all other revisions, the blobs that only they named, and what stopped writers left."""
        for number in set(self.revisions()) - revisions:
            self._revision_path(number).unlink()
        # Searched as text, so that a damaged manifest still protects the blobs that it names.
        named: set[bytes] = set()
        for path in (self._current, *map(self._revision_path, self.revisions())):
            named.update(path.read_bytes().split(b'"'))
        for name in os.listdir(self._blobs):
            if name[:32].encode(errors="replace") not in named and BLOB_NAME.fullmatch(name):
                (self._blobs / name).unlink()
        remove_abandoned_scratch(self.folder)
        for folder in (self.folder, self._blobs, self._history, self.exports):
            for path in folder.glob(f".*{PARTIAL}"):
                path.unlink()

    def copy_blobs(self, manifest: Manifest, destination: "Store") -> None:
        for digest in manifest.blobs():
            write_by_digest(destination._blobs, ".safetensors", read_by_digest(self._blob_path(digest)))

    def _recovery(self) -> str:
        for number in reversed(self.revisions()):
            with suppress(EdgeCilError):
                self.revision(number)
                command = f"edge-cil undo {shlex.quote(str(self.folder))} --to {number}"
                return f"revision {number} is whole; to return to it, run: {command}"
        return "no revision in the history is whole, so restore the file from a copy"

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
        return _parse_manifest(path, path.read_bytes())
    except OSError as error:
        raise Damaged(path, str(error.strerror)) from error
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path, "it is not a manifest") from error


@lru_cache(maxsize=2)  # one change reads the same manifest several times
def _parse_manifest(path: Path, content: bytes) -> Manifest:
    fields = json.loads(content)
    if fields["format"] > FORMAT:
        raise EdgeCilError(f"{path} has format {fields['format']}, newer than this edge-cil's {FORMAT}; upgrade it")
    if fields.pop("checksum") != _checksum(fields):
        raise Damaged(path, "its content does not match its checksum")
    return Manifest.model_validate(fields)
