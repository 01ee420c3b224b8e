"""The commands that change a model's classes."""

import os
import shlex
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
from edge_cil_runtime.settings import LoadSettings

if TYPE_CHECKING:
    from edge_cil_runtime.sources.frames import Roi
    from edge_cil_runtime.teach.editor import Editor
    from edge_cil_runtime.teach.report import TeachReport


def _editor(model: str) -> "Editor":
    from edge_cil_runtime.model.store import Store
    from edge_cil_runtime.teach.editor import Editor

    return Editor(Store(model))


@click.command()
@model_argument
@click.argument("name")
@click.argument("photos", metavar="[PHOTO_OR_FOLDER]...", nargs=-1, type=click.Path())
@camera_option
@click.option("--seconds", type=click.FloatRange(0.1, 60), default=5.0, show_default=True, help="How long to film.")
@roi_option
@click.option("--dry-run", is_flag=True, help="Only report.")
@json_option
@settings_options(LoadSettings, "loading", only=("backend", "top_k"))
@settings_options(TrainSettings, "creating", only=("backbone",))
def teach(
    model: str,
    name: str,
    photos: tuple[str, ...],
    camera: int | str | None,
    seconds: float,
    roi: "Roi | None",
    dry_run: bool,
    as_json: bool,
    loading: dict[str, Any],
    creating: dict[str, Any],
) -> None:
    """Teach class NAME from photos or the camera, with no training. Creates MODEL if there is none."""
    from edge_cil.teaching import teach
    from edge_cil_runtime.images import is_image_name

    if is_image_name(name) and os.path.isfile(name):
        raise click.UsageError(f"{name} is a photo; give the class's name before the photos")
    if bool(photos) == (camera is not None):
        raise click.UsageError("give either photos or --camera")
    report = teach(model, name, photos, camera, seconds, roi, dry_run, LoadSettings(**loading), creating)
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
        lines.append(f"Suspect photo: {f'{photo.source} ({photo.id})' if photo.source else photo.id} {likeness}.")
    if report.accuracy_range:
        lines.append("Expect {}% to {}% of new photos to be recognised.".format(*report.accuracy_range))
    if report.confusions:
        nearest = f"Not likely to be confused; the nearest class is {report.confusions[0].name}."
        lines.append(f"Likely to be confused with: {', '.join(likely)}." if likely else nearest)
        lines.append(f"The other classes lose {report.old_classes_lose:.1f} points to it.")
    return "\n".join([*lines, report.advice])


@click.command()
@model_argument
@click.option("--photos", is_flag=True, help="List the id of each photo, for forget --photo.")
@json_option
def classes(model: str, photos: bool, as_json: bool) -> None:
    """List the classes."""
    listed = _editor(model).classes(photos)
    if as_json:
        return print_json(listed)
    rows = [[" ".join(value) if isinstance(value, list) else value for value in entry.values()] for entry in listed]
    print_table(["class", "images", "task", *["photos"] * photos], rows)


@click.command()
@model_argument
@click.argument("name")
@click.argument("new_name")
def rename(model: str, name: str, new_name: str) -> None:
    """Give a class another name."""
    click.echo(f"done: {_editor(model).rename(name, new_name).change}")


@click.command()
@model_argument
@click.argument("name")
@click.option("--photo", "photos", multiple=True, metavar="FILE|ID", help="Only this photo; may be repeated.")
@click.option("--move-to", metavar="CLASS", help="Give the photos to this class instead.")
def forget(model: str, name: str, photos: tuple[str, ...], move_to: str | None) -> None:
    """Remove a class or some of its photos, or move them to another class."""
    editor = _editor(model)
    before = editor.store.manifest()
    after = editor.forget(name, photos or None, move_to)
    click.echo(f"done: {after.change}")
    if move_to:
        return
    click.echo("Their embeddings and hashes are gone from the model, and it is refitted without them.")
    adapters = {entry.adapter for entry in set(before.classes) - set(after.classes)} | {before.first_adapter}
    if adapters & after.blobs():
        click.echo("An adapter that may have been trained on them stays, because it is still in use.")
    click.echo(
        f"The history still holds them, for undo. To delete it, run: edge-cil history {shlex.quote(model)} --purge"
    )


@click.command()
@model_argument
@click.option("--to", type=int, metavar="REVISION", help="Return to this revision of the history instead.")
def undo(model: str, to: int | None) -> None:
    """Take back the last change."""
    from edge_cil_runtime.teach.report import counted

    manifest = _editor(model).undo(to)
    click.echo(f"done: {manifest.change}, with {counted(len(manifest.classes), 'class', 'classes')}")


@click.command()
@model_argument
@click.option("--purge", is_flag=True, help="Delete all earlier revisions, and with them all that was forgotten.")
@json_option
def history(model: str, purge: bool, as_json: bool) -> None:
    """List the revisions that undo can return to."""
    editor = _editor(model)
    if purge:
        editor.purge()
    listed = editor.history()
    print_json(listed) if as_json else print_table(list(listed[0]), [list(entry.values()) for entry in listed])


@click.command()
@model_argument
@click.argument("file", type=click.Path(dir_okay=False))
@click.argument("names", metavar="[CLASS]...", nargs=-1)
def pack(model: str, file: str, names: tuple[str, ...]) -> None:
    """Write these classes, or all, to FILE, for merge."""
    from edge_cil_runtime.teach.report import counted

    click.echo(f"{file}: {counted(len(_editor(model).pack(file, names)), 'class', 'classes')}")


@click.command()
@model_argument
@click.argument("file", type=click.Path())
def merge(model: str, file: str) -> None:
    """Add the classes of a pack to MODEL."""
    from edge_cil_runtime.teach.report import counted

    for name, gained in _editor(model).merge(file).items():
        click.echo(f"{name}: added {counted(gained, 'photo', 'photos')}")
