"""The teach command, and its report in words."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from edge_cil.cli.options import (
    camera_option,
    json_option,
    keep_photos_option,
    model_argument,
    print_json,
    reject_rate_option,
    roi_option,
    settings_options,
)
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.settings import LoadSettings

if TYPE_CHECKING:
    from edge_cil_runtime.sources.frames import Roi
    from edge_cil_runtime.teach.report import TeachReport


@click.command()
@model_argument
@click.argument("name")
@click.argument("photos", metavar="[PHOTO_OR_FOLDER]...", nargs=-1, type=click.Path())
@camera_option
@click.option("--seconds", type=click.FloatRange(0.1, 60), default=5.0, show_default=True, help="How long to film.")
@roi_option
@click.option("--empty/--no-empty", default=None, help="Whether this class means that nothing is there.")
@click.option(
    "--inspect/--no-inspect", default=None, help="Whether this class's photos are good parts to inspect others against."
)
@click.option("--defective", is_flag=True, help="These photos show defects of an inspected class.")
@click.option("--no-boxes", is_flag=True, help="Teach whole photos, even if COCO, YOLO or VOC files give their boxes.")
@click.option("--dry-run", is_flag=True, help="Show the report, and change nothing.")
@keep_photos_option
@reject_rate_option
@json_option
@settings_options(LoadSettings, "loading", only=("backend", "top_k"))
@settings_options(TrainSettings, "creating", only=("backbone", "size"))
def teach(
    model: str,
    name: str,
    photos: tuple[str, ...],
    camera: int | str | None,
    seconds: float,
    roi: "Roi | None",
    no_boxes: bool,
    dry_run: bool,
    as_json: bool,
    loading: dict[str, Any],
    creating: dict[str, Any],
    **options: Any,
) -> None:
    """Teach class NAME from photos or the camera, with no training. Creates MODEL if there is none.

    If the photos come with COCO, YOLO or VOC files, the boxes of NAME are taught, and the model then finds objects.
    """
    from edge_cil.teaching import teach
    from edge_cil_runtime.images import is_image_name

    if is_image_name(name) and os.path.isfile(name):
        raise click.UsageError(f"{name} is a photo; give the class's name before the photos")
    if bool(photos) == (camera is not None):
        raise click.UsageError("give either photos or --camera")
    report = teach(
        model,
        name,
        photos,
        camera,
        seconds,
        roi,
        dry_run,
        LoadSettings(**loading),
        creating,
        use_boxes=not no_boxes,
        **options,
    )
    print_json(asdict(report)) if as_json else click.echo(_describe(report))


def _describe(report: "TeachReport") -> str:
    from edge_cil_runtime.teach.report import counted

    skipped = f", skipped {report.skipped} that it already had" if report.skipped else ""
    verb = "would add" if report.revision is None else "added"
    likely = [confusion.name for confusion in report.confusions if confusion.likely]
    lines = [f"{report.name}: {verb} {counted(report.added, 'photo', 'photos')}{skipped}; {report.images} in all."]
    if report.also_in:
        lines.append(f"Some of its photos are also in: {', '.join(report.also_in)}. forget --photo removes one.")
    for photo in report.suspects:
        likeness = f"looks like {photo.looks_like}" if photo.looks_like else "is unlike the others"
        likeness = "looks defective" if report.inspection else likeness
        lines.append(f"Suspect photo: {f'{photo.source} ({photo.id})' if photo.source else photo.id} {likeness}.")
    if report.accuracy_range:
        lines.append("Expect {}% to {}% of new photos to be recognised.".format(*report.accuracy_range))
    if report.confusions:
        nearest = f"Not likely to be confused; the nearest class is {report.confusions[0].name}."
        lines.append(f"Likely to be confused with: {', '.join(likely)}." if likely else nearest)
        lines.append(f"The other classes lose {report.old_classes_lose:.1f} points to it.")
    if (inspection := report.inspection) and inspection.good_rejected is not None:
        lines.append(f"It is inspected against {counted(inspection.references, 'good photo', 'good photos')}.")
        lines.append(f"Expect about {inspection.good_rejected:g}% of good parts to be rejected.")
        if inspection.defects_caught is not None:
            known = counted(inspection.defective, "known defect", "known defects")
            lines.append(f"The threshold catches {inspection.defects_caught:.0f}% of its {known}.")
    return "\n".join([*lines, report.advice])
