"""The one exception for mistakes that a user can mend."""

import importlib
from types import ModuleType


class EdgeCilError(Exception):
    """Bad input or a failed check. The message names the cause."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EdgeCilError(
            f"this needs the {extra} extra ({error}); in the edge-cil folder, run: pip install '.[{extra}]'"
        ) from error
