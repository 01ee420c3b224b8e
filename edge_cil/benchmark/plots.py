"""The report's figures, as SVG. They show no class names, which could be read as mathematics or lack a font."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge_cil.benchmark.table import Run, label

MARKERS = "os^Dv"  # with the ten colours, enough to tell fifty runs apart


def accuracy_by_task(runs: Sequence[Run]) -> bytes:
    axes = _axes("classes learned", "top-1 accuracy on them, %")
    for index, run in enumerate(runs):
        classes = np.cumsum(run["task_sizes"])[-len(run["accuracy_by_task"]) :]
        axes.plot(classes, run["accuracy_by_task"], _style(index) + "-", label=label(run, runs))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _svg(axes)


def accuracy_against_latency(runs: Sequence[Run]) -> bytes:
    axes = _axes("mean latency, ms", "final accuracy, %")
    for index, run in enumerate(runs):
        axes.plot(run["latency_ms"]["mean"], run["final"], _style(index), markersize=8, label=label(run, runs))
    axes.set_xlim(0, 1.1 * max(run["latency_ms"]["mean"] for run in runs))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _svg(axes)


def confusions(run: Run) -> bytes:
    """Plot a point for each pair of confused classes. Points in the squares on the diagonal are within a task."""
    axes, count = _axes("answered class, in the order learned", "true class", (4.4, 4.4)), len(run["class_order"])
    place = {name: index for index, name in enumerate(run["class_order"])}
    rows, columns, images = np.array([(place[real], place[answer], n) for real, answer, n in run["confusions"]]).T
    axes.scatter(columns, rows, np.maximum(1, images / images.max() * min(300, (400 / count) ** 2)), "C3", linewidths=0)
    bounds = np.cumsum([0, *run["task_sizes"]])
    axes.set_xticks(bounds - 0.5, bounds)
    axes.set_yticks(bounds - 0.5, bounds)
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    return _svg(axes)


def tsne(space: str, points: Sequence[Sequence[float]]) -> bytes:
    axes = _axes(f"t-SNE of {space} embeddings, coloured by class", "", (4.4, 4.4))
    labels, x, y = np.array(points).T
    axes.scatter(x, y, 10, labels, cmap="tab20", vmin=0, vmax=19)
    axes.set(xticks=[], yticks=[])
    return _svg(axes)


def _style(index: int) -> str:
    return f"C{index % 10}{MARKERS[index // 10 % len(MARKERS)]}"


def _axes(x: str, y: str, size: tuple[float, float] = (6.4, 4)) -> Axes:
    axes = Figure(size).add_subplot(xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(alpha=0.3)
    return axes


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    axes.figure.savefig(file, format="svg", bbox_inches="tight", metadata={"Date": None})  # type: ignore[union-attr]
    return file.getvalue()
