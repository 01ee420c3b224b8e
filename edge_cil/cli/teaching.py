"""The commands that change a model's classes."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from edge_cil.cli.options import (
    camera_option,
    json_option,
    model_argument,
    print_json,
    print_table,
    roi_option,
    settings_options,
)
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.settings import DEFAULT_REJECT_RATE, LoadSettings

if TYPE_CHECKING:
    from edge_cil_runtime.sources.frames import Roi
    from edge_cil_runtime.teach.editor import Editor
    from edge_cil_runtime.teach.report import TeachReport


keep_photos_option = click.option(
    "--keep-photos/--no-keep-photos",
    default=None,
    help="Whether the model keeps a small copy of each photo from now on.  [default: as before; a new model does]",
)
reject_rate_option = click.option(
    "--reject-rate",
    type=float,
    metavar="FRACTION",
    help=f"The fraction of known things to call unknown, and of good parts to reject.  "
    f"[default: as before; at first {DEFAULT_REJECT_RATE}]",
)
restore_option = click.option(
    "--restore", is_flag=True, help="Also add photos and classes that were forgotten or moved."
)
with_photos_option = click.option("--with-photos", is_flag=True, help="Include the kept photos.")


def editing(model: str) -> "Editor":
    """Open an editor for the rest of the command."""
    from edge_cil_runtime.loaded import open_editor

    return click.get_current_context().with_resource(open_editor(model))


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
    empty: bool | None,
    inspect: bool | None,
    defective: bool,
    no_boxes: bool,
    dry_run: bool,
    keep_photos: bool | None,
    reject_rate: float | None,
    as_json: bool,
    loading: dict[str, Any],
    creating: dict[str, Any],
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
        keep_photos,
        reject_rate,
        empty,
        not no_boxes,
        inspect,
        defective,
    )
    print_json(asdict(report)) if as_json else click.echo(_describe(report))


def _describe(report: "TeachReport") -> str:
    from edge_cil_runtime.teach.report import counted

    skipped = f", passed over {report.skipped} that it had" if report.skipped else ""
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


@click.command()
@model_argument
@click.option("--photos", is_flag=True, help="List the id of each photo, for forget --photo.")
@json_option
def classes(model: str, photos: bool, as_json: bool) -> None:
    """List the classes."""
    listed = editing(model).classes(photos)
    if as_json:
        return print_json(listed)
    extras = sorted({key for entry in listed for key in entry} - {"name", "images", "task", "photos"})
    keys = ["name", "images", "task", *extras, *["photos"] * photos]
    print_table(["class", *keys[1:]], [[_cell(key, entry.get(key)) for key in keys] for entry in listed])


def _cell(key: str, value: Any) -> object:
    from edge_cil_runtime.model.origins import View

    if key == "regions" and value:
        return " ".join(str(View(**one)) for one in value)
    return "yes" if value is True else " ".join(value) if isinstance(value, list) else value


@click.command()
@model_argument
@click.argument("name")
@click.argument("new_name")
def rename(model: str, name: str, new_name: str) -> None:
    """Give a class another name."""
    click.echo(f"done: {editing(model).rename(name, new_name).change}")


@click.command()
@model_argument
@click.argument("name")
@click.option("--photo", "photos", multiple=True, metavar="FILE|ID", help="Only this photo; may be repeated.")
@click.option("--move-to", metavar="CLASS", help="Give the photos to this class instead.")
def forget(model: str, name: str, photos: tuple[str, ...], move_to: str | None) -> None:
    """Remove a class or some of its photos, or move them to another class."""
    editor = editing(model)
    before = editor.store.manifest()
    after = editor.forget(name, photos or None, move_to)
    click.echo(f"done: {after.change}")
    if move_to:
        return
    click.echo("The model is refitted without these photos.")
    adapters = {entry.adapter for entry in set(before.classes) - set(after.classes)} | {before.first_adapter}
    if adapters & after.blobs():
        click.echo("An adapter that may have been trained on them stays, because it is still in use.")
    click.echo(
        f"The history still holds them, for undo. To delete them, run: {editor.store.command('history', '--purge')}"
    )


@click.command()
@model_argument
@click.argument("name", required=False)
@click.option("--all", "every", is_flag=True, help="Also list the photos that were learned but not kept.")
@click.option("--out", type=click.Path(), metavar="DIR", help="Write the photos here, with a folder for each class.")
@json_option
def photos(model: str, name: str | None, every: bool, out: str | None, as_json: bool) -> None:
    """List the kept photos of class NAME or of all classes, with suspects first."""
    from edge_cil_runtime.teach.report import counted

    editor = editing(model)
    written = editor.write_photos(out, name) if out else []
    listed = editor.photos(name, kept_only=not every) if as_json or not out else []
    if as_json:
        return print_json(listed)
    if out:
        click.echo(f"{out}: {counted(len(written), 'photo', 'photos')}")
    elif listed:
        rows = [[*(one[key] for key in ("id", "label", "source", "added")), _suspicion(one)] for one in listed]
        print_table(["id", "class", "source", "added", "suspect"], rows)
    if not (listed or written):
        click.echo(f"{model} keeps no such photos. --all lists those that it has learned without keeping them.")


def _suspicion(photo: dict[str, Any]) -> str | None:
    return f"looks like {photo['looks_like'] or 'no class'}" if photo["suspect"] else None


@click.command()
@model_argument
@keep_photos_option
@reject_rate_option
@json_option
def configure(model: str, keep_photos: bool | None, reject_rate: float | None, as_json: bool) -> None:
    """Show the model's settings, or change them."""
    settings = editing(model).configure(keep_photos, reject_rate).model_dump(include={"keep_photos", "reject_rate"})
    print_json(settings) if as_json else print_table(["setting", "value"], list(map(list, settings.items())))


@click.command()
@model_argument
@click.option("--to", type=int, metavar="REVISION", help="Return to this revision of the history instead.")
@click.option("--expect", type=int, metavar="REVISION", help="Refuse unless this is still the current revision.")
def undo(model: str, to: int | None, expect: int | None) -> None:
    """Take back the last change."""
    from edge_cil_runtime.teach.report import counted

    manifest = editing(model).undo(to, expect)
    click.echo(f"done: {manifest.change}; the model is left with {counted(len(manifest.classes), 'class', 'classes')}")


@click.command()
@model_argument
@click.option("--purge", is_flag=True, help="Delete all earlier revisions, and with them all that was forgotten.")
@json_option
def history(model: str, purge: bool, as_json: bool) -> None:
    """List the revisions that undo can return to."""
    editor = editing(model)
    if purge:
        editor.purge()
    listed = editor.history()
    print_json(listed) if as_json else print_table(list(listed[0]), [list(entry.values()) for entry in listed])
