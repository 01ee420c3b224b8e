"""Containers, Windows and shared mounts, as far as their files and errors can be reproduced on Linux."""

import errno
import json
import math
import os
import stat
import subprocess
import sys

import pytest

from edge_cil_runtime import threads
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import write_atomically
from tests.boards import write_files

V1 = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pods/a", {"pods/cpu.max": "200000 100000", "pods/a/cpu.max": "400000 100000"}, 2),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/4f2", {**V1, "cpu/cpu.cfs_quota_us": 50000}, 0.5),
        ("4:cpu:/\n0::/", {**V1, "cpu/cpu.cfs_quota_us": -1}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_cpu_quota_is_read_from_either_version_of_cgroups(tmp_path, membership, files, quota):
    write_files(tmp_path, {"proc/self/cgroup": membership} if membership else {})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert threads.cpu_quota(tmp_path) == quota


@pytest.mark.workstation
@pytest.mark.skipif(threads.cores() < 2, reason="one core leaves nothing to limit")
@pytest.mark.parametrize("imported_first", ["os", "torch"])
def test_blas_and_torch_keep_within_the_quota(imported_first):
    script = f"""
import json, threadpoolctl, {imported_first}
from edge_cil_runtime import threads
threads.cpu_quota = lambda: 0.5
threads.limit_library_threads()
import numpy, torch
pools = [one["num_threads"] for one in threadpoolctl.threadpool_info()]
print(json.dumps([threads.cores(), torch.get_num_threads(), *pools]))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    counts = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert len(counts) > 2 and set(counts) == {1}


def fail_on_folders(monkeypatch, call, number):
    real = getattr(os, call)

    def failing(file, *arguments):
        if stat.S_ISDIR(os.stat(file).st_mode):
            raise OSError(number, os.strerror(number))
        return real(file, *arguments)

    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize(("call", "number"), [("open", errno.EACCES), ("fsync", errno.EINVAL)])
def test_a_write_succeeds_where_a_folder_cannot_be_flushed(tmp_path, monkeypatch, call, number):
    fail_on_folders(monkeypatch, call, number)
    write_atomically(tmp_path / "file", b"content")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"content")]


def test_a_failing_disk_is_still_reported(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, "fsync", errno.EIO)
    with pytest.raises(EdgeCilError, match=r"cannot write .*file: Input/output error"):
        write_atomically(tmp_path / "file", b"content")


def test_on_windows_a_write_waits_for_a_reader_to_close_the_file(tmp_path, monkeypatch):
    replace, readers = os.replace, [1, 2]

    def replace_unless_open(source, target):
        if readers and readers.pop():
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(sys, "platform", "win32")
    write_atomically(tmp_path / "file", b"content")
    assert (tmp_path / "file").read_bytes() == b"content"
