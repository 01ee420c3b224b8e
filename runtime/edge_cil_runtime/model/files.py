"""Writes that a kill or a full disk cannot leave half done, and reads that notice damage."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import digest_of

PARTIAL = ".partial"


class Damaged(EdgeCilError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise EdgeCilError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_by_digest(folder: Path, suffix: str, content: bytes) -> Path:
    """Store content under its digest. Storing it again mends a damaged copy."""
    path = folder / f"{digest_of(content)}{suffix}"
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
    return path


def read_by_digest(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Damaged(path, str(error.strerror)) from error
    if digest_of(content) != path.stem:
        raise Damaged(path, "its content does not match its checksum")
    return content
