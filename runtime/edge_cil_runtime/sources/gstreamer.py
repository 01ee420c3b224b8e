"""Checks a pipeline with GStreamer itself, because OpenCV opens one that lacks an element and then waits for ever."""

import ctypes
import ctypes.util
from functools import cache
from typing import Any

FATAL_ERRORS = 1  # GST_PARSE_FLAG_FATAL_ERRORS


class _GError(ctypes.Structure):
    _fields_ = (("domain", ctypes.c_uint32), ("code", ctypes.c_int), ("message", ctypes.c_char_p))


@cache
def _library() -> Any:
    """Load the GStreamer library that OpenCV is linked to."""
    gst = ctypes.CDLL(ctypes.util.find_library("gstreamer-1.0") or "libgstreamer-1.0.so.0")
    gst.gst_parse_launch_full.restype = ctypes.c_void_p
    gst.gst_init(None, None)
    return gst


def pipeline_error(pipeline: str) -> str | None:
    """Build the pipeline without starting it, and return GStreamer's error message if that fails."""
    gst, error = _library(), ctypes.POINTER(_GError)()
    if built := gst.gst_parse_launch_full(pipeline.encode(errors="replace"), None, FATAL_ERRORS, ctypes.byref(error)):
        gst.gst_object_unref(ctypes.c_void_p(built))
    if not error:
        return None
    message = error.contents.message.decode(errors="replace")
    gst.g_error_free(error)
    return message
