"""Class names as people type them."""

import difflib
import unicodedata
from collections.abc import Iterable

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_NAME_LENGTH


def clean_name(name: str) -> str:
    """One spelling for composed and decomposed accents, and for any run of spaces."""
    if len(name) > MAX_NAME_LENGTH:
        raise EdgeCilError(f"class name {name[:20]!r}... is longer than {MAX_NAME_LENGTH} characters")
    cleaned = " ".join(unicodedata.normalize("NFC", name).split())
    if not cleaned:
        raise EdgeCilError("a class name must not be empty")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in cleaned):
        raise EdgeCilError(f"class name {name!r} holds a control character, or bytes that are not UTF-8")
    return cleaned


def name_key(name: str) -> str:
    """Equal for two spellings of one class."""
    return clean_name(name).casefold()


def no_such_class(name: str, known: Iterable[str]) -> EdgeCilError:
    close = difflib.get_close_matches(name, list(known), n=1)
    return EdgeCilError(f"there is no class {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
