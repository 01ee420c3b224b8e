"""How the CPU encoders use the cores."""

import shutil
import threading

import numpy as np
import pytest

from edge_cil_runtime.backends import cpu
from edge_cil_runtime.backends.onnxruntime import OnnxRuntimeEncoder
from tests.runtime.backends.encoding import PICTURES, embed, opened, read_network
from tests.stored import copy_stored, pictures


@pytest.fixture
def folder(tmp_path):
    return copy_stored(tmp_path / "model")


@pytest.fixture
def engines_used(monkeypatch):
    """On a machine with four cores, record for each pass how many threads its engine was loaded for."""
    load, used, all_four = OnnxRuntimeEncoder._load, [], threading.Barrier(4, timeout=30)

    def recording(encoder, callers):
        engine, waits = load(encoder, callers), iter(range(4))

        def run(*arguments):
            used.append(callers)
            if callers > 1 and next(waits, None) is not None:
                all_four.wait()  # the first four passes can finish only if they really run at the same time
            return engine(*arguments)

        return run

    for module in ("cpu", "onnxruntime"):
        monkeypatch.setattr(f"edge_cil_runtime.backends.{module}.cores", lambda: 4)
    monkeypatch.setattr(OnnxRuntimeEncoder, "_load", recording)
    return used


def encode(encoder, folder, count):
    return encoder.encode(pictures("red", count), read_network(folder)[2], [None] * count)["embedding"]


def test_a_batch_runs_one_picture_on_each_core_and_a_small_remainder_on_all(folder, engines_used):
    with opened(folder, "onnxruntime") as encoder:
        encoder.prepare_for_batches()
        for count, expected in {4: [4] * 4, 1: [1], 2: [1, 1], 3: [4] * 3, 9: [4] * 8 + [1]}.items():
            engines_used.clear()
            encode(encoder, folder, count)
            assert engines_used == expected


def test_only_a_long_job_loads_the_throughput_engine(folder, engines_used):
    with opened(folder, "onnxruntime") as encoder:
        embed(encoder, pictures("red")[0], read_network(folder)[2], [None] * 2 * cpu.PICTURES_BEFORE_LOADING)
        encode(encoder, folder, 12)
        assert encoder._loading is None
        encode(encoder, folder, cpu.PICTURES_BEFORE_LOADING)
        encoder._loading.result()
        encode(encoder, folder, 4)
        assert engines_used[-4:] == [4] * 4


def test_batches_still_run_after_a_new_export_has_replaced_the_files(folder, engines_used, caplog):
    with opened(folder, "onnxruntime") as encoder:
        before = encode(encoder, folder, 4)
        shutil.rmtree(folder / "exports")
        encoder.prepare_for_batches()
        assert np.array_equal(encode(encoder, folder, 4), before)
    assert "one picture at a time" in caplog.text


def test_openvino_leaves_another_users_cache_alone(model, monkeypatch):
    pytest.importorskip("openvino")
    cache = model / "cache" / "openvino"
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir(parents=True)
    monkeypatch.setattr("os.access", lambda path, _: path != cache)  # tests may run as root, who can write anywhere
    with opened(model, "openvino") as encoder:
        assert np.isfinite(embed(encoder, PICTURES[0], read_network(model)[2], [None])).all()
    assert not any(cache.iterdir())
