"""Writes that a kill or a full disk cannot leave half done, and reads that detect damage."""

import errno
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import digest_of

PARTIAL = ".partial"
# What Windows and some network or shared mounts answer when asked to open or flush a folder.
FOLDER_SYNC_UNSUPPORTED = {errno.EACCES, errno.EPERM, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}
WINDOWS_RETRY_SECONDS = (0.01, 0.05, 0.25, 1.0)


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
        _replace(partial, path)
        sync_folder(path.parent)
    except OSError as error:
        raise EdgeCilError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut, where the file system supports that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in FOLDER_SYNC_UNSUPPORTED:
            raise


def _replace(source: Path, target: Path) -> None:
    """Windows refuses to replace a file while another process, such as a running camera, is reading it."""
    for seconds in WINDOWS_RETRY_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def write_by_digest(folder: Path, suffix: str, content: bytes) -> Path:
    """Store content under its digest. Storing it again repairs a damaged copy."""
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
