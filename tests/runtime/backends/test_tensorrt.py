"""What only the TensorRT backend does, tested on the doubles."""

import gc
import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.backends.tensorrt import build, device
from tests.doubles import cuda, trt
from tests.runtime.backends.encoding import PICTURES, embed, opened, read_network

pytestmark = pytest.mark.usefixtures("doubles")

PICTURE = PICTURES[1]


def served_by(folder, backend="tensorrt"):
    with opened(folder, backend) as encoder:
        return f"{encoder.name} {encoder.precision} {encoder.layernorm}"


@pytest.fixture
def encoder(jetson_model):
    with opened(jetson_model, "auto") as encoder:
        yield encoder


@pytest.fixture
def stored(jetson_model):
    return read_network(jetson_model)[2]


def test_a_switch_costs_one_refit_and_the_same_arrays_cost_none(encoder, stored):
    adapted, (first, second) = stored * 1.1, (encoder.no_adapter + 0.1, encoder.no_adapter - 0.1)
    embed(encoder, PICTURE, stored, [first, second])
    cuda._calls.clear()
    embed(encoder, PICTURE, stored, [first, second])
    assert cuda._calls == {"htod": 1, "execute": 1, "dtoh": 1}
    cuda._calls.clear()
    encoder.encode(PICTURES[:2], stored, [first, second], ["embedding", "patches"])
    assert cuda._calls == {"htod": 1, "execute": 1, "dtoh": 2}
    cuda._calls.clear()
    for _ in range(3):
        embed(encoder, PICTURE, adapted, [None])
        embed(encoder, PICTURE, stored, [second])
    assert cuda._calls == {"htod": 18, "refit": 6, "execute": 6, "dtoh": 6}  # and nothing is allocated


def test_no_frame_allocates_even_for_adapters_that_it_has_never_seen(encoder, stored):
    cuda._calls.clear()
    embed(encoder, PICTURE, stored.copy(), [encoder.no_adapter.copy() for _ in range(3)])
    assert cuda._calls == {"htod": 5, "refit": 1, "execute": 1, "dtoh": 1}


def test_every_kernel_runs_on_the_high_priority_stream(encoder):
    assert encoder._stream._priority < 0 and encoder._stream._flags == device.STREAM_NON_BLOCKING
    assert not encoder._engine._uses_aux_streams


def test_a_failed_refit_restores_the_last_good_values(encoder, stored):
    good = stored * 1.1
    before = embed(encoder, PICTURE, good, [None])
    trt._faults.add("one refit fails")
    with pytest.raises(EdgeCilError, match="could not refit LayerNorm: the refit failed part way"):
        embed(encoder, PICTURE, good * 2, [None])
    cuda._calls.clear()
    assert np.array_equal(embed(encoder, PICTURE, good, [None]), before) and not cuda._calls["refit"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e5])
def test_values_that_fp16_cannot_hold_never_reach_the_engine(encoder, stored, value):
    before, broken = embed(encoder, PICTURE, stored, [None]), stored.copy()
    broken[3, 7] = value
    with pytest.raises(EdgeCilError, match="do not fit"):
        embed(encoder, PICTURE, broken, [None])
    assert np.array_equal(embed(encoder, PICTURE, stored, [None]), before)


def test_a_failed_pass_is_named_and_the_next_one_is_right(encoder, stored):
    before = embed(encoder, PICTURE, stored, [None])
    trt._faults.add("no execution")
    with pytest.raises(EdgeCilError, match="could not run the engine: Error Code 1"):
        embed(encoder, PICTURE, stored, [None])
    trt._faults.clear()
    assert np.array_equal(embed(encoder, PICTURE, stored, [None]), before)


def test_closing_frees_all_device_and_pinned_memory(jetson_model):
    gc.collect()
    before = len(cuda._allocations), len(cuda._pinned), len(cuda._streams)
    with opened(jetson_model, "tensorrt") as encoder:
        assert len(cuda._allocations) > before[0]
    assert encoder and (len(cuda._allocations), len(cuda._pinned), len(cuda._streams)) == before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refits ignored", "differs from the stored outputs on a change of LayerNorm"),
        ("missing weights", "without tmp_weight_2"),
        ("no refittable build", "could not find any implementation"),
    ],
)
def test_layernorm_as_an_input_takes_over_from_a_bad_refit(jetson_model, caplog, fault, cause):
    trt._faults.add(fault)
    assert served_by(jetson_model) == "tensorrt fp16 input"
    assert cause in caplog.text


def test_a_failed_build_is_tried_again_only_by_export(jetson_model, caplog):
    trt._faults.add("no refittable build")
    served_by(jetson_model)
    trt._faults.clear()
    caplog.clear()
    assert served_by(jetson_model) == "tensorrt fp16 input"
    assert trt._attempts == ["refit", "input"]
    assert "could not find any implementation" in caplog.text
    assert f"run: edge-cil export {jetson_model} --target tensorrt" in caplog.text
    edge_cil.export(jetson_model, target="tensorrt")
    assert served_by(jetson_model) == "tensorrt fp16 refit"


def test_a_failure_of_every_engine_is_not_remembered(jetson_model):
    trt._faults.add("no build")
    with pytest.raises(EdgeCilError):
        served_by(jetson_model)
    trt._faults.clear()
    assert served_by(jetson_model) == "tensorrt fp16 refit"


