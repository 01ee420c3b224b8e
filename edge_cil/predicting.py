"""`predict`: answer photos one after another, and save them with the answers drawn on."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from edge_cil_runtime.drawing import caption, draw_banner, draw_box, draw_objects
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import expand_folders, open_image
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.results import Result
from edge_cil_runtime.sources.frames import Roi

LEAST_SIDE = 320  # a smaller photo is enlarged, so that its text fits


def predict_all(
    model: Model, paths: Sequence[str], roi: Roi | None, threshold: float, save: str | None
) -> Iterator[Result]:
    """A photo that cannot be read does not stop the others. All such errors are raised together at the end."""
    photos, errors = [str(path) for path in expand_folders(paths)], []
    targets = _targets(photos, Path(save)) if save else {}
    for photo in photos:
        try:
            result = model.predict(photo, roi=roi, threshold=threshold)
        except EdgeCilError as error:
            errors.append(str(error))
            continue
        if save:
            _save(drawn(result), targets[photo])
        yield result
    if errors:
        raise EdgeCilError("\n".join(dict.fromkeys(errors)))


def describe(result: Result) -> str:
    """Give a line for the photo or, if the model finds objects, one for each object."""
    if result.objects is None:
        return f"{result.source}\t{result.describe()}"
    lines = [
        f"{result.source}\t{one.label or 'unknown'}\t{one.confidence:.0%}\t{','.join(map(str, one.box))}"
        for one in result.objects
    ]
    return "\n".join(lines) or f"{result.source}\tno objects"


def drawn(result: Result) -> Image.Image:
    """Return a result's photo with its answer drawn on."""
    image = open_image(result.picture())
    scale = max(1, -(-LEAST_SIDE // max(image.size)))
    image = image.resize((scale * image.width, scale * image.height), Image.Resampling.NEAREST)
    if result.region:
        draw_box(image, result.region.box(image.size))
    if result.objects is None:
        draw_banner(image, caption(result.label, result.confidence))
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
