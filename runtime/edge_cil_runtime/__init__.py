"""All that a device needs to answer frames, learn classes and adapt."""

import os
import sys

from edge_cil_runtime.threads import limit_library_threads

limit_library_threads()

# ONNX Runtime, OpenVINO and NNCF report usage to their makers unless stopped before they are imported.
# The last two fall back to a stub when their telemetry package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
