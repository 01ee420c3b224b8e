"""The parity check at load, on the whole ViT-Ti in int8, which is about 25% away from torch on the test inputs."""

import numpy as np
import onnxruntime
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.backends.onnxruntime import OnnxRuntimeEncoder
from edge_cil_runtime.backends.parity import CASES, failed_cases, relative_errors, run_probes
from edge_cil_runtime.model.exports import read_exports
from tests.runtime.backends.encoding import opened, read_network


@pytest.fixture(scope="module")
def int8(real):
    """The model's folder, and its export record."""
    export = read_exports(*read_network(real)[:2])["onnxruntime"]
    assert export.precision == "int8"
    return real, export


def as_first_released(export):
    return export.model_copy(update={"own_outputs": None, "own_tolerance": 0.0})


def off_by(outputs, fraction, seed=0):
    noise = np.random.RandomState(seed).normal(size=np.shape(outputs))
    return outputs + fraction * noise * (np.linalg.norm(outputs, axis=1) / np.linalg.norm(noise, axis=1))[:, None]


def test_other_kernels_round_differently_and_pass(int8, monkeypatch):
    (folder, export), make_options = int8, onnxruntime.SessionOptions

    def unfused():
        options = make_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    monkeypatch.setattr(onnxruntime, "SessionOptions", unfused)
    with opened(folder, "onnxruntime") as encoder:
        outputs = run_probes(encoder, read_network(folder)[2])
    assert relative_errors(outputs, export.own_outputs).max() > 0.01
    assert not failed_cases(outputs, export) and not failed_cases(outputs, as_first_released(export))
    assert not failed_cases(np.array(export.references), export)  # an engine may be more exact than the export


@pytest.mark.parametrize("seed", range(5))
def test_wrong_int8_outputs_fail_with_new_and_old_records(int8, seed):
    export = int8[1]
    own = np.array(export.own_outputs)
    assert failed_cases(off_by(own, 0.35, seed), export) == list(CASES)
    for record in (export, as_first_released(export)):
        for wrong in (off_by(own, 0.6, seed), 0.4 * own, 1.6 * own, own * np.nan):
            assert failed_cases(wrong, record) == list(CASES)


def test_an_engine_that_is_60_percent_off_does_not_load(int8, monkeypatch):
    encode = OnnxRuntimeEncoder.encode
    monkeypatch.setattr(
        OnnxRuntimeEncoder, "encode", lambda *call: {"embedding": off_by(encode(*call)["embedding"], 0.6)}
    )
    with pytest.raises(EdgeCilError, match="int8 engine differs from the stored outputs"):
        edge_cil.load(int8[0], backend="onnxruntime")


def test_fp32_is_held_close_to_torch(exported):
    export = read_exports(*read_network(exported)[:2])["onnxruntime"]
    references = np.array(export.references)
    assert not failed_cases(off_by(references, 0.01), export)
    assert failed_cases(off_by(references, 0.03), export) == list(CASES)
