"""How much memory this process has needed."""

import re
from pathlib import Path


def peak_mb() -> float | None:
    """Return the peak resident memory, on Linux only. getrusage's figure would include the parent process's."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None
