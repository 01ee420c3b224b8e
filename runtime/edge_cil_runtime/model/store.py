"""The model folder. Its files never change, except `model.json`, whose atomic replacement commits a revision."""

import json
import os
import re
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock
from pydantic import ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import timestamp
from edge_cil_runtime.model.files import PARTIAL, Damaged, read_by_digest, write_atomically, write_by_digest
from edge_cil_runtime.model.kept import KeptPhotos
from edge_cil_runtime.model.manifest import FORMAT, Manifest, digest_of, id_of
from edge_cil_runtime.model.records import Records, as_text
from edge_cil_runtime.model.scratch import remove_abandoned_scratch

HISTORY = 20
BLOB_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
SHARD_NAME = re.compile(r"[0-9a-f]{32}\.json")

Arrays = Mapping[str, np.ndarray]


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.exports = self.folder / "exports"
        self.cache = self.folder / "cache"
        self.regions = self.folder / "regions.json"
        self.kept = KeptPhotos(self.folder / "kept-photos")
        self._current = self.folder / "model.json"
        self._blobs = self.folder / "blobs"
        self._log = self.folder / "changes"
        self._history = self.folder / "history"
        self._lock = FileLock(self.folder / ".lock")

    @property
    def device(self) -> str:
        """The name of this copy of the model. It is not stored, so a copied folder is a new device."""
        host = as_text(socket.gethostname()[:40])
        return f"{host}-{id_of(host, os.fsencode(os.path.realpath(self.folder)))[:6]}"

    def command(self, name: str, *arguments: object) -> str:
        """Return a command line for this model, to print as the remedy of an error."""
        return shlex.join(["edge-cil", name, str(self.folder), *map(str, arguments)])

    def exists(self) -> bool:
        return self._current.exists() or bool(self.revisions())

    def check_vacant(self) -> None:
        """Refuse to create a model in a folder that holds other files."""
        ours = {one.name for one in (self._blobs, self._log, self._history, self.kept.folder, self.exports, self.cache)}
        others = [path for path in self.folder.glob("*") if path.name not in ours and not path.name.startswith(".")]
        if others or self.folder.is_file():
            raise EdgeCilError(f"{self.folder} exists and is not a model; name a new or empty folder")

    def stamp(self) -> tuple[int, ...] | None:
        """Return a value that changes with every revision, or None with no manifest. It costs one system call."""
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

    def readable_manifests(self) -> Iterator[Manifest]:
        """Yield the current manifest and then the history's from the newest, except those that are damaged."""
        for path in (self._current, *map(self._revision_path, reversed(self.revisions()))):
            with suppress(Damaged):
                yield _read_manifest(path)

    def networks(self) -> set[str]:
        """Return the digests of the networks that the revisions use."""
        return {manifest.network.digest() for manifest in self.readable_manifests()}

    def changes(self) -> list[dict[str, Any]]:
        """Describe each revision, oldest first."""
        current = self.manifest()
        earlier = [one for one in self.readable_manifests() if one.revision < current.revision]
        return [
            {"revision": one.revision, "change": one.change, "classes": len(one.classes)}
            | {"device": one.device or None, "time": one.time or None}
            for one in (*reversed(earlier), current)
        ]

    def revision(self, number: int) -> Manifest:
        """Return a revision from the history, after verifying its files."""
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
            owners = [entry.name for entry in (*current.classes, *current.damaged) if entry.photos == digest]
            if not owners and digest not in current.blobs():
                raise self._overtaken() from damage
            repair = "rebuild, or " * current.keep_photos + "forget and teach again"
            note = f" (it holds only the embeddings of {owners[0]!r}, which you can {repair})" if owners else ""
            raise EdgeCilError(f"{damage}{note}; {self._recovery()}") from damage

    def put(self, arrays: Arrays) -> str:
        """Store a blob. Hold the lock until a revision refers to it, or another writer may delete it."""
        return write_by_digest(self._blobs, ".safetensors", serialise(arrays)).stem

    def size_of(self, digest: str) -> int:
        with suppress(OSError):
            return self._blob_path(digest).stat().st_size
        return 0

    @staticmethod
    def name_of(arrays: Arrays) -> str:
        return digest_of(serialise(arrays))

    def get_shard(self, shard: str, digest: str) -> Records:
        """Read one file of the change log."""
        path = self._log / shard / f"{digest}.json"
        try:
            return Records.model_validate_json(read_by_digest(path))
        except ValidationError as error:
            raise Damaged(path, "it is not part of a change log") from error
        except Damaged as damage:
            if not any(digest.encode() in manifest for manifest in self._raw_manifests()):
                raise self._overtaken() from damage
            raise

    def put_shard(self, shard: str, records: Records) -> str:
        return write_by_digest(self._log / shard, ".json", records.to_json()).stem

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

    def commit(self, manifest: Manifest, change: str, like: Manifest | None = None) -> Manifest:
        """Make a manifest the current revision.

        Undo normally returns from it to the revision that it replaces. With `like`, undo does what it would have
        done from that revision.
        """
        past, undoable = manifest.past, change
        with suppress(Damaged):
            current = _read_manifest(self._current)
            past = (*current.past, current.revision)
            if current.revision not in self.revisions():  # its writer was killed before it made this copy
                write_atomically(self._revision_path(current.revision), self._current.read_bytes())
        if like:
            past, undoable = like.past, like.undoable or like.change
        kept = self.revisions()
        past = tuple(number for number in past if number in kept)[-HISTORY:]
        number = max([manifest.revision, *kept]) + 1
        manifest = manifest.model_copy(
            update={"revision": number, "change": change, "device": self.device, "time": timestamp()}
            | {"past": past, "undoable": undoable if past else ""}
        )
        fields = manifest.model_dump(mode="json")
        content = json.dumps({**fields, "checksum": _checksum(fields)}).encode()
        write_atomically(self._current, content)
        with suppress(EdgeCilError, OSError):  # the change is committed, and the next one finishes the cleanup
            write_atomically(self._revision_path(number), content)
            self.keep_only({number, *past, *kept[-HISTORY:]})
        return manifest

    def keep_only(self, revisions: set[int]) -> None:
        """Delete all other revisions, the files that only they needed, and the leftovers of killed writers."""
        for number in set(self.revisions()) - revisions:
            self._revision_path(number).unlink()
        # Manifests are searched as text, so that a damaged one still protects the files that it names.
        named = {word for manifest in self._raw_manifests() for word in manifest.decode("ascii", "ignore").split('"')}
        for name in os.listdir(self._blobs):
            if name[:32] not in named and BLOB_NAME.fullmatch(name):
                (self._blobs / name).unlink()
        for folder in self._log.glob("[0-9a-f][0-9a-f]"):
            self._clean_shard(folder, named)
        remove_abandoned_scratch(self.folder)
        for folder in (self.folder, self._blobs, self._history, self.exports):
            for path in folder.glob(f".*{PARTIAL}"):
                path.unlink()

    def delete_review_queues(self) -> None:
        """Delete the frames that every camera has kept for review, which may show a class that was forgotten."""
        for folder in self.folder.glob("cameras/*.review"):
            for path in folder.glob("*"):
                path.unlink(missing_ok=True)  # a running camera deletes files here too
            with suppress(OSError):  # and it may have added a new one
                folder.rmdir()

    def copy_blobs(self, manifest: Manifest, destination: "Store") -> None:
        """Copy the arrays and the change log of a revision, but not its kept photos."""
        for digest in manifest.blobs():
            write_by_digest(destination._blobs, ".safetensors", read_by_digest(self._blob_path(digest)))
        for shard, digest in manifest.log.items():
            with suppress(Damaged):  # a reader of the copy repairs the gap, as a reader of the original does
                destination.put_shard(shard, self.get_shard(shard, digest))

    def _clean_shard(self, folder: Path, named: set[str]) -> None:
        """Delete one shard's unused log files. Only then can one of its kept photos have become unused too."""
        names = os.listdir(folder)
        needed = [name for name in names if name[:32] in named]
        unused = [name for name in set(names) - set(needed) if SHARD_NAME.fullmatch(name) or name.endswith(PARTIAL)]
        if unused:
            with suppress(Damaged):  # a damaged file may have named any of these photos
                text = b"".join(read_by_digest(folder / name) for name in needed).decode()
                self.kept.keep_only(set(text.split('"')), folder.name)
        for name in unused:  # last, so that the next writer repeats the cleanup if this one is killed
            (folder / name).unlink()

    def _raw_manifests(self) -> Iterator[bytes]:
        for path in (self._current, *map(self._revision_path, self.revisions())):
            with suppress(FileNotFoundError):
                yield path.read_bytes()

    def _overtaken(self) -> EdgeCilError:
        """A writer has deleted a file since this reader read its manifest."""
        return EdgeCilError(f"{self.folder} changed while it was being read; try again")

    def _recovery(self) -> str:
        for number in reversed(self.revisions()):
            with suppress(EdgeCilError):
                self.revision(number)
                return f"revision {number} is intact; to return to it, run: {self.command('undo', '--to', number)}"
        return "no revision in the history is intact, so restore the file from a copy"

    def _blob_path(self, digest: str) -> Path:
        return self._blobs / f"{digest}.safetensors"

    def _revision_path(self, number: int) -> Path:
        return self._history / f"{number:06}.json"


def serialise(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors ignores strides, so each array must be contiguous.
    return safetensors.numpy.save({name: np.array(x, order="C") for name, x in arrays.items()}, metadata)


def check_format(what: object, format_: int) -> None:
    if format_ > FORMAT:
        raise EdgeCilError(f"{what} has format {format_}, newer than this edge-cil's {FORMAT}; upgrade it")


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
    check_format(path, fields["format"])
    if fields.pop("checksum") != _checksum(fields):
        raise Damaged(path, "its content does not match its checksum")
    return Manifest.model_validate(fields)
