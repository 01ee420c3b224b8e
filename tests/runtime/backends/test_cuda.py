"""Training, the side-path and the CUDA graphs on a real GPU. They need torch and a backbone, and nothing else."""

import ctypes
import threading
from contextlib import closing

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.tensorrt import device
from edge_cil_runtime.probes import probe_pictures
from tests.conftest import FIRST_TASK, SECOND_TASK
from tests.runtime.backends.encoding import embed

torch = pytest.importorskip("torch")

from edge_cil_runtime.backends.torch import CudaGraphEncoder, TorchEncoder  # noqa: E402
from edge_cil_runtime.network import load_vit  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]

PICTURES = probe_pictures(224)


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.fixture
def loaded(trained):
    with edge_cil.load(trained, backend="torch") as model:
        yield model


def vit_of(model):
    return load_vit(model.store, model.classifier.manifest.network)


def test_training_uses_the_gpu_and_learns(tmp_path, backbone, photos):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    edge_cil.train(tmp_path / "model", photos / "first", backbone=backbone, epochs=2, rank=4)
    assert torch.cuda.max_memory_allocated() > before + 10**6
    with edge_cil.load(tmp_path / "model") as model:
        [adapter] = model.classifier.adapters.values()
        assert np.isfinite(adapter).all() and adapter[:, 4:8].any()  # the up weights start at zero
        assert edge_cil.evaluate(model, photos / "first")["accuracy"] >= 80


def test_graphs_equal_torch_on_the_cpu_through_every_switch(loaded):
    backend, reference = loaded.warm_up().backend, TorchEncoder(load_vit(loaded).cpu())
    assert isinstance(backend, CudaGraphEncoder) and backend.precision == "fp16"
    random, stored = np.random.RandomState(0), loaded.classifier.norms
    norms = [stored, *((stored * random.uniform(0.8, 1.2, stored.shape)).astype(np.float32) for _ in range(2))]
    adapters = [None, *random.normal(0, 0.2, (7, *backend.no_adapter.shape)).astype(np.float32)]
    for count in [*range(1, 2 * MAX_BATCH + 2)] * 2:
        chosen = [adapters[index] for index in random.randint(0, len(adapters), count)]
        call = PICTURES[random.randint(len(PICTURES))], norms[random.randint(len(norms))], chosen
        assert errors(embed(backend, *call), embed(reference, *call)).max() < 0.02


def test_no_frame_captures_a_graph(loaded, photos, monkeypatch):
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    assert loaded.predict(next((photos / "test" / "gear").iterdir())).passes >= 1
    backend, norms = loaded.warm_up().backend, loaded.classifier.norms
    for count in range(1, MAX_BATCH + 2):
        assert len(embed(backend, PICTURES[0], norms, [backend.no_adapter] * count)) == count


def test_a_pass_that_overflows_is_answered_in_fp32(loaded):
    backend, norms = loaded.warm_up().backend, loaded.classifier.norms
    huge = backend.no_adapter.copy()
    huge[:, -2, ::2] = 1e6  # an up bias that fp16 cannot hold
    reference = TorchEncoder(load_vit(loaded).cpu())
    for adapter in (huge, None):
        call = PICTURES[0], norms, [adapter]
        assert errors(embed(backend, *call), embed(reference, *call)).max() < 0.02


def test_a_network_that_overflows_is_captured_in_fp32(loaded):
    vit, norms = load_vit(loaded), loaded.classifier.norms
    vit.blocks[0].reduce.bias[0] = 1e5
    with closing(CudaGraphEncoder(vit, norms)) as backend:
        assert backend.precision == "fp32"
        call = PICTURES[0], norms, [None]
        assert errors(embed(backend, *call), embed(TorchEncoder(vit), *call)).max() < 0.01


def test_capture_survives_backward_passes_on_another_thread(loaded):
    vit, stored = load_vit(loaded), loaded.classifier.norms
    expected = embed(TorchEncoder(vit), PICTURES[0], stored, [None])
    running, stop, gradients = threading.Event(), threading.Event(), []

    def side_path():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                norms = vit.mean.new_tensor(stored).requires_grad_()
                vit(vit.mean.new_tensor(PICTURES), norms).square().mean().backward()
                gradients.append(norms.grad.norm().item())
                running.set()

    thread = threading.Thread(target=side_path)
    thread.start()
    try:
        assert running.wait(120)
        with closing(CudaGraphEncoder(load_vit(loaded), stored)) as backend:
            assert errors(embed(backend, PICTURES[0], stored, [None]), expected).max() < 0.02
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert np.allclose(gradients, gradients[0], rtol=0.01)


def test_the_side_path_changes_the_graphs_answers(loaded, photos):
    def confidences(**options):
        return np.array([result.top[0].confidence for result in loaded.stream(photos / "test", **options)])

    frozen = confidences(adapt="off")
    adapted = confidences(adapt="plastic", plastic=edge_cil.PlasticSettings(views=2, batch=4, lr=0.1))
    assert len(adapted) == 4 * (len(FIRST_TASK) + len(SECOND_TASK) + 2)
    assert np.isfinite(adapted).all() and not np.allclose(adapted, frozen, atol=1e-4)
    assert np.allclose(confidences(adapt="off"), frozen, atol=1e-4)


def test_the_driver_raises_a_streams_priority():
    """The one call of the TensorRT backend that goes past pycuda."""
    torch.zeros(1, device="cuda")
    stream, priority = ctypes.c_void_p(), ctypes.c_int()
    assert device.driver().cuStreamCreate(ctypes.byref(stream), device.STREAM_NON_BLOCKING) == 0
    assert device.raise_priority(stream.value) == 0
    assert device.driver().cuStreamGetPriority(stream, ctypes.byref(priority)) == 0
    assert priority.value == device.HIGH_PRIORITY
