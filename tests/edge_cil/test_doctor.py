import json
import sys
from functools import cache

import pytest

import edge_cil
from edge_cil.doctor import libraries
from edge_cil.doctor.installation import check_board, check_in_subprocess
from edge_cil.doctor.libraries import CHECKS
from edge_cil.doctor.model import check_model
from edge_cil.jetson import Jetson
from edge_cil_runtime.backends import is_installed, offline_cores
from edge_cil_runtime.backends.onnxruntime import OnnxRuntimeEncoder
from tests.boards import write_board, write_files
from tests.conftest import cli


def check_here(jetson):
    """The checks of the installation in this process, where they see the test's doubles."""
    yield from check_board(jetson) if jetson else ()
    for check in CHECKS.values():
        yield from check(jetson)


def by_subject(findings):
    return {finding.subject: f"{finding.status}: {finding.detail}" for finding in findings}


def test_a_sound_model_is_proved_on_each_backend(exported):
    findings = json.loads(cli("doctor", exported, "--json").stdout)
    proved = {one["subject"] for one in findings if one["status"] == "ok" and "stored outputs" in one["detail"]}
    assert proved == {"onnxruntime fp32", "openvino fp32", "torch"}
    assert {"av", "onnxruntime", "openvino", "torch"} <= {one["subject"] for one in findings if one["status"] == "ok"}


def test_a_damaged_graph_fails_the_command_and_is_named(model):
    [graph] = model.glob("exports/*.onnx")
    graph.write_bytes(graph.read_bytes()[:-1])
    result = cli("doctor", model, status=1)
    assert f"{graph} is damaged" in result.stdout and "ok    openvino fp32" in result.stdout
    assert result.stderr == "error: these checks failed: onnxruntime fp32\n"


def test_what_is_no_model_or_has_no_engine_here_fails(tmp_path, trained, monkeypatch):
    assert "is not a model" in by_subject(check_model(tmp_path))["model"]
    assert "only an export stores outputs" in by_subject(check_model(trained))["torch"]
    monkeypatch.setitem(sys.modules, "torch", None)
    assert by_subject(check_model(trained))["model"].startswith("fail: no export of it runs here")


@pytest.mark.parametrize(
    ("fault", "refit", "plain"),
    [
        (None, "ok: within", "ok: within"),
        ("refits ignored", "a change of LayerNorm has no effect; if the input form passes", "ok: within"),
        ("blind", "another picture has no effect", "another picture has no effect"),
    ],
)
def test_each_form_of_the_tensorrt_engine_is_proved_apart(doubles, jetson_model, fault, refit, plain):
    doubles.trt._faults.add(fault)
    found = by_subject(check_model(jetson_model))
    assert refit in found["tensorrt fp16 refit"] and plain in found["tensorrt fp16 input"]


def test_an_adapter_that_is_ignored_and_a_change_that_stays_are_caught(exported, monkeypatch):
    embed, changed = OnnxRuntimeEncoder.encode, []

    def faulty(self, pixels, norms, adapters):
        changed.append(norms)
        return embed(self, pixels, changed[:2][-1], [None])

    monkeypatch.setattr(OnnxRuntimeEncoder, "encode", faulty)
    found = by_subject(check_model(exported))["onnxruntime fp32"]
    assert "differs from the stored outputs on an adapter switch" in found and "a change is not undone" in found


