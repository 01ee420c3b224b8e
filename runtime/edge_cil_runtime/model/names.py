"""Normalisation of the class names that people type."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import MAX_CLASSES, MAX_NAME_LENGTH

# Pasted text often brings soft hyphens, zero-width spaces and direction marks. Joiners affect spelling, so they stay.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def clean_name(name: str) -> str:
    """Normalise accents and spaces, and refuse a name that is empty, too long or not text."""
    if not isinstance(name, str):
        raise EdgeCilError(f"a class name must be text, not {name!r}")
    return _clean(name)


@lru_cache(MAX_CLASSES)  # every record of the change log has a name to check
def _clean(name: str) -> str:
    cleaned = " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", name)).split())
    if len(cleaned) > MAX_NAME_LENGTH:
        raise EdgeCilError(f"class name {name[:20]!r}... is longer than {MAX_NAME_LENGTH} characters")
    if not cleaned:
        raise EdgeCilError("a class name must not be empty")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in cleaned):
        raise EdgeCilError(f"class name {name!r} holds a control character, or bytes that are not UTF-8")
    return cleaned


def name_key(name: str) -> str:
    """Return a key that is equal for all spellings of one class."""
    return clean_name(name).casefold()


def no_such_class(name: str, known: Iterable[str]) -> EdgeCilError:
    close = difflib.get_close_matches(name, list(known), n=1)
    return EdgeCilError(f"there is no class {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def name_some(names: Sequence[str], most: int = 5) -> str:
    """Quote the first few names for a message."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
