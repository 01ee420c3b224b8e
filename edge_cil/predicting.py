"""`predict`: answer photos one after another, and save them with the answers drawn on."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from PIL import Image

from edge_cil_runtime.drawing import caption, draw_banner, draw_box, draw_inspection, draw_objects
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import expand_folders, open_image
from edge_cil_runtime.inference import ROUNDS
from edge_cil_runtime.limits import DEFAULT_THRESHOLD
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.results import Result
from edge_cil_runtime.sources.frames import Roi
from edge_cil_runtime.threads import ordered_map

LEAST_SIDE = 320  # a smaller photo is enlarged, so that its text fits


def predict_all(
    model: Model, paths: Sequence[str], roi: Roi | None, threshold: float, save: str | None
) -> Iterator[Result]:
    """A photo that cannot be read does not stop the others. All such errors are raised together at the end."""
    photos, errors = [str(path) for path in expand_folders(paths)], []
    targets = _targets(photos, Path(save)) if save else {}
    for photo, result in zip(photos, predict_each(model, photos, roi, threshold), strict=True):
        if isinstance(result, EdgeCilError):
            errors.append(str(result))
            continue
        if save:
            _save(drawn(result), targets[photo])
        yield result
    if errors:
        raise EdgeCilError("\n".join(dict.fromkeys(errors)))


def predict_each(
    model: Model, photos: Sequence[str], roi: Roi | None = None, threshold: float = DEFAULT_THRESHOLD
) -> Iterator[Result | EdgeCilError]:
    """Answer photos in order. The model works on several at once, unless it has a budget to keep."""

    def predict(photo: str) -> Result | EdgeCilError:
        try:
            return model.predict(photo, roi=roi, threshold=threshold)
        except EdgeCilError as error:
            return error

    if model.budget is not None:
        return map(predict, photos)
    # While one full batch is in the engine, the photos of another are being decoded or scored.
    at_once = 2 * ROUNDS * model.snapshot.encoder.max_batch
    return ordered_map(predict, photos, at_once, 2 * at_once)


def describe(result: Result, without_boxes: Collection[str]) -> str:
    """Give a line for each object, and one for the photo if the model finds none or its class has no boxes."""
    whole = f"{result.source}\t{result.describe()}"
    if result.objects is None:
        return whole
    rows = [
        (one.label or "unknown", f"{one.confidence:.0%}", ",".join(map(str, one.box)), one.inspected.describe())
        for one in result.objects
    ]
    lines = [whole] * (result.label in without_boxes)
    lines += ["\t".join(filter(None, (result.source, *row))) for row in rows]
    return "\n".join(lines) or f"{result.source}\tno objects"


def drawn(result: Result) -> Image.Image:
    """Return a result's photo with its answer drawn on."""
    image = open_image(result.picture())
    scale = max(1, -(-LEAST_SIDE // max(image.size)))
    image = image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)
    draw_inspection(image, result.verdicts)
    if result.region:
        draw_box(image, result.region.box(image.size))
    if result.objects is None:
        draw_banner(image, caption(result.label, result.confidence, result.inspected))
    else:
        draw_objects(image, result.objects, (scale, scale))
    return image


def _targets(photos: Sequence[str], folder: Path) -> dict[str, Path]:
    """Give each photo a file of its own, in the same subfolders as it has among the others."""
    paths = {photo: Path(os.path.abspath(photo)) for photo in photos}
    common = os.path.commonpath([path.parent for path in paths.values()])
    targets = {photo: folder / path.relative_to(common) for photo, path in paths.items()}
    targets = {
        photo: one if one.suffix.lower() in (".jpg", ".jpeg", ".png") else one.with_name(f"{one.name}.jpg")
        for photo, one in targets.items()
    }
    if clashes := set(map(os.path.realpath, photos)).intersection(map(os.path.realpath, targets.values())):
        raise EdgeCilError(f"--save would overwrite {min(clashes)}; name another folder")
    return targets


def _save(image: Image.Image, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=90)
    except OSError as error:
        raise EdgeCilError(f"cannot write {path}: {error.strerror or error}") from error
