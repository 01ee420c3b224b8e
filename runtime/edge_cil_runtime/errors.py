"""The one exception for mistakes that a user can mend."""

import importlib
import platform
import shlex
import sys
from types import ModuleType

REPLACE_JETPACK = ("train", "camera", "research", "all")  # the extras that bring their own torch or OpenCV


class EdgeCilError(Exception):
    """Bad input or a failed check. The message names the cause."""


def how_to_install(extra: str) -> str:
    if "tegra" in platform.release() and extra in REPLACE_JETPACK:
        return "on a Jetson it would replace the system's torch or OpenCV, so run: edge-cil doctor"
    # This Python's own pip finds edge-cil installed, whether from a folder, a wheel or git, and adds only the extra.
    return f"run: {shlex.quote(sys.executable)} -m pip install 'edge-cil[{extra}]'"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise EdgeCilError(f"this needs the {extra} extra ({error}); {how_to_install(extra)}") from error
    except ImportError as error:
        raise EdgeCilError(f"a part of the {extra} extra is broken ({error}); run: edge-cil doctor") from error