def test_the_usual_traps_on_a_jetson_each_name_the_fix(tmp_path, monkeypatch):
    import torch

    jetson = Jetson.find(write_board(tmp_path, "Orin Nano"))
    files = {"var/lib/nvpmodel/status": "pmode:0000", "sys/class/video4linux/video0/name": "vi-output, imx219 9-0010"}
    write_files(tmp_path, files)
    monkeypatch.setattr(libraries, "has_gstreamer", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    found = by_subject(check_here(jetson))
    cures = {
        "board": ("ok", "L4T 36.4.3"),
        "power mode": ("note", "15W; sudo nvpmodel"),
        "clocks": ("note", "jetson_clocks"),
        "camera": ("note", "--camera csi:N"),
        "cv2": ("fail", "pip uninstall opencv-python"),
        "tensorrt": ("fail", "apt install nvidia-jetpack"),
        "torch": ("fail", "NVIDIA's torch for this JetPack"),
    }
    for subject, (status, cure) in cures.items():
        assert found[subject].startswith(status) and cure in found[subject]
    write_files(tmp_path, {"usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""})
    assert "JetPack's is hidden" in by_subject(check_here(jetson))["tensorrt"]
    old = Jetson.find(write_board(tmp_path / "old", "AGX Xavier"))
    assert "flash JetPack 6.1" in by_subject(check_here(old))["board"]


def test_tensorrt_must_be_recent_and_find_a_gpu(doubles, monkeypatch):
    doubles.cuda._machine["gpus"] = 0
    assert "fail: the tensorrt backend finds no GPU" in by_subject(check_here(None))["tensorrt"]
    doubles.cuda._machine["gpus"] = 1
    assert by_subject(check_here(None))["tensorrt"].startswith("ok: 10.3.0 on Double")
    monkeypatch.setattr(doubles.trt, "__version__", "8.6.2")
    assert "fail: TensorRT 8.6.2 is older" in by_subject(check_here(None))["tensorrt"]


@pytest.mark.parametrize(
    ("cause", "cure"),
    [
        ("libGL.so.1: cannot open shared object file", "--no-deps opencv-python-headless"),
        ("numpy.core.multiarray failed to import", "pip install 'numpy<2'"),
        ("/lib/libGLdispatch.so.0: cannot allocate memory in static TLS block", "LD_PRELOAD=/lib/libGLdispatch.so.0"),
        ("libcudss.so.0: cannot open shared object file", "cuDSS"),
        ("libnvdla_compiler.so: cannot open shared object file", "apt install nvidia-l4t-dla-compiler"),
    ],
)
def test_a_module_that_cannot_be_imported_names_the_fix(tmp_path, monkeypatch, cause, cure):
    write_files(tmp_path, {"cv2.py": f"raise ImportError({cause!r})"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    assert is_installed("cv2") and cure in by_subject(check_here(None))["cv2"]


def test_two_builds_of_onnxruntime_in_one_place_are_caught(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime-gpu"):
        write_files(tmp_path, {f"{name.replace('-', '_')}-1.20.dist-info/METADATA": f"Name: {name}\nVersion: 1.20"})
    monkeypatch.syspath_prepend(tmp_path)
    assert "overwrite each other" in by_subject(check_here(None))["onnxruntime"]


@pytest.fixture
def aborting_onnxruntime(tmp_path, monkeypatch):
    abort = (
        "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.write(2, b'Assertion'); os.abort()"
    )
    write_files(tmp_path, {"onnxruntime.py": abort})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_an_abort_is_survived_and_names_the_power_mode_only_if_cores_are_off(tmp_path, aborting_onnxruntime):
    jetson = Jetson.find(write_board(tmp_path, "Orin NX"))
    write_files(tmp_path, {"var/lib/nvpmodel/status": "pmode:0000", "sys/devices/system/cpu/present": "0-7"})
    for online, blamed in (("0-7", False), ("0-3", True)):
        write_files(tmp_path, {"sys/devices/system/cpu/online": online})
        found = by_subject(check_in_subprocess("onnxruntime", jetson))["onnxruntime"]
        assert found.startswith("fail: it crashes (Aborted): Assertion")
        assert ("the power mode 15W switches some off" in found) == blamed


def test_a_model_is_not_loaded_into_an_onnxruntime_that_would_abort(exported, aborting_onnxruntime, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(offline_cores, "has_offline_cores", lambda: True)
    offline_cores.check_onnxruntime_imports.cache_clear()
    with pytest.raises(edge_cil.EdgeCilError, match="cores are offline"):
        edge_cil.load(exported, backend="onnxruntime")


def test_a_gpu_whose_kernels_fail_is_left_for_the_cpu_with_one_message(monkeypatch):
    import torch

    from edge_cil_runtime.network import device

    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")

    messages = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(device, "cuda_failure", cache(device.cuda_failure.__wrapped__))
    monkeypatch.setattr(device.log, "warning", lambda text, cause: messages.append(text % cause))
    assert device.best_device() == device.best_device() == "cpu"
    assert len(messages) == 1 and "(CUDA error: no kernel image is available), so it uses the CPU" in messages[0]
    assert by_subject(CHECKS["torch"](None))["torch"].startswith("note")
