"""A profile's report as tables, for the terminal and the page alike."""

from dataclasses import dataclass
from typing import Any

from edge_cil.profiling.measure import FLAT_OUT, PACED

RANKS = ("p50", "p95", "p99")


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[object]]


def facts(report: dict[str, Any]) -> Table:
    listed = {name: report[name] for name in ("backbone", "classes", "source", "fps", "budget_ms")} | report["machine"]
    rows = [[name.replace("_", " "), _cell(value)] for name, value in listed.items()]
    failures: list[list[object]] = [[f"{label} failed", cause] for label, cause in report["failures"].items()]
    return Table(["model", report["model"]], rows + failures)


def tables(report: dict[str, Any]) -> list[Table]:
    backends = report["backends"]
    listed = [facts(report), *map(_stages, backends)]
    if step := report["adaptation"]:
        memory = f"adaptation, {_cell(step['peak_memory_mb'])} MB at its peak, ms"
        listed.append(Table([memory, *RANKS, "n"], [[name, *_figures(x)] for name, x in step["stages"].items()]))
    sensed = [(one, pace, run["sensors"]) for one in backends for pace, run in one["paces"].items() if run["sensors"]]
    if sensed:
        rows = [[one["backend"], pace, *map(_cell, sensors.values())] for one, pace, sensors in sensed]
        listed.append(Table(["backend", "pace", *(name.replace("_", " ") for name in sensed[0][2])], rows))
    headings = ["backend", "frames/s flat out", "at camera rate", "start-up s", "peak MB"]
    return [*listed, Table([*headings, f"fits {report['budget_ms']:.1f} ms"], list(map(_overview, backends)))]


def _stages(backend: dict[str, Any]) -> Table:
    flat_out, paced = (backend["paces"][pace]["stages"] for pace in (FLAT_OUT, PACED))
    headings = [f"{backend['backend']}, ms", "flat out: p50", "p95", "p99", "n", "camera rate: p50", "p95", "p99", "n"]
    names = paced | flat_out
    return Table(headings, [[name, *_figures(flat_out.get(name)), *_figures(paced.get(name))] for name in names])


def _overview(backend: dict[str, Any]) -> list[object]:
    fits = backend["fits"]
    verdict = f"the first pass and {fits['adapter_passes']} adapter passes"
    if not fits["first_pass"]:
        verdict = f"nothing: a frame without adapters is {-fits['spare_ms']:.1f} ms over"
    rates = [backend["paces"][pace]["frames_per_second"] for pace in (FLAT_OUT, PACED)]
    return [backend["backend"], *map(_cell, (*rates, backend["start_up_s"], backend["peak_memory_mb"])), verdict]


def _figures(stage: dict[str, Any] | None) -> list[object]:
    return [_cell(stage[name] if stage else None) for name in (*RANKS, "samples")]


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else value
