"""Guards against an abort in ONNX Runtime (microsoft/onnxruntime#25103).

On ARM, 1.23, its last release for JetPack 6, kills the process at import if a power mode has switched cores off.
"""

import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from edge_cil_runtime.backends.base import Unavailable


def has_offline_cores(root: Path = Path("/")) -> bool:
    cpus = root / "sys/devices/system/cpu"
    with suppress(OSError):
        return (cpus / "online").read_text() != (cpus / "present").read_text()
    return False


@cache
def check_onnxruntime_imports() -> None:
    """Where the import might abort, try it in another process first."""
    if platform.machine() != "aarch64" or not has_offline_cores():
        return
    if subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True).returncode < 0:
        raise Unavailable("onnxruntime aborts while some CPU cores are offline; for the fix, run: edge-cil doctor")
