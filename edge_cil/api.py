"""The public functions. Each imports its job only when called, so that a device never loads what it lacks."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from edge_cil.settings import PathLike
from edge_cil_export.settings import ExportSettings
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.settings import LoadSettings

if TYPE_CHECKING:
    from edge_cil.backbone_choice import BackboneScore
    from edge_cil_runtime.model.exports import Export
    from edge_cil_runtime.model.manifest import Manifest
    from edge_cil_runtime.pipeline.streaming import StreamingModel
    from edge_cil_runtime.teach.boxed import BoxedPhoto


def train(
    model: PathLike,
    data: "PathLike | Sequence[BoxedPhoto] | None" = None,
    *,
    keep_photos: bool | None = None,
    reject_rate: float | None = None,
    restore: bool = False,
    **options: Any,
) -> None:
    """Create a model, or add classes and images to one. With no data, train adapters from its kept photos.

    Args:
        model: The model's folder.
        data: A folder with a folder of images for each class, or a CSV file of paths and labels. With boxes, as
            COCO, YOLO or VOC files or as a list of `BoxedPhoto`, the model then finds objects.
        keep_photos: Whether the model keeps a small copy of each photo. A new model does by default.
        reject_rate: The fraction of known things that the model may call unknown.
        restore: Also learn the photos and classes that were forgotten or moved.
        **options: The options of `edge-cil train`, such as `epochs` and `backbone`.

    Example:
        >>> edge_cil.train("shop", "photos/", epochs=0)
    """
    from edge_cil.box_training import train_on_boxes
    from edge_cil.data.boxes import read_boxes
    from edge_cil.data.dataset import read_dataset
    from edge_cil_runtime.model.store import Store

    _check_paths(model=model)
    if isinstance(data, Sequence) and not isinstance(data, str):
        return train_on_boxes(model, data, options, keep_photos, reject_rate, restore)
    _check_paths(data=data or "")
    if data is not None and (boxed := read_boxes(data, "train")):
        return train_on_boxes(model, boxed, options, keep_photos, reject_rate, restore)
    dataset = None if data is None else read_dataset(data, "train")
    if data is None and not Store(model).exists():
        raise EdgeCilError(f"there is no model in {model}; to create one, give DATA too")
    trainer = require("edge_cil.training.train", "train").Trainer(
        model, options, keep_photos=keep_photos, reject_rate=reject_rate
    )
    changed = trainer.learn_adapters() if data is None else trainer.learn(dataset, os.path.realpath(data), restore)
    if changed and trainer.store.exports.exists():
        require("edge_cil.exporting", "train").recheck_exports(model, dataset)


def export(
    model: PathLike,
    data: PathLike | None = None,
    out: PathLike | None = None,
    *,
    with_photos: bool = False,
    replace: bool = False,
    **options: Any,
) -> list["Export"]:
    """Export a model to the fast engines, and check each against torch.

    Args:
        model: The model's folder.
        data: Images to calibrate and check on, if not the model's own.
        out: A folder for a complete, exported copy. By default the model is exported in place.
        with_photos: Copy the kept photos to `out` too.
        replace: If `out` holds a model, drop its classes. By default they are merged in.
        **options: The options of `edge-cil export`, such as `target` and `precision`.

    Returns:
        One record for each engine, with its `target` and `precision`.

    Example:
        >>> edge_cil.export("shop", out="for-jetson", target="tensorrt")
    """
    from edge_cil import exporting

    _check_paths(model=model, data=data or "", out=out or "")
    return exporting.export(model, data, out, ExportSettings(**options), with_photos, replace)


def rebuild(
    model: PathLike, backbone: str | None = None, skip_missing: bool = False, size: int | None = None
) -> "Manifest":
    """Embed a model's kept photos again, as one revision that can be undone.

    Args:
        model: The model's folder.
        backbone: Move to this backbone, given as a timm name or a folder. That needs the `train` extra.
        skip_missing: Move even if some photos are not kept, and leave those out.
        size: The side of that backbone's input, in pixels.

    Returns:
        The new revision.

    Example:
        >>> edge_cil.rebuild("shop", backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    """
    from edge_cil import rebuilding

    _check_paths(model=model, backbone=backbone or "")
    return rebuilding.rebuild(model, backbone and os.fspath(backbone), skip_missing, size)


def backbones(photos: PathLike, candidates: Sequence[tuple[str, int | None]] = ()) -> list["BackboneScore"]:
    """Compare the accuracy, latency and size of a few backbones on your own photos.

    Args:
        photos: A model that keeps its photos, or images in any form that `train` takes.
        candidates: Backbones with their input sizes, to try instead of the short list.

    Returns:
        A score for each backbone. One of them is `recommended`.

    Example:
        >>> best = next(one for one in edge_cil.backbones("shop") if one.recommended)
        >>> edge_cil.rebuild("shop", best.backbone, size=best.size)
    """
    from edge_cil import backbone_choice

    _check_paths(photos=photos)
    return backbone_choice.compare(photos, candidates)


def load(model: PathLike, **options: Any) -> "StreamingModel":
    """Open a model, ready to answer and to learn.

    Args:
        model: The model's folder.
        **options: `backend`, `top_k` and `budget_ms`, as for `edge-cil predict`.

    Returns:
        The loaded model. Close it, or use it in a `with` block.

    Example:
        >>> with edge_cil.load("shop", budget_ms=50) as model:
        ...     print(model.predict("apple.jpg").label)
    """
    from edge_cil_runtime.pipeline.streaming import StreamingModel

    _check_paths(model=model)
    return StreamingModel(model, LoadSettings(**options))


def evaluate(model: "StreamingModel", data: "PathLike | Sequence[BoxedPhoto]", **options: Any) -> dict[str, Any]:
    """Measure a model's accuracy, rejection and latency on labelled images, or its mAP50 on images with boxes.

    Args:
        model: A model from `load`.
        data: The labelled images, in any form that `train` takes.
        **options: The options of `edge-cil eval`, such as `corruption` and `adapt`, and `plastic`.

    Returns:
        The report that `edge-cil eval --json` prints.

    Example:
        >>> edge_cil.evaluate(model, "photos/")["accuracy"]
        97.5
    """
    from edge_cil.evaluation import evaluate
    from edge_cil_runtime.pipeline.streaming import StreamingModel

    if not isinstance(model, StreamingModel):
        raise EdgeCilError(f"model must come from edge_cil.load, but it is {model!r}")
    if not isinstance(data, Sequence):
        _check_paths(data=data)
    return evaluate(model, data, **options)


def _check_paths(**paths: object) -> None:
    for name, path in paths.items():
        if not isinstance(path, str | os.PathLike):
            raise EdgeCilError(f"{name} must be a path, not {path!r}")
