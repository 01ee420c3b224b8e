"""Photos to teach from, taken from a few seconds of a camera or a video."""

import logging
import math
import threading

from edge_cil_runtime.classify.preprocess import crop, enough_side, picture_size, to_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.model.kept import shrink
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.model.origins import View
from edge_cil_runtime.sources.frames import Frame, Region, Roi, Source
from edge_cil_runtime.teach.burst import best_frames
from edge_cil_runtime.teach.inspected import detailed
from edge_cil_runtime.teach.intake import NamedImage

log = logging.getLogger("edge_cil")

BURST = 100  # the number of frames to choose from, however long the filming takes
DETAILED_BURST = 32  # the same for an inspected class, whose frames are held at up to their full size
CAMERA_GRACE = 5.0  # seconds to wait beyond the filming time for a camera that has stopped


def film(
    source: Source, seconds: float, roi: Roi | None, preprocessing: Preprocessing, in_detail: bool
) -> tuple[list[NamedImage], View | None]:
    """Return the frames worth teaching, and the region that they were cut from."""
    log.info("filming for %g seconds; if it is an object, turn and move it", seconds)
    stop, burst, due, region = threading.Event(), [], -math.inf, None
    timer = threading.Timer(seconds + CAMERA_GRACE, stop.set)
    if source.kind == "camera":
        timer.start()
    try:
        for frame in source.read(stop):
            if not isinstance(frame, Frame):
                log.warning("%s", frame.message)
            elif frame.time > seconds:
                break
            elif frame.time >= due:
                region = Region.of(roi, picture_size(frame.picture)) if roi else None
                image = open_image(crop(frame.picture, region))
                burst.append(detailed(image) if in_detail else shrink(image, enough_side(preprocessing)))
                due = frame.time + seconds / (DETAILED_BURST if in_detail else BURST)
    finally:
        timer.cancel()
        stop.set()
    if not burst:
        raise EdgeCilError(f"{source.name} gave no picture")
    chosen = best_frames([to_pixels(image, preprocessing) for image in burst])
    return [NamedImage(burst[index], source.name) for index in chosen], View.of(region) if region else None
