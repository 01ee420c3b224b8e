"""Training, adaptation and the CUDA graphs on a real GPU. They need only torch and a backbone."""

import ctypes
import threading
from contextlib import closing

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.tensorrt import device
from tests.conftest import FIRST_TASK, SECOND_TASK
from tests.runtime.backends.encoding import PICTURES, embed, opened, random_calls, read_network, worst_error

torch = pytest.importorskip("torch")

from edge_cil_runtime.backends.torch import CudaGraphEncoder, TorchEncoder  # noqa: E402
from edge_cil_runtime.network import load_backbone  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]


@pytest.fixture
def encoder(trained):
    with opened(trained, "torch") as encoder:
        yield encoder


@pytest.fixture
def norms(trained):
    return read_network(trained)[2]


def vit_of(folder):
    return load_backbone(*read_network(folder)[:2])


def test_training_uses_the_gpu_and_learns(tmp_path, backbone, photos):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    edge_cil.train(tmp_path / "model", photos / "first", backbone=backbone, epochs=2, rank=4)
    assert torch.cuda.max_memory_allocated() > before + 10**6
    with edge_cil.load(tmp_path / "model") as model:
        [adapter] = model.classifier.adapters.values()
        assert np.isfinite(adapter).all() and adapter[:, 4:8].any()  # the up weights start at zero
        assert edge_cil.evaluate(model, photos / "first")["accuracy"] >= 80


def test_every_graph_equals_torch_on_the_cpu(trained, encoder, norms):
    assert isinstance(encoder, CudaGraphEncoder) and encoder.precision == "fp16"
    reference, outputs = TorchEncoder(vit_of(trained).cpu()), ["embedding", "patches"]
    for pictures, values, adapters in random_calls(encoder.network, norms, range(1, MAX_BATCH + 3)):
        for chosen in (adapters, [None] * len(adapters)):
            found = encoder.encode(pictures, values, chosen, outputs)
            for name, expected in reference.encode(pictures, values, chosen, outputs).items():
                assert worst_error(found[name], expected) < 0.02


def test_no_frame_captures_a_graph_or_allocates(encoder, norms, monkeypatch):
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for count in range(1, MAX_BATCH + 2):
        new_adapters = [encoder.no_adapter.copy() for _ in range(count)]
        assert len(embed(encoder, PICTURES[0], norms.copy(), new_adapters)) == count
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_only_the_pass_that_overflows_is_repeated_in_fp32(trained, encoder, norms):
    huge = encoder.no_adapter.copy()
    huge[:, -2, ::2] = 1e6  # an up bias that FP16 cannot hold
    call = PICTURES[0], norms, [huge, None]
    found = embed(encoder, *call)
    assert worst_error(found, embed(TorchEncoder(vit_of(trained).cpu()), *call)) < 0.02
    assert np.array_equal(found[1], embed(encoder, PICTURES[0], norms, [encoder.no_adapter + 0.1, None])[1])


def test_a_network_that_overflows_is_captured_in_fp32(trained, norms):
    vit, call = vit_of(trained), (PICTURES[0], norms, [None])
    vit.blocks[0].reduce.bias[0] = 1e5
    with closing(CudaGraphEncoder(vit, norms)) as encoder:
        assert encoder.precision == "fp32"
        assert worst_error(embed(encoder, *call), embed(TorchEncoder(vit), *call)) < 0.01


def test_capture_survives_backward_passes_on_another_thread(trained, norms):
    vit = vit_of(trained)
    expected = embed(TorchEncoder(vit), PICTURES[0], norms, [None])
    running, stop, gradients = threading.Event(), threading.Event(), []

    def adapt():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                tuned = vit.mean.new_tensor(norms).requires_grad_()
                vit(vit.mean.new_tensor(np.stack(PICTURES)), tuned).square().mean().backward()
                gradients.append(tuned.grad.norm().item())
                running.set()

    thread = threading.Thread(target=adapt)
    thread.start()
    try:
        assert running.wait(120)
        with opened(trained, "torch") as encoder:
            assert worst_error(embed(encoder, PICTURES[0], norms, [None]), expected) < 0.02
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert np.allclose(gradients, gradients[0], rtol=0.01)


def test_adaptation_changes_the_answers_and_leaves_no_trace(trained, photos):
    with edge_cil.load(trained, backend="torch") as model:

        def confidences(**options):
            return np.array([result.top[0].confidence for result in model.stream(photos / "test", **options)])

        frozen = confidences(adapt="off")
        adapted = confidences(adapt="plastic", plastic=edge_cil.PlasticSettings(views=2, batch=4, lr=0.1))
        again = confidences(adapt="off")
    assert len(adapted) == 4 * (len(FIRST_TASK) + len(SECOND_TASK) + 2)
    assert np.isfinite(adapted).all() and np.abs(adapted - frozen).max() > 1e-4 + 3 * np.abs(again - frozen).max()
    assert np.allclose(again, frozen, atol=0.01)  # the batches, and so FP16's rounding, may differ between runs


def test_the_driver_raises_a_streams_priority():
    """This is the TensorRT backend's only call that bypasses pycuda."""
    torch.zeros(1, device="cuda")
    stream, priority = ctypes.c_void_p(), ctypes.c_int()
    assert device.driver().cuStreamCreate(ctypes.byref(stream), device.STREAM_NON_BLOCKING) == 0
    assert device.raise_priority(stream.value) == 0
    assert device.driver().cuStreamGetPriority(stream, ctypes.byref(priority)) == 0
    assert priority.value == device.HIGH_PRIORITY
