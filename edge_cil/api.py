"""The public functions. Each imports its job only when called, so that a device never loads what it lacks."""

import os
from typing import TYPE_CHECKING, Any

from edge_cil_export.settings import ExportSettings
from edge_cil_runtime.errors import require
from edge_cil_runtime.settings import LoadSettings

if TYPE_CHECKING:
    from edge_cil_runtime.loaded import Model
    from edge_cil_runtime.model.exports import Export

PathLike = str | os.PathLike[str]


def train(model: PathLike, data: PathLike, **options: Any) -> None:
    """Create a model, or add DATA's classes and images to it. `options` are `TrainSettings`."""
    from edge_cil.data.dataset import read_dataset

    dataset = read_dataset(data, "train")
    trainer = require("edge_cil.training.train", "train").Trainer(model, options)
    if trainer.learn(dataset, source=os.path.realpath(data)) and trainer.store.exports.exists():
        require("edge_cil.exporting", "train").recheck_exports(model, dataset)


def export(
    model: PathLike, data: PathLike | None = None, out: PathLike | None = None, **options: Any
) -> list["Export"]:
    """Export in place, or as a complete copy in `out`. `options` are `ExportSettings`."""
    from edge_cil import exporting

    return exporting.export(model, data, out, ExportSettings(**options))


def load(model: PathLike, **options: Any) -> "Model":
    """Open a model, ready to answer. `options` are `LoadSettings`."""
    from edge_cil_runtime.loaded import Model

    loaded = Model(model, LoadSettings(**options))
    loaded.warm_up()
    return loaded


def evaluate(model: "Model", data: PathLike, **options: Any) -> dict[str, Any]:
    """A loaded model's accuracy and latency on DATA. `options` are `EvalSettings`, and `plastic`."""
    from edge_cil.evaluation import evaluate

    return evaluate(model, data, **options)