def test_fp32_takes_over_from_a_wrong_fp16_engine(jetson_model, photos):
    trt._faults.add("blind in fp16")
    assert served_by(jetson_model) == "tensorrt fp32 refit"
    cuda._calls.clear()
    with edge_cil.load(jetson_model) as model:
        assert model.predict(photos / "first/gear/000.jpg").label == "gear"
    assert trt._attempts == ["refit", "input", "refit"] and cuda._calls["Refitter"] == 1


@pytest.fixture
def ctrl_c():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("callback", ["phase_start", "log", "step_complete"])
def test_ctrl_c_in_any_callback_stops_the_build_and_starts_no_other(jetson_model, monkeypatch, callback):
    call_back, progress_monitor, events = trt._call_back, build._progress_monitor, []
    monkeypatch.setattr(build, "_progress_monitor", lambda *both: events.append(both[1]) or progress_monitor(*both))

    def interrupt_first(method, *arguments):
        def interrupted():
            if method.__name__ == callback and not events[0].is_set():
                signal.raise_signal(signal.SIGINT)
                events[0].wait(30)
            return method(*arguments)

        return call_back(interrupted)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trt, "_call_back", interrupt_first)
        served_by(jetson_model, "auto")
    assert trt._attempts == ["refit"] and not trt._builds
    assert served_by(jetson_model) == "tensorrt fp16 refit"


@pytest.mark.parametrize(("fault", "cause"), [("blind", "the stored outputs"), ("no build", "could not build")])
def test_a_wrong_engine_never_serves(jetson_model, exported, caplog, fault, cause):
    shutil.copytree(exported / "exports", jetson_model / "exports", dirs_exist_ok=True)
    trt._faults.add(fault)
    with pytest.raises(EdgeCilError, match=cause):
        served_by(jetson_model)
    assert served_by(jetson_model, "auto") in ("openvino fp32 input", "onnxruntime fp32 input")
    assert "trying the next backend" in caplog.text


@pytest.mark.parametrize("version", ["8.6.2", "10.0.1"])
def test_an_old_tensorrt_is_refused_with_a_remedy(jetson_model, monkeypatch, version):
    monkeypatch.setattr(trt, "__version__", version)
    with pytest.raises(EdgeCilError, match=rf"{version} is older than 10.3.*JetPack 6.1"):
        served_by(jetson_model)


def test_a_missing_gpu_or_pycuda_is_named(jetson_model, monkeypatch):
    cuda._machine["gpus"] = 0
    with pytest.raises(EdgeCilError, match=r"finds no GPU .*no CUDA-capable device"):
        served_by(jetson_model)
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(EdgeCilError, match=r"cannot import pycuda.*install.sh"):
        served_by(jetson_model)


def test_an_engine_is_built_once_for_each_tensorrt_gpu_and_option(jetson_model, photos, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "edge_cil")
    monkeypatch.setattr(build, "PROGRESS_INTERVAL", 0)
    with edge_cil.load(jetson_model) as model:
        model.teach("key", photos / "extra" / "key")
    served_by(jetson_model)
    assert trt._builds == [b""] and "Building engine, step 1 of 1" in caplog.text
    edge_cil.export(jetson_model, layernorm="input")
    assert served_by(jetson_model) == "tensorrt fp16 input"
    assert trt._builds == [b"", b"timed;"]
    monkeypatch.setattr(trt, "__version__", "10.16.2.1")
    served_by(jetson_model)
    cuda._machine["name"] = "Another"
    device.open_device.cache_clear()
    served_by(jetson_model)
    assert trt._builds == [b"", b"timed;", b"", b""]


def test_a_damaged_or_refused_cache_only_costs_a_build(jetson_model):
    served_by(jetson_model)
    for path in (*jetson_model.rglob("*.engine"), *jetson_model.rglob("*.timings")):
        path.write_bytes(path.read_bytes()[:-3])
    served_by(jetson_model)
    trt._faults.update({"one engine refused", "timings refused"})
    served_by(jetson_model)
    served_by(jetson_model)
    assert trt._builds == [b""] * 3 and len(list(jetson_model.rglob("*.engine"))) == 1


def test_a_cache_that_cannot_be_written_is_only_a_warning(jetson_model, caplog):
    (jetson_model / "cache").touch()
    assert served_by(jetson_model) == "tensorrt fp16 refit"
    assert "built again at the next start" in caplog.text


def test_a_device_with_no_torch_builds_the_engine_and_answers(jetson_model, photos):
    device = (
        "import sys, pytest; sys.modules.update(torch=None, timm=None); from tests import doubles; "
        "doubles.install(pytest.MonkeyPatch()); from edge_cil.cli import main; main()"
    )

    def run(*arguments):
        command = [sys.executable, "-c", device, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], timeout=300)
        assert result.returncode == 0, result.stderr
        return result

    exporting = run("export", jetson_model)
    assert "tensorrt fp16 refit" in exporting.stdout and "building" in exporting.stderr
    predicting = run("predict", jetson_model, min((photos / "first" / "gear").iterdir()))
    assert "\tgear" in predicting.stdout and "building" not in predicting.stderr
