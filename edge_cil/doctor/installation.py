"""The ways in which an installation goes wrong, most of them on a Jetson, each with its cure."""

import importlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from types import ModuleType

import numpy as np

from edge_cil.doctor import Finding
from edge_cil.jetson import Jetson
from edge_cil_runtime.backends import cpu_name, is_installed
from edge_cil_runtime.backends.tensorrt.device import open_device
from edge_cil_runtime.backends.tensorrt.library import load_tensorrt
from edge_cil_runtime.errors import EdgeCilError, how_to_install
from edge_cil_runtime.stream.cameras import GSTREAMER_CURE, has_gstreamer

OLDEST_L4T = (36, 4)  # JetPack 6.1, the first with TensorRT 10.3
JETSON_TORCH = "install NVIDIA's torch for this JetPack, and then nothing that replaces it (timm needs --no-deps)"


def check_installation(jetson: Jetson | None) -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} with numpy {np.__version__}, on {cpu_name()}")
    if jetson:
        yield from _board(jetson)
    yield from _opencv(jetson)  # first: loaded after torch, its GL libraries can run out of static TLS
    yield from _cpu_engines()
    yield _tensorrt(jetson)
    yield _torch(jetson)


def _import(name: str, cure: str) -> ModuleType | Finding:
    if not is_installed(name):
        return Finding("note", name, f"not installed; {cure}")
    try:
        return importlib.import_module(name)
    except Exception as error:
        cause = " ".join(str(error).split())
    if "numpy" in cause or "_ARRAY_API" in cause:
        cure = "it was built for another numpy; on JetPack 6, run: pip install 'numpy<2'"
    elif "static TLS" in cause:
        cure = f"preload that library: export LD_PRELOAD={cause.partition(':')[0]}"
    elif "libGL.so" in cause or "libxcb" in cause or "libglib" in cause:
        cure = "it needs a desktop; run: pip install --force-reinstall --no-deps opencv-contrib-python-headless"
    elif "libcudss" in cause or "libcusparseLt" in cause:
        cure = "this torch also needs NVIDIA's cuDSS or cuSPARSELt; install the one that is named"
    return Finding("fail", name, f"it cannot be imported ({cause}); {cure}")


def _board(jetson: Jetson) -> Iterator[Finding]:
    board = f"{jetson.module}, L4T {jetson.l4t or 'unknown'}"
    if jetson.l4t and tuple(map(int, jetson.l4t.split(".")[:2])) < OLDEST_L4T:
        yield Finding("fail", "board", f"{board} has no TensorRT 10.3; flash JetPack 6.1 or later (a Xavier cannot)")
    else:
        yield Finding("ok", "board", board)
    if mode := jetson.power_mode:
        faster = "" if mode.startswith("MAXN") else "; sudo nvpmodel -m ID chooses among those in /etc/nvpmodel.conf"
        yield Finding("note" if faster else "ok", "power mode", mode + faster)
    if jetson.clocks_pinned is False:
        yield Finding("note", "clocks", "the GPU slows down between frames; after each boot, run: sudo jetson_clocks")
    reading = jetson.read()
    if reading.too_hot:
        yield Finding("note", "cooling", f"throttled at {reading.celsius} °C; check the fan, or lower the power mode")
    if reading.watts is None:
        yield Finding("note", "power sensor", "it cannot be read; for watts, run profile as root")
    for name in sorted(jetson.root.glob("sys/class/video4linux/video*/name")):
        if name.read_text().startswith("vi-output"):
            yield Finding(
                "note", "camera", f"/dev/{name.parent.name} gives a CSI sensor's raw data; use --camera csi:N"
            )


def _opencv(jetson: Jetson | None) -> Iterator[Finding]:
    install = "run: sudo apt install python3-opencv" if jetson else how_to_install("camera")
    cv2 = _import("cv2", f"cameras and videos need it; {install}")
    if isinstance(cv2, Finding):
        yield cv2
    elif not has_gstreamer():
        need = f"{cv2.__version__}; csi:N and pipelines need GStreamer, and {GSTREAMER_CURE}"
        yield Finding("fail" if jetson else "note", "cv2", need)
    else:
        yield Finding("ok", "cv2", f"{cv2.__version__} with GStreamer")
    if jetson and (inspect := shutil.which("gst-inspect-1.0")):
        if subprocess.run([inspect, "--exists", "nvarguscamerasrc"], capture_output=True).returncode:
            yield Finding("note", "csi", "no nvarguscamerasrc; run: sudo apt install nvidia-l4t-gstreamer")
        elif not (jetson.root / "tmp/argus_socket").exists():
            cure = "run sudo systemctl restart nvargus-daemon, and mount that socket into any container"
            yield Finding("note", "csi", f"no /tmp/argus_socket; {cure}")


def _cpu_engines() -> Iterator[Finding]:
    for name in ("onnxruntime", "openvino"):
        if name == "onnxruntime" or is_installed(name):
            module = _import(name, f"run: pip install --force-reinstall --no-deps {name}")
            yield module if isinstance(module, Finding) else Finding("ok", name, module.__version__)
        elif "vnni" in cpu_name():
            yield Finding("note", name, f"not installed, though it suits this CPU; {how_to_install(name)}")
    places = {(one.metadata["Name"], str(one.locate_file(""))) for one in distributions()}
    if any(name == "onnxruntime-gpu" and ("onnxruntime", place) in places for name, place in places):
        yield Finding("fail", "onnxruntime", "it and onnxruntime-gpu overwrite each other; uninstall both, install one")


def _tensorrt(jetson: Jetson | None) -> Finding:
    if is_installed("tensorrt"):
        if isinstance(failure := _import("tensorrt", "install it again"), Finding):
            return failure
        try:
            return Finding("ok", "tensorrt", f"{load_tensorrt().__version__} on {open_device().name}")
        except EdgeCilError as error:
            no_gpu = "; check the driver, and on a Jetson that you are in the video and render groups"
            return Finding("fail", "tensorrt", str(error).replace("; run: edge-cil doctor", no_gpu))
    if not jetson:
        return Finding("note", "tensorrt", f"not installed; with an NVIDIA GPU, {how_to_install('tensorrt')}")
    if not any(jetson.root.glob("usr/lib/python3*/dist-packages/tensorrt")):
        return Finding(
            "fail", "tensorrt", "not installed; it comes from apt, never pip: sudo apt install nvidia-jetpack"
        )
    foreign = not os.path.realpath(sys.executable).startswith("/usr/bin/")
    cause = "this is not the system's Python" if foreign else "this venv lacks --system-site-packages"
    return Finding("fail", "tensorrt", f"JetPack's is hidden, because {cause}; run runtime/deploy/install.sh")


def _torch(jetson: Jetson | None) -> Finding:
    cure = JETSON_TORCH if jetson else how_to_install("train")
    torch = _import("torch", f"only training and adaptation need it; {cure}")
    if isinstance(torch, Finding):
        return torch
    try:
        torch.zeros(1).numpy()
    except RuntimeError:
        return Finding("fail", "torch", "it was built for numpy 1; run: pip install 'numpy<2'")
    if torch.cuda.is_available():
        return Finding("ok", "torch", f"{torch.__version__} on {torch.cuda.get_device_name()}")
    if jetson:
        return Finding("fail", "torch", f"{torch.__version__} cannot use the GPU, as with PyPI's build; {cure}")
    return Finding("ok", "torch", f"{torch.__version__} on the CPU")
