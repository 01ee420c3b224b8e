"""The commands that list and correct a model's classes, photos, settings and history."""

from typing import Any

import click

from edge_cil.cli.options import (
    editing,
    json_option,
    keep_photos_option,
    model_argument,
    print_json,
    print_table,
    reject_rate_option,
)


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
        _print_photos(listed, inspected={entry["name"] for entry in editor.classes() if entry.get("inspect")})
    if not (listed or written):
        click.echo(f"{model} keeps no such photos. --all lists those that it has learned without keeping them.")


def _print_photos(listed: list[dict[str, Any]], inspected: set[str]) -> None:
    def suspicion(photo: dict[str, Any]) -> str | None:
        if not photo["suspect"]:
            return None
        if photo["looks_like"]:
            return f"looks like {photo['looks_like']}"
        return "looks defective" if photo["label"] in inspected else "looks like no class"

    rows = []
    for photo in listed:
        label = photo["label"] + (" (defective)" if photo.get("defective") else "")
        rows.append([photo["id"], label, photo["source"], photo["added"], suspicion(photo)])
    print_table(["id", "class", "source", "added", "suspect"], rows)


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
