"""Reads the files that label a data set, and compares the file names in them."""

import json
import unicodedata
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_TABLE_BYTES


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise EdgeCilError(f"{path} is larger than {MAX_TABLE_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise EdgeCilError(f"cannot read {path}: {error.strerror}") from error


def read_lines(path: Path) -> list[str]:
    content = read_bytes(path)
    try:
        return content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeError as error:
        raise EdgeCilError(f"{path} is not UTF-8 text; save it as that") from error


def file_key(name: str) -> str:
    """Return a key that ignores letter case and the encoding of accents, which differ between file systems."""
    return unicodedata.normalize("NFC", name).casefold()
