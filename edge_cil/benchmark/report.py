"""A benchmark's results as JSON, as CSV and as a page that needs no other file."""

import base64
import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from edge_cil.benchmark.table import DIAGNOSTICS, Run, flatten, label, results_table, seeds_table, table
from edge_cil.pages import document, element, html_table
from edge_cil_runtime.errors import require
from edge_cil_runtime.model.files import write_atomically

LISTED_CONFUSIONS = 10


def write_reports(folder: Path, report: Mapping[str, Any]) -> None:
    write_atomically(folder / "results.json", json.dumps(report).encode())
    # With the byte order mark, spreadsheets read it as UTF-8.
    write_atomically(folder / "results.csv", _csv(report["runs"]).encode("utf-8-sig", "replace"))
    page = document(f"Benchmark on {', '.join(report['data'])}", _sections(report))
    write_atomically(folder / "report.html", page.encode(errors="replace"))


def _csv(runs: Sequence[Run]) -> str:
    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    rows = []
    for run in runs:
        first = len(run["task_sizes"]) - len(run["accuracy_by_task"]) + 1
        stages = {f"after_task_{task}": accuracy for task, accuracy in enumerate(run["accuracy_by_task"], first)}
        rows.append(flatten(run) | stages)
    file = io.StringIO()
    csv.writer(file).writerows([rows[0], *(map(as_text, row.values()) for row in rows)])
    return file.getvalue()


def _sections(report: Mapping[str, Any]) -> Iterator[str]:
    plots, runs = require("edge_cil.benchmark.plots", "research"), report["runs"]
    first = runs[0]
    yield element(
        "p",
        f"{len(first['class_order'])} classes in {len(first['task_sizes'])} tasks, on {first['training']['backbone']}. "
        f"{first['train_images']} images train, and {first['test_images']} "
        f"{'held-out training images' if first['protocol']['holdout'] else 'others'} test. "
        f"Answered by {first['backend']} in {first['precision']}. Accuracies are in %.",
    )
    yield html_table(*results_table(runs))
    if len(report["summary"]) < len(runs):
        yield html_table(*seeds_table(report["summary"]))
    yield element("h2", "Accuracy by task") + _image(plots.accuracy_by_task(runs), "Accuracy after each task")
    if first["timed_on"]:
        yield element("h2", "Accuracy against latency")
        yield element(
            "p", "Timed on {images} images, by {backend} in {precision}, on {device}.".format(**first["timed_on"])
        )
        yield _image(plots.accuracy_against_latency(runs), "Final accuracy against mean latency")
    similarities = [name for name in flatten(first) if "similarity" in name]
    yield element("h2", "Diagnostics") + html_table(*table(runs, (*DIAGNOSTICS, *similarities)))
    for run in runs:
        yield element("h2", label(run, runs))
        tasks = range(1, len(run["task_sizes"]) + 1)
        matrix = [[len(row), *row] for row in run["accuracy_matrix"]]
        yield html_table(["after task", *(f"on task {task}" for task in tasks)], matrix)
        for space, points in run.get("tsne", {}).items():
            if points:
                yield _image(plots.tsne(space, points), f"t-SNE of {space} embeddings")
        if run["confusions"]:
            yield _image(plots.confusions(run), "Mistakes by true and answered class")
            yield html_table(["true class", "taken for", "images"], run["confusions"][:LISTED_CONFUSIONS])


def _image(svg: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
