"""The common faults of each library's installation, most of them on a Jetson, and how to fix each."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

from edge_cil.doctor import Finding
from edge_cil.jetson import Jetson
from edge_cil_runtime.backends import cpu_name, is_installed
from edge_cil_runtime.backends.tensorrt.device import open_device
from edge_cil_runtime.backends.tensorrt.library import load_tensorrt
from edge_cil_runtime.errors import EdgeCilError, how_to_install, pip_command
from edge_cil_runtime.sources.cameras import GSTREAMER_FIX, has_gstreamer
from edge_cil_runtime.sources.decoding import video_extra

FINDING_PREFIX = "edge-cil finding: "  # sets findings apart from what libraries print
JETSON_TORCH = "install NVIDIA's torch for this JetPack, and then nothing that replaces it (timm needs --no-deps)"


def main(library: str, jetson_root: str) -> None:
    """Run one check in a child process. Each finding is printed at once, so that a later crash does not lose it."""
    for finding in CHECKS[library](Jetson.find(Path(jetson_root)) if jetson_root else None):
        print(FINDING_PREFIX + json.dumps(astuple(finding)), flush=True)


def _import(name: str, remedy: str) -> ModuleType | Finding:
    if not is_installed(name):
        return Finding("note", name, f"not installed; {remedy}")
    try:
        return importlib.import_module(name)
    except Exception as error:
        cause = " ".join(str(error).split())
    if "numpy" in cause or "_ARRAY_API" in cause:
        remedy = f"it was built for another numpy; on JetPack 6, run: {pip_command('numpy<2')}"
    elif "static TLS" in cause:
        remedy = f"preload that library: export LD_PRELOAD={cause.partition(':')[0]}"
    elif "libGL.so" in cause or "libxcb" in cause or "libglib" in cause:
        remedy = f"it needs a desktop; run: {_reinstall('opencv-python-headless')}"
    elif "libcudss" in cause or "libcusparseLt" in cause:
        remedy = "this torch also needs NVIDIA's cuDSS or cuSPARSELt; install the one that is named"
    elif "libnvdla_compiler" in cause:
        remedy = "run: sudo apt install nvidia-l4t-dla-compiler"
    return Finding("fail", name, f"it cannot be imported ({cause}); {remedy}")


def _reinstall(package: str) -> str:
    return pip_command("--force-reinstall", "--no-deps", package)


def _version(name: str, remedy: str) -> Finding:
    module = _import(name, remedy)
    return module if isinstance(module, Finding) else Finding("ok", name, module.__version__)


def _opencv(jetson: Jetson | None) -> Iterator[Finding]:
    install = "run: sudo apt install python3-opencv" if jetson else how_to_install("camera")
    cv2 = _import("cv2", f"cameras and video need it; {install}")
    if isinstance(cv2, Finding):
        yield cv2
    elif not has_gstreamer():
        need = f"{cv2.__version__}; csi:N and pipelines need GStreamer, and {GSTREAMER_FIX}"
        yield Finding("fail" if jetson else "note", "cv2", need)
    else:
        yield Finding("ok", "cv2", f"{cv2.__version__} with GStreamer")
    if jetson and (inspect := shutil.which("gst-inspect-1.0")):
        if subprocess.run([inspect, "--exists", "nvarguscamerasrc"], capture_output=True).returncode:
            yield Finding("note", "csi", "no nvarguscamerasrc; run: sudo apt install nvidia-l4t-gstreamer")
        elif not (jetson.root / "tmp/argus_socket").exists():
            remedy = "run sudo systemctl restart nvargus-daemon, and mount that socket into any container"
            yield Finding("note", "csi", f"no /tmp/argus_socket; {remedy}")


def _pyav(_: Jetson | None) -> Iterator[Finding]:
    yield _version("av", f"video files and network cameras need it; {how_to_install(video_extra())}")


def _onnxruntime(_: Jetson | None) -> Iterator[Finding]:
    yield _version("onnxruntime", f"run: {_reinstall('onnxruntime')}")
    places = {(one.metadata["Name"], str(one.locate_file(""))) for one in distributions()}
    if any(name == "onnxruntime-gpu" and ("onnxruntime", place) in places for name, place in places):
        yield Finding("fail", "onnxruntime", "it and onnxruntime-gpu overwrite each other; uninstall both, install one")


def _openvino(_: Jetson | None) -> Iterator[Finding]:
    if is_installed("openvino"):
        yield _version("openvino", f"run: {_reinstall('openvino')}")
    elif "vnni" in cpu_name():
        yield Finding("note", "openvino", f"not installed, though it suits this CPU; {how_to_install('openvino')}")


def _tensorrt(jetson: Jetson | None) -> Iterator[Finding]:
    if not is_installed("tensorrt"):
        yield _missing_tensorrt(jetson)
    elif isinstance(failure := _import("tensorrt", "install it again"), Finding):
        yield failure
    else:
        try:
            yield Finding("ok", "tensorrt", f"{load_tensorrt().__version__} on {open_device().name}")
        except EdgeCilError as error:
            no_gpu = "; check the driver, and on a Jetson that you are in the video and render groups"
            yield Finding("fail", "tensorrt", str(error).replace("; run: edge-cil doctor", no_gpu))


def _missing_tensorrt(jetson: Jetson | None) -> Finding:
    if not jetson:
        return Finding("note", "tensorrt", f"not installed; with an NVIDIA GPU, {how_to_install('tensorrt')}")
    if not any(jetson.root.glob("usr/lib/python3*/dist-packages/tensorrt")):
        return Finding(
            "fail", "tensorrt", "not installed, and pip's does not fit; run: sudo apt install nvidia-jetpack"
        )
    other_python = not os.path.realpath(sys.executable).startswith("/usr/bin/")
    cause = "this is not the system's Python" if other_python else "this venv lacks --system-site-packages"
    return Finding("fail", "tensorrt", f"JetPack's is hidden, because {cause}; run: sudo runtime/deploy/install.sh")


def _torch(jetson: Jetson | None) -> Iterator[Finding]:
    remedy = JETSON_TORCH if jetson else how_to_install("train")
    torch = _import("torch", f"only training and adaptation need it; {remedy}")
    yield torch if isinstance(torch, Finding) else _torch_device(torch, jetson)


def _torch_device(torch: ModuleType, jetson: Jetson | None) -> Finding:
    from edge_cil_runtime.network.device import best_device, cuda_failure

    try:
        torch.zeros(1).numpy()
    except RuntimeError:
        return Finding("fail", "torch", f"it was built for numpy 1; run: {pip_command('numpy<2')}")
    version = torch.__version__
    if best_device() == "cuda":
        return Finding("ok", "torch", f"{version} on {torch.cuda.get_device_name()}")
    if jetson:
        return Finding("fail", "torch", f"{version} cannot use the GPU, as with PyPI's build; {JETSON_TORCH}")
    if torch.cuda.is_available():
        remedy = "if the GPU is too old for this build, pick one for an older CUDA at pytorch.org/get-started"
        return Finding("note", "torch", f"{version} uses the CPU, as a GPU kernel fails ({cuda_failure()}); {remedy}")
    return Finding("ok", "torch", f"{version} on the CPU")


CHECKS: dict[str, Callable[[Jetson | None], Iterator[Finding]]] = {
    "cv2": _opencv,
    "av": _pyav,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "tensorrt": _tensorrt,
    "torch": _torch,
}
