"""From answers to the papers' measures. Accuracies are in percent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge_cil.benchmark.protocol import Tasks
from edge_cil.evaluation import percent
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.errors import require

TSNE_CLASSES, TSNE_PHOTOS = 20, 30

Stage = Mapping[str, Any]  # `accuracy`, then by task `on_tasks`; and `frozen`, the reference on the newest task


def task_numbers(tasks: Tasks, names: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, task in enumerate(tasks) for name in task}
    return np.array([numbers[name] for name in names])


def score_stage(tasks: Tasks, truth: Sequence[str], answered: Sequence[str]) -> dict[str, Any]:
    right, task = np.array(truth) == np.array(answered), task_numbers(tasks, truth)
    return {"accuracy": percent(right), "on_tasks": [percent(right[task == number]) for number in range(len(tasks))]}


def summarise(stages: Sequence[Stage]) -> dict[str, Any]:
    """Summarise a run that was tested after every task, or only after its last."""
    matrix = [stage["on_tasks"] for stage in stages]
    complete = len(matrix) == len(matrix[-1])
    old = range(len(matrix) - 1 if complete else 0)

    def mean(values: Sequence[float]) -> float | None:
        return round(float(np.mean(values)), 2) if complete and values else None

    return {
        "accuracy_by_task": [stage["accuracy"] for stage in stages],
        "accuracy_matrix": matrix,
        "average": mean([stage["accuracy"] for stage in stages]),
        "final": stages[-1]["accuracy"],
        "forgetting": mean([max(row[task] for row in matrix[task:]) - matrix[-1][task] for task in old]),
        "backward_transfer": mean([matrix[-1][task] - matrix[task][task] for task in old]),
        "forward_transfer": mean([stage["on_tasks"][-1] - stage["frozen"] for stage in stages[1:]]),
    }


def diagnose(tasks: Tasks, truth: Sequence[str], answered: Sequence[str]) -> dict[str, Any]:
    """Compute the measures of DPTA's figure 9, and list the mistakes, most frequent first."""
    right_task = task_numbers(tasks, truth) == task_numbers(tasks, answered)
    mistakes = Counter((real, answer) for real, answer in zip(truth, answered, strict=True) if real != answer)
    return {
        "task_accuracy": percent(right_task),
        "in_task_accuracy": percent((np.array(truth) == np.array(answered))[right_task]),
        "confusions": [
            [real, answer, images]
            for (real, answer), images in sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))
        ],
    }


def prototype_similarity(means: Sequence[np.ndarray]) -> dict[str, float] | None:
    """Compute DPTA's equations 18 to 20. High values mean that the prototypes have collapsed."""
    if len(means) < 2:
        return None
    prototypes = unit(np.stack(means))
    pairs = (prototypes @ prototypes.T)[np.triu_indices(len(means), 1)]
    measures = {"mean": pairs.mean(), "max": pairs.max(), "concentration": np.linalg.norm(prototypes.mean(0))}
    return {name: round(float(value), 3) for name, value in measures.items()}


def tsne(classes: Sequence[np.ndarray]) -> list[list[float]]:
    """Return [class, x, y] for some embeddings of the first classes."""
    shown = [unit(own[:TSNE_PHOTOS]) for own in classes[:TSNE_CLASSES]]
    labels = [label for label, own in enumerate(shown) for _ in own]
    if len(labels) < 4:
        return []
    method = require("sklearn.manifold", "research").TSNE(perplexity=min(30, (len(labels) - 1) / 3), random_state=0)
    points = method.fit_transform(np.concatenate(shown)).tolist()
    return [[label, round(x, 2), round(y, 2)] for label, (x, y) in zip(labels, points, strict=True)]
