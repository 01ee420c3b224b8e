"""One suite for every backend. On a machine with a GPU: pytest -m gpu tests/runtime/backends"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.backends import is_installed, open_encoder
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.proof import failed_cases, run_probes
from edge_cil_runtime.model.exports import read_exports
from edge_cil_runtime.probes import probe_pictures

PICTURES = probe_pictures(224)
BACKENDS = [
    "onnxruntime",
    "openvino",
    "torch",
    "tensorrt refit double",
    "tensorrt input double",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("tensorrt refit", "tensorrt input", "torch cuda")),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Kept for the module, since a real engine takes minutes to build."""
    return tmp_path_factory.mktemp("backends")


@pytest.fixture(params=BACKENDS)
def model(request, folders, exported, caplog):
    name, *words = request.param.split()
    folder = folders / request.param
    if "double" in words:
        request.getfixturevalue("doubles")
    if not is_installed(name):
        pytest.skip(f"{name} is not installed")
    if name == "torch" and pytest.importorskip("torch").cuda.is_available() != ("cuda" in words):
        pytest.skip("torch runs on the other kind of device here")
    if not folder.exists():
        shutil.copytree(request.getfixturevalue("portable") if name == "tensorrt" else exported, folder)
        if name == "tensorrt":
            edge_cil.export(folder, target=name, layernorm=words[0])
    with edge_cil.load(folder, backend=name) as loaded:
        backend = loaded.warm_up().backend
        assert (backend.name, backend.layernorm) == (name, "refit" if "refit" in words else "input")
        yield loaded
    assert not [record for record in caplog.get_records("setup") if record.levelno >= logging.WARNING]


@pytest.fixture(scope="module")
def reference(exported):
    """Held to torch by the first test below, and there where torch is not."""
    with edge_cil.load(exported, backend="onnxruntime") as loaded:
        yield loaded


def assert_close(found, expected):
    assert found.dtype == np.float32 and found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 0.02


def random_calls(model, counts):
    """Calls that come back to the same few arrays in any order, as adaptation and the cascade do."""
    random, stored = np.random.RandomState(0), model.classifier.norms
    norms = [stored, *((stored * random.uniform(0.8, 1.2, stored.shape)).astype(np.float32) for _ in range(2))]
    shape = model.classifier.manifest.network.adapter_shape
    adapters = [None, *random.normal(0, 0.2, (4, *shape)).astype(np.float32)]
    for array in (*norms, *adapters[1:]):
        array.flags.writeable = False
    return [
        (PICTURES[random.randint(4)], norms[random.randint(3)], [adapters[one] for one in random.randint(0, 5, count)])
        for count in counts
    ]


def test_the_probes_give_torchs_stored_outputs(model, reference):
    export = read_exports(reference.store, reference.classifier.manifest.network)["onnxruntime"]
    outputs = run_probes(model.warm_up().backend, model.classifier.norms)
    assert not failed_cases(outputs, export)
    assert_close(outputs, np.array(export.references))


def test_any_order_of_switches_gives_what_each_call_asked_for(model, reference):
    calls = random_calls(model, [MAX_BATCH + 2, 1, 1, 1, 2, 1, MAX_BATCH, 3, 1, 1])
    results = [model.warm_up().embed(*call) for call in calls]  # all held, so that a reused buffer would show
    for call, result in zip(calls, results, strict=True):
        assert_close(result, reference.warm_up().embed(*call))


def test_a_picture_may_lie_in_memory_in_any_way(model):
    engine, norms, flipped = model.warm_up(), model.classifier.norms, PICTURES[1][::-1, :, ::-1]
    assert np.array_equal(engine.embed(flipped, norms, [None]), engine.embed(flipped.copy(), norms, [None]))


def test_threads_share_it(model, reference):
    calls, engine = random_calls(model, [1, 2] * 4), model.warm_up()
    with ThreadPoolExecutor(4) as pool:
        for call, result in zip(calls, pool.map(lambda call: engine.embed(*call), calls), strict=True):
            assert_close(result, reference.warm_up().embed(*call))


def test_it_answers_photos_as_the_others_do(model, reference, photos):
    for path in sorted((photos / "test").glob("*/*"))[::4]:
        found, expected = (
            {candidate.label: candidate.confidence for candidate in one.predict(path).top} for one in (model, reference)
        )
        assert found == pytest.approx(expected, abs=0.03)


def test_adaptation_reaches_the_engine_and_leaves_no_trace(model, reference, photos):
    pytest.importorskip("torch")

    def embeddings(loaded, **options):
        return np.stack(
            [shot.answer.embedding for shot, _ in loaded.stream(photos / "test" / "key", **options).results()]
        )

    plastic = {"adapt": "plastic", "plastic": edge_cil.PlasticSettings(views=2, batch=4, lr=0.3)}
    frozen, adapted = embeddings(model), embeddings(model, **plastic)
    expected = embeddings(reference, **plastic) - embeddings(reference)
    assert np.linalg.norm(expected) > 0
    assert np.linalg.norm(adapted - frozen - expected) < 0.3 * np.linalg.norm(expected)
    assert np.array_equal(embeddings(model), frozen)


def test_one_engine_outlives_another_that_is_closed_on_another_thread(model):
    engine, classifier = model.warm_up(), model.classifier
    call = PICTURES[0], classifier.norms, [None]
    before = engine.embed(*call)
    other = open_encoder(model.store, classifier.manifest.network, classifier.norms, engine.backend.name)
    with closing(other), ThreadPoolExecutor(1) as pool:  # closing twice does no harm
        pool.submit(other.encode, [PICTURES[1]], 2 * classifier.norms, [None]).result()
        pool.submit(other.close).result()
    assert np.array_equal(engine.embed(*call), before)


def test_openvino_leaves_another_users_cache_alone(tmp_path, exported, photos, monkeypatch):
    folder = shutil.copytree(exported, tmp_path / "model")
    cache = folder / "cache" / "openvino"
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir(parents=True)
    monkeypatch.setattr("os.access", lambda path, _: path != cache)  # tests may run as root, who can write anywhere
    with edge_cil.load(folder, backend="openvino") as loaded:
        assert loaded.predict(photos / "first/gear/000.jpg").label == "gear"
    assert not any(cache.iterdir())
