"""Measuring each backend in turn, and the figures that follow."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

import numpy as np

from edge_cil.jetson import Jetson
from edge_cil.profiling.measure import FLAT_OUT, PACED, AdaptationJob, BackendJob, Measurement, Run, adapter_stage
from edge_cil.profiling.settings import ProfileSettings
from edge_cil_runtime.backends import cpu_name, forms, is_installed, named_exports
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.pipeline.zone import DETECTOR_STAGE
from edge_cil_runtime.snapshot import FIRST_PASS, INSPECTION, PREPROCESS, SCORING
from edge_cil_runtime.sources.redaction import redact
from edge_cil_runtime.threads import cores

log = logging.getLogger("edge_cil")

WORKER = "import sys; from edge_cil.profiling.measure import work; work(sys.argv[1])"
EVERY_FRAME = (PREPROCESS, FIRST_PASS, SCORING, INSPECTION, DETECTOR_STAGE)  # the last two only in some models


@dataclass(frozen=True)
class Profile:
    report: dict[str, Any]
    measurements: list[Measurement]


def profile(
    folder: str | os.PathLike[str], source: str | None, settings: ProfileSettings, jetson: Jetson | None
) -> Profile:
    store = Store(folder)
    manifest = store.manifest()
    exports = named_exports(store, manifest.network, settings.backend)
    chosen: list[Export | None] = [form for export in exports for form in forms(export)]
    if settings.backend == "torch" or (settings.backend == "auto" and (is_installed("torch") or not chosen)):
        chosen.append(None)
    backends, failures = [], {}
    for export in chosen:
        label = export.label if export else "torch"
        log.info("profiling %s", label)
        try:
            backends.append(in_new_process(BackendJob(store.folder, export, source, settings, jetson)))
        except EdgeCilError as error:
            failures[label] = str(error)
    if not backends:
        raise EdgeCilError(next(iter(failures.values())))
    steps = []
    if settings.adaptation and is_installed("torch") and manifest.classes:
        log.info("profiling the adaptation step")
        try:
            steps.append(in_new_process(AdaptationJob(store.folder, settings.seconds)))
        except EdgeCilError as error:
            failures["adaptation"] = str(error)
    fps = backends[0].fps or 1
    budget_ms = settings.budget_ms or 1000 / fps
    report = {
        "model": str(folder),
        "backbone": manifest.network.backbone.name,
        "classes": len(manifest.classes),
        "source": "drawn frames of 1280x720" if source is None else redact(source),
        "fps": _round(fps),
        "budget_ms": _round(budget_ms),
        "machine": _machine(jetson),
        "backends": [summarise(one, budget_ms) for one in backends],
        "adaptation": next(map(_summarise_step, steps), None),
        "failures": failures,
    }
    return Profile(report, backends + steps)


def in_new_process(job: BackendJob | AdaptationJob) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "job")
        exchange.write_bytes(pickle.dumps((job, monotonic())))
        # Its standard output joins the logs, since NVIDIA's camera library prints there.
        if status := subprocess.run([sys.executable, "-c", WORKER, exchange], stdout=2).returncode:
            raise EdgeCilError(f"the measuring process ended with status {status}")
        result = pickle.loads(exchange.read_bytes())
    if isinstance(result, str):
        raise EdgeCilError(result)
    return result


def summarise(measurement: Measurement, budget_ms: float) -> dict[str, Any]:
    paces = {
        pace: {"frames_per_second": _round(run.frames / run.seconds), "stages": _stages(run), "sensors": _sensors(run)}
        for pace, run in measurement.runs.items()
    }
    return {
        "backend": measurement.label,
        "start_up_s": _round(measurement.start_up),
        "peak_memory_mb": _round(measurement.peak_mb),
        "fits": _fits(_stages(measurement.runs[PACED]), budget_ms),
        "paces": paces,
    }


def _summarise_step(measurement: Measurement) -> dict[str, Any]:
    return {"peak_memory_mb": _round(measurement.peak_mb), "stages": _stages(measurement.runs[FLAT_OUT])}


def _stages(run: Run) -> dict[str, dict[str, Any]]:
    times = defaultdict(list)
    for span in run.spans:
        times[span.stage].append(1000 * span.seconds)
    return {
        stage: {"samples": len(ms), **{f"p{rank}": _round(np.percentile(ms, rank)) for rank in (50, 95, 99)}}
        for stage, ms in times.items()
    }


def _fits(stages: dict[str, dict[str, Any]], budget_ms: float) -> dict[str, Any]:
    """Assume each stage's p99 at the camera's rate, because a GPU slows down when it rests between frames."""
    spare = budget_ms - sum(stages[stage]["p99"] for stage in EVERY_FRAME if stage in stages)
    timed = takewhile(stages.__contains__, map(adapter_stage, count(1)))
    affordable = list(takewhile(lambda stage: stages[stage]["p99"] <= spare, timed))
    return {"first_pass": spare >= 0, "adapter_passes": len(affordable), "spare_ms": _round(spare)}


def _sensors(run: Run) -> dict[str, Any] | None:
    readings = [reading for _, reading in run.readings]
    if not readings:
        return None

    def over_run(combine: Any, name: str) -> float | None:
        values = [getattr(reading, name) for reading in readings if getattr(reading, name) is not None]
        return combine(values) if values else None

    watts = over_run(fmean, "watts")
    return {
        "watts": _round(watts),
        "joules_per_frame": None if watts is None else _round(watts * run.seconds / run.frames),
        "gpu_mhz": _round(over_run(fmean, "gpu_mhz")),
        "cpu_mhz": _round(over_run(fmean, "cpu_mhz")),
        "hottest_celsius": _round(over_run(max, "celsius")),
        "board_memory_mb": _round(over_run(max, "ram_mb")),
        "throttled": any(one.too_hot for one in readings) or readings[-1].overcurrents > readings[0].overcurrents,
    }


def _machine(jetson: Jetson | None) -> dict[str, Any]:
    machine: dict[str, Any] = {"cpu": cpu_name(), "cores": cores()}
    if jetson:
        machine |= {name: getattr(jetson, name) for name in ("module", "l4t", "power_mode", "clocks_pinned")}
    return machine


def _round(value: Any) -> Any:
    return None if value is None else round(float(value), 3)
