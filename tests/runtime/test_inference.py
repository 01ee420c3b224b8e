"""The queue's order, with an encoder that records its batches and runs only when it is allowed to."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from edge_cil_runtime import inference
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.inference import TIMED_PASSES, InferenceQueue, Job, PassTimes, Priority
from tests.rig import until

STORED, ADAPTED = np.zeros(1), np.ones(1)


class Recorder:
    name, precision, max_batch = "recording", "fp32", 2

    def __init__(self):
        self.batches, self.running = [], threading.Event()
        self.running.set()

    def encode(self, pictures, norms, adapters, outputs):
        self.batches.append([picture.item() for picture in pictures])
        self.running.wait()
        return {name: np.stack(pictures) + norms for name in outputs}


@pytest.fixture
def rig():
    encoder = Recorder()
    queue = InferenceQueue(encoder)

    def waiting():
        return sum(map(len, queue._waiting.values())) + sum(map(len, encoder.batches))

    def submit(priority, *numbers, norms=STORED):
        before = waiting()
        future = pool.submit(queue.encode, [Job(np.array([float(n)]), norms, None) for n in numbers], priority)
        until(lambda: waiting() >= before + len(numbers))
        return future

    with ThreadPoolExecutor(8) as pool:
        yield SimpleNamespace(encoder=encoder, queue=queue, submit=submit, pool=pool)
        encoder.running.set()


def test_an_engine_that_never_rests_piles_nothing_up(rig):
    rig.encoder.running.clear()
    futures = [rig.submit(Priority.CAMERA, number) for number in range(6)]
    assert rig.queue._thread._work_queue.qsize() <= 1
    rig.encoder.running.set()
    assert all(future.result() for future in futures)


def test_cameras_go_first_in_batches_and_starve_nobody(rig):
    rig.encoder.running.clear()
    rig.submit(Priority.REQUEST, 0)
    until(lambda: rig.encoder.batches)
    probe, request = rig.submit(Priority.ADAPTATION, 30), rig.submit(Priority.REQUEST, 20, 21)
    frames = rig.submit(Priority.CAMERA, 10, 11, 12, 13, 14), rig.submit(Priority.CAMERA, 15, norms=ADAPTED)
    rig.encoder.running.set()
    found = [[one.features["embedding"].item() for one in future.result()] for future in (*frames, request, probe)]
    assert found == [[10, 11, 12, 13, 14], [16], [20, 21], [30]]
    assert rig.encoder.batches == [[0], [10, 11, 12, 13], [20], [14], [21], [15], [30]]


def test_a_reservation_waits_for_the_engine_and_then_keeps_others_out(rig):
    def camera():
        with rig.queue.reserved():
            seen = list(rig.encoder.batches)
            for number in (10, 11):
                rig.queue.encode([Job(np.array([float(number)]), STORED, None)], Priority.CAMERA)
            return seen

    rig.encoder.running.clear()
    rig.submit(Priority.REQUEST, 0)
    until(lambda: rig.encoder.batches)
    request, frame = rig.submit(Priority.REQUEST, 20), rig.pool.submit(camera)
    until(lambda: rig.queue._awaited_reservations)
    assert not frame.done()
    rig.encoder.running.set()
    assert frame.result() == [[0]] and request.result()
    assert rig.encoder.batches == [[0], [10], [11], [20]]


def test_adaptation_gets_a_quarter_of_a_busy_engine(rig, monkeypatch):
    monkeypatch.setattr(inference, "perf_counter", lambda: len(rig.encoder.batches))  # each batch takes one second
    monkeypatch.setattr(inference, "ROUNDS", 1)
    rig.encoder.max_batch = 1
    rig.encoder.running.clear()
    frames = rig.submit(Priority.CAMERA, *[1] * 10)
    probes = rig.submit(Priority.ADAPTATION, 2, 2, 2)
    rig.encoder.running.set()
    frames.result(), probes.result()
    assert "".join(str(int(number)) for [number] in rig.encoder.batches) == "1211121112111"


def test_an_overflow_fails_only_its_own_pass_and_a_closed_queue_refuses(rig):
    rig.encoder.running.clear()
    rig.submit(Priority.CAMERA, 0)
    until(lambda: rig.encoder.batches)
    bad, good = rig.submit(Priority.CAMERA, np.inf), rig.submit(Priority.CAMERA, 1)
    rig.encoder.running.set()
    assert good.result()[0].features["embedding"] == 1 and rig.encoder.batches[1] == [np.inf, 1]
    with pytest.raises(EdgeCilError, match="--precision fp32"):
        bad.result()
    rig.queue.close()
    with pytest.raises(EdgeCilError, match="closed"):
        rig.queue.encode([Job(STORED, STORED, None)], Priority.REQUEST)


def test_the_time_of_a_pass_follows_the_machine():
    times = PassTimes()
    for seconds, fitting in ((10, 3), (50, 0), (10, 3)):
        for _ in range(TIMED_PASSES):
            times.record(seconds)
        assert times.affordable(5, inference.perf_counter() + 40) == fitting
    assert times.affordable(5, None) == 5
