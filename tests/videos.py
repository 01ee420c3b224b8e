"""Videos made and read by the ffmpeg program, as a reference that shares no code with ours."""

import json
import subprocess
import threading

import numpy as np
import pytest

from edge_cil_runtime.sources.frames import Frame
from edge_cil_runtime.sources.opening import open_source
from tests.rig import FFMPEG

PATTERN = "-f lavfi -i testsrc2=s=96x64:r=30"
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -threads 1"


def ffmpeg(arguments, output):
    if not FFMPEG:
        pytest.skip("ffmpeg is not installed")
    subprocess.run([FFMPEG, "-nostdin", "-v", "error", "-y", *arguments.split(), output], check=True)
    return output


def ffprobe(path, entries):
    if not FFMPEG:
        pytest.skip("ffmpeg is not installed")
    command = ["ffprobe", "-v", "error", "-select_streams", "v", "-show_entries", entries, "-of", "json", path]
    return json.loads(subprocess.check_output(command))


def times_of(path):
    times = [float(frame["pts_time"]) for frame in ffprobe(path, "frame=pts_time")["frames"]]
    return [time - times[0] for time in times]


def first_picture_in_a_player(path):
    from PIL import Image

    return np.asarray(Image.open(ffmpeg(f"-i {path} -frames:v 1 -pix_fmt rgb24", f"{path}.png"))).astype(int)


def read_all(source, **options):
    """Return a source's frames and its events."""
    items = list(open_source(source, 30, **options).read(threading.Event()))
    return [item for item in items if isinstance(item, Frame)], [item for item in items if not isinstance(item, Frame)]
