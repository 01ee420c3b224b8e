"""How much memory this process has needed."""

import re
from pathlib import Path


def peak_mb() -> float | None:
    """Linux only. Not getrusage's figure, which starts from that of the process that launched this one."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else None
