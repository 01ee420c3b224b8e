"""Importing TensorRT, and turning its failures into errors: its calls return False or None, and log the cause."""

import importlib
import logging
from functools import cache
from typing import Any

from edge_cil_runtime.backends.base import EngineFailed, Unavailable
from edge_cil_runtime.errors import how_to_install

log = logging.getLogger("edge_cil")

OLDEST_VERSION = (10, 3)


def import_dependency(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a broken installation can raise anything
        raise Unavailable(
            f"the tensorrt backend cannot import {module} ({error}); on a Jetson, run runtime/deploy/install.sh "
            f"in the edge-cil folder, and elsewhere {how_to_install('tensorrt')}"
        ) from error


def load_tensorrt() -> Any:
    trt = import_dependency("tensorrt")
    if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST_VERSION:
        raise Unavailable(
            f"TensorRT {trt.__version__} is older than 10.3; upgrade it (on a Jetson, to JetPack 6.1 or later), "
            "or use --backend torch or onnxruntime"
        )
    return trt


@cache
def logger(trt: Any) -> Any:
    """Return the process's logger, which must outlive every TensorRT object. The default one prints to the console."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = ""

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = " ".join(msg.split())
            log.debug("TensorRT: %s", msg)

    return Logger()


def checked(trt: Any, result: Any, action: str) -> Any:
    """Return a TensorRT call's result, or raise the error that the call logged."""
    cause, logger(trt).last_error = logger(trt).last_error, ""
    if result is None or result is False:
        raise EngineFailed(f"TensorRT could not {action}" + (f": {cause}" if cause else ""))
    return result
