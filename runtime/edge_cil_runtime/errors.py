"""The exception for mistakes that a user can fix, and the commands that its messages print."""

import importlib
import platform
import shlex
import subprocess
import sys
from types import ModuleType

REPLACE_JETPACK = ("train", "camera", "research", "all")  # these extras install their own torch or OpenCV


class EdgeCilError(Exception):
    """Raised for bad input or a failed check. The message names the cause, and the remedy if there is one.

    Example:
        try:
            model.predict("photo.jpg")
        except edge_cil.EdgeCilError as error:
            print(error)
    """


def pip_command(*arguments: str) -> str:
    """The shell command that installs packages into the running Python."""
    words = [sys.executable, "-m", "pip", "install", *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def how_to_install(extra: str) -> str:
    if "tegra" in platform.release() and extra in REPLACE_JETPACK:
        return "on a Jetson it would replace the system's torch or OpenCV, so run: edge-cil doctor"
    # pip sees that edge-cil is installed, whether from a folder, a wheel or git, and adds only the extra.
    return f"run: {pip_command(f'edge-cil[{extra}]')}"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise EdgeCilError(f"this needs the {extra} extra ({error}); {how_to_install(extra)}") from error
    except ImportError as error:
        raise EdgeCilError(f"a part of the {extra} extra is broken ({error}); run: edge-cil doctor") from error
