"""Real `torchrun` jobs of two ranks over gloo, on this machine's loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import edge_cil
from edge_cil.demo.belt import write_photos
from edge_cil_runtime.model.store import Store
from tests.conftest import FIRST_TASK, SECOND_TASK

PATIENCE = 300  # seconds


@contextmanager
def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "-m", "edge_cil", "train", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.terminate()  # torchrun then ends its ranks


def adapters(folder):
    store = Store(folder)
    return np.stack([store.get(task.adapter)["adapter"] for task in store.manifest().tasks])


def test_two_ranks_write_one_model_as_good_as_one_ranks(tmp_path, backbone):
    names = FIRST_TASK + SECOND_TASK
    write_photos(tmp_path / "data" / "train", names, 11)  # 33 images in batches of 8: the last has none for rank 0
    write_photos(tmp_path / "data" / "test", names, 40, seed=1)
    options = {"backbone": backbone, "tasks": 2, "epochs": 2, "batch_size": 8, "optimizer": "sgd", "lr": 0.002}
    options |= {"tuning": "ssf"}  # it has no dropout, so the two runs must learn the same weights
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with torchrun(tmp_path / "two", tmp_path / "data", *flags) as job:
        edge_cil.train(tmp_path / "one", tmp_path / "data", **options)
        edge_cil.train(tmp_path / "start", tmp_path / "data", **options | {"lr": 0, "epochs": 1})
        output, errors = job.communicate(timeout=PATIENCE)
    assert job.returncode == 0 and "Traceback" not in errors, errors
    assert output.count("5 classes from 55 images") == 1
    with edge_cil.load(tmp_path / "one") as one, edge_cil.load(tmp_path / "two") as two:
        alone, together = (edge_cil.evaluate(model, tmp_path / "data")["accuracy"] for model in (one, two))
        assert together == pytest.approx(alone, abs=1)
        assert one.classes(photos=True) == two.classes(photos=True)
    start, alone, together = (adapters(tmp_path / name) for name in ("start", "one", "two"))
    assert np.linalg.norm(together - alone) < 0.05 * np.linalg.norm(alone - start)


def test_a_killed_rank_leaves_the_last_finished_task_intact(tmp_path, backbone):
    write_photos(tmp_path / "data", ["bolt", "bracket"], 1)
    write_photos(tmp_path / "data", ["gear", "washer"], 60)  # a long second task, to be killed in
    store, deadline = Store(tmp_path / "model"), time.monotonic() + PATIENCE
    with torchrun(store.folder, tmp_path / "data", "--backbone", backbone, "--tasks=2", "--epochs=30") as job:
        while not store.exists():
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        [second] = [rank for rank in psutil.Process(job.pid).children() if rank.environ().get("RANK") == "1"]
        second.kill()
        job.communicate(timeout=PATIENCE)
    assert job.returncode != 0
    left = store.manifest()
    assert [entry.name for entry in left.classes] == ["bolt", "bracket"] and left.pending == (("gear", "washer"),)
    with edge_cil.load(store.folder) as model:
        assert model.predict(tmp_path / "data" / "bolt" / "000.jpg").top[0].label == "bolt"
    edge_cil.train(store.folder, tmp_path / "data", epochs=1)
    assert store.manifest().tasks[0] == left.tasks[0] and len(store.manifest().classes) == 4
