"""Class names as people type them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_NAME_LENGTH

# Soft hyphens, zero-width spaces and direction marks come along with pasted text. Joiners are part of a spelling.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def clean_name(name: str) -> str:
    """One spelling for composed and decomposed accents, and for any run of spaces."""
    cleaned = " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", name)).split())
    if len(cleaned) > MAX_NAME_LENGTH:
        raise EdgeCilError(f"class name {name[:20]!r}... is longer than {MAX_NAME_LENGTH} characters")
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
