"""The runs as rows, for the terminal, the CSV file and the page."""

from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

Run = Mapping[str, Any]

CONDITION = ("method", "adapt", "order", "top_k", "corruption")
MEASURES = ("average", "final", "forgetting", "backward_transfer", "forward_transfer", "passes")
DIAGNOSTICS = ("top_k_recall", "task_accuracy", "in_task_accuracy")


def flatten(run: Run) -> dict[str, Any]:
    """Flatten a run into its single figures."""
    latency, timed_on, published = (run[name] or {} for name in ("latency_ms", "timed_on", "published"))
    return {
        **{name: run[name] for name in (*CONDITION, "seed", *MEASURES)},
        **{f"{name}_ms": latency.get(name) for name in ("mean", "p50", "p95", "p99")},
        "frames_per_second": run["frames_per_second"],
        **{f"published_{name}": published.get(name) for name in ("average", "final")},
        "differs_in": " ".join(published.get("differs_in", ())) or None,
        **{name: run[name] for name in DIAGNOSTICS},
        **{
            f"{space}_similarity_{name}": (measures or {}).get(name)
            for space, measures in run["prototype_similarity"].items()
            for name in ("mean", "max", "concentration")
        },
        **{name: run["training"][name] for name in ("backbone", "tuning")},
        **{name: run[name] for name in ("backend", "precision", "train_images", "test_images", "model")},
        **{f"timed_{name}": timed_on.get(name) for name in ("backend", "precision", "device")},
    }


def label(run: Run, runs: Sequence[Run]) -> str:
    """Name a run by its method, and by whatever else distinguishes it from the others."""
    rivals = [other for other in runs if other["method"] == run["method"]]
    varying = [name for name in (*CONDITION, "seed") if any(other.get(name) != run.get(name) for other in rivals)]
    return ", ".join([run["method"], *(f"{name.replace('_', ' ')} {run[name] or 'none'}" for name in varying)])


def average_seeds(runs: Sequence[Run]) -> list[dict[str, Any]]:
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for run in runs:
        groups.setdefault(tuple(run[name] for name in CONDITION), []).append(flatten(run))
    summary = []
    for condition, rows in groups.items():
        averaged: dict[str, Any] = dict(zip(CONDITION, condition, strict=True), seeds=len(rows))
        for name in (*MEASURES, "mean_ms", "frames_per_second"):
            values = [row[name] for row in rows if row[name] is not None]
            averaged[name] = (
                {"mean": round(mean(values), 2), "std": round(stdev(values), 2) if len(values) > 1 else None}
                if values
                else None
            )
        summary.append(averaged)
    return summary


def results_table(runs: Sequence[Run]) -> tuple[list[str], list[list[object]]]:
    names = (*MEASURES, "mean_ms", "p95_ms", "frames_per_second", "published_average", "published_final", "differs_in")
    return table(runs, names)


def table(runs: Sequence[Run], names: Sequence[str]) -> tuple[list[str], list[list[object]]]:
    """Leave out the columns for which no run has a value."""
    rows = [flatten(run) for run in runs]
    names = [name for name in names if any(row[name] is not None for row in rows)]
    headings = ["run", *(name.replace("_", " ") for name in names)]
    return headings, [[label(run, runs), *(row[name] for name in names)] for run, row in zip(runs, rows, strict=True)]


def seeds_table(summary: Sequence[Run]) -> tuple[list[str], list[list[object]]]:
    def spread(figure: Mapping[str, Any] | None) -> str | None:
        return f"{figure['mean']} ± {figure['std']}" if figure else None

    names = ("average", "final", "forgetting", "passes", "mean_ms")
    headings = [f"over {summary[0]['seeds']} seeds", *(name.replace("_", " ") for name in names)]
    return headings, [[label(row, summary), *(spread(row[name]) for name in names)] for row in summary]
