"""Checks the board and each library. A library is checked in a process of its own, because a broken one can crash."""

import json
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

from edge_cil.doctor import Finding
from edge_cil.doctor.libraries import CHECKS, FINDING_PREFIX
from edge_cil.jetson import Jetson
from edge_cil_runtime.backends import cpu_name
from edge_cil_runtime.backends.offline_cores import has_offline_cores
from edge_cil_runtime.threads import cores, ordered_map

OLDEST_L4T = (36, 4)  # JetPack 6.1, the first with TensorRT 10.3
TIMEOUT_SECONDS = 180
# The child searches this process's import path, and so checks the libraries that this process would load.
CHILD = "import sys; sys.path[:] = sys.argv[3:]; from edge_cil.doctor.libraries import main; main(*sys.argv[1:3])"


def check_installation(jetson: Jetson | None) -> Iterator[Finding]:
    machine = f"{cores()} cores of {cpu_name()}"
    yield Finding("ok", "python", f"{platform.python_version()} with numpy {np.__version__}, on {machine}")
    if jetson:
        yield from check_board(jetson)
    for findings in ordered_map(partial(check_in_subprocess, jetson=jetson), CHECKS, cores(), len(CHECKS)):
        yield from findings


def check_board(jetson: Jetson) -> Iterator[Finding]:
    board = f"{jetson.module}, L4T {jetson.l4t or 'unknown'}"
    if jetson.l4t and tuple(map(int, jetson.l4t.split(".")[:2])) < OLDEST_L4T:
        yield Finding("fail", "board", f"{board} has no TensorRT 10.3; flash JetPack 6.1 or later (a Xavier cannot)")
    else:
        yield Finding("ok", "board", board)
    if mode := jetson.power_mode:
        faster = "" if mode.startswith("MAXN") else "; sudo nvpmodel -m ID chooses among those in /etc/nvpmodel.conf"
        yield Finding("note" if faster else "ok", "power mode", mode + faster)
    if jetson.clocks_pinned is False:
        yield Finding("note", "clocks", "the GPU slows down between frames; after each boot, run: sudo jetson_clocks")
    reading = jetson.read()
    if reading.too_hot:
        yield Finding("note", "cooling", f"throttled at {reading.celsius} °C; check the fan, or lower the power mode")
    if reading.watts is None:
        yield Finding("note", "power sensor", "it cannot be read; to measure watts, run edge-cil profile as root")
    for name in sorted(jetson.root.glob("sys/class/video4linux/video*/name")):
        if name.read_text().startswith("vi-output"):
            device = f"/dev/{name.parent.name}"
            yield Finding("note", "camera", f"{device} gives a CSI sensor's raw data; use --camera csi:N")


def check_in_subprocess(library: str, jetson: Jetson | None) -> list[Finding]:
    command = [sys.executable, "-c", CHILD, library, str(jetson.root if jetson else ""), *sys.path]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return [Finding("fail", library, f"it did not load within {TIMEOUT_SECONDS} s")]
    reports = (line.partition(FINDING_PREFIX)[2] for line in child.stdout.splitlines())
    findings = [Finding(*json.loads(report)) for report in reports if report]
    if child.returncode:
        findings.append(Finding("fail", library, _describe_crash(library, child, jetson)))
    return findings


def _describe_crash(library: str, child: subprocess.CompletedProcess[str], jetson: Jetson | None) -> str:
    how = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    crash = ": ".join([f"it crashes ({how})", *child.stderr.strip().splitlines()[-1:]])
    if library != "onnxruntime" or not (has_offline_cores(jetson.root) if jetson else has_offline_cores()):
        return crash
    if not jetson:
        return f"{crash}. It needs every CPU core online; run: echo 1 | sudo tee /sys/devices/system/cpu/cpu*/online"
    return (
        f"{crash}. It needs every CPU core online, and the power mode {jetson.power_mode or 'in use'} switches some "
        "off. The tensorrt backend works without it. To use it, pick a mode with all cores in /etc/nvpmodel.conf, "
        "and run: sudo nvpmodel -m ID"
    )
