"""One suite for every backend. On a machine with a GPU, run: pytest -m gpu tests/runtime/backends"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.backends import is_installed
from edge_cil_runtime.backends.gpu import MAX_BATCH
from tests.runtime.backends.encoding import PICTURES, embed, opened, random_calls, read_network, worst_error

workstation, gpu = pytest.mark.workstation, pytest.mark.gpu
BACKENDS = [
    "onnxruntime fp32",
    "openvino fp32",
    pytest.param("onnxruntime int8", marks=workstation),
    pytest.param("openvino int8", marks=workstation),
    pytest.param("torch fp32", marks=workstation),
    "tensorrt fp16 refit double",
    "tensorrt fp16 input double",
    pytest.param("tensorrt fp16 refit", marks=gpu),
    pytest.param("tensorrt fp16 input", marks=gpu),
    pytest.param("torch fp16", marks=[gpu, workstation]),
]
ALLOWED_ERROR = {"fp32": 0.001, "fp16": 0.02, "int8": 0.3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Exports are kept for the whole module, since a real engine takes minutes to build."""
    return tmp_path_factory.mktemp("backends")


@pytest.fixture(params=BACKENDS)
def folder(request, folders):
    name, precision, *options = request.param.split()
    if "double" in options:
        request.getfixturevalue("doubles")
    if not is_installed(name):
        pytest.skip(f"{name} is not installed")
    if name == "torch" and pytest.importorskip("torch").cuda.is_available() != (precision == "fp16"):
        pytest.skip("torch runs on the other kind of device here")
    folder = folders / request.param
    if not folder.exists():
        source = "portable" if name == "tensorrt" else "trained" if name == "torch" else "exported"
        shutil.copytree(request.getfixturevalue(source), folder)
        if name == "tensorrt":
            edge_cil.export(folder, target=name, layernorm=options[0])
        elif precision == "int8":
            edge_cil.export(folder, data=request.getfixturevalue("photos") / "first", target=name, precision="int8")
    return folder


@pytest.fixture
def encoder(folder, caplog):
    name, precision, *options = folder.name.split()
    caplog.clear()
    with opened(folder, name) as encoder:
        assert (encoder.name, encoder.precision) == (name, precision)
        assert encoder.layernorm == ("refit" if "refit" in options else "input")
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        yield encoder


@pytest.fixture
def norms(folder):
    return read_network(folder)[2]


@pytest.fixture(scope="module")
def reference(request):
    """Torch on the CPU. A device has no torch, so there it is the FP32 export, which a workstation checks here."""
    if not is_installed("torch"):
        with opened(request.getfixturevalue("exported"), "onnxruntime") as encoder:
            yield encoder
        return
    from edge_cil_runtime.backends.torch import TorchEncoder
    from edge_cil_runtime.network import load_backbone

    yield TorchEncoder(load_backbone(*read_network(request.getfixturevalue("trained"))[:2]).cpu())


def test_each_pass_gets_its_own_picture_adapter_and_layernorm_values(encoder, norms, reference):
    encoder.prepare_for_batches()
    calls = random_calls(encoder.network, norms, [MAX_BATCH + 2, 1, 1, 2, 1, 3, 1])
    outputs = ["patches", "embedding"]
    results = [encoder.encode(*call, outputs) for call in calls]  # all are kept, so that a reused buffer would show
    for call, result in zip(calls, results, strict=True):
        for name, expected in reference.encode(*call, outputs).items():
            assert worst_error(result[name], expected) < ALLOWED_ERROR[encoder.precision]


def test_a_result_does_not_depend_on_the_rest_of_its_batch(encoder, norms):
    [(pictures, norms, adapters)] = random_calls(encoder.network, norms, [MAX_BATCH + 1])
    pictures[1], pictures[2] = np.zeros_like(pictures[0]), np.full_like(pictures[0], 255)  # these widen int8's range
    alone = np.concatenate([embed(encoder, one, norms, [own]) for one, own in zip(pictures, adapters, strict=True)])
    # A GPU picks its kernels by the batch size, which changes FP16's rounding. Nothing else may change.
    allowed = 0.005 if encoder.precision == "fp16" else 1e-5
    encoder.prepare_for_batches()
    for size in (2, 3, MAX_BATCH + 1):
        together = encoder.encode(pictures[:size], norms, adapters[:size])["embedding"]
        assert worst_error(together, alone[:size]) <= allowed
    first, other = (encoder.encode([pictures[0], one], norms, adapters[:2])["embedding"] for one in pictures[1:3])
    assert np.array_equal(first[0], other[0]) and not np.array_equal(first[1], other[1])


def test_it_takes_any_call_that_the_interface_allows(encoder, norms):
    flipped = PICTURES[1][::-1, :, ::-1]
    expected = embed(encoder, flipped.copy(), norms, [None])
    assert np.array_equal(embed(encoder, flipped, norms, [None]), expected)
    assert np.array_equal(encoder.encode([flipped], norms, [None], ["embedding", "patches"])["embedding"], expected)
    assert list(encoder.encode([flipped], norms, [None])) == ["embedding"]
    assert list(encoder.encode([flipped], norms, [None], ["patches"])) == ["patches"]
    assert encoder.encode([], norms, [])["embedding"].shape == (0, expected.shape[1])
    with pytest.raises(EdgeCilError, match="no attention output"):
        encoder.encode([flipped], norms, [None], ["attention"])


def test_an_encoder_outlives_another_that_is_closed_on_another_thread(folder, encoder, norms):
    before = embed(encoder, PICTURES[0], norms, [None])
    with opened(folder, encoder.name) as other, ThreadPoolExecutor(1) as pool:  # so it is also closed twice
        pool.submit(embed, other, PICTURES[1], 2 * norms, [None]).result()
        pool.submit(other.close).result()
    assert np.array_equal(embed(encoder, PICTURES[0], norms, [None]), before)


def test_a_model_answers_photos_through_it(folder, photos):
    with edge_cil.load(folder, backend=folder.name.split()[0]) as model:
        for path in sorted((photos / "first").glob("*/000.jpg")):
            assert model.predict(path).label == path.parent.name
