"""The commands that carry classes between models."""

from dataclasses import asdict

import click

from edge_cil.cli.options import editing, json_option, model_argument, print_json, restore_option, with_photos_option


@click.command()
@model_argument
@click.argument("file", type=click.Path(dir_okay=False))
@click.argument("names", metavar="[CLASS]...", nargs=-1)
@with_photos_option
def pack(model: str, file: str, names: tuple[str, ...], with_photos: bool) -> None:
    """Write these classes, or all of them, to FILE, for merge."""
    from edge_cil_runtime.teach.report import counted

    click.echo(f"{file}: {counted(len(editing(model).pack(file, names, with_photos)), 'class', 'classes')}")


@click.command()
@model_argument
@click.argument("file", type=click.Path())
@restore_option
def merge(model: str, file: str, restore: bool) -> None:
    """Add the classes of a pack to MODEL. What was forgotten, moved or renamed in MODEL stays so."""
    from edge_cil_runtime.teach.report import counted

    for name, gained in editing(model).merge(file, restore).items():
        click.echo(f"{name}: added {counted(gained, 'photo', 'photos')}")


@click.command()
@model_argument
@click.argument("other")
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--token", envvar="EDGE_CIL_TOKEN", show_envvar=True, help="The token of the device at OTHER.")
@json_option
def sync(model: str, other: str, dry_run: bool, token: str | None, as_json: bool) -> None:
    """Bring MODEL and OTHER to the same classes. OTHER is a model's folder, or the URL of a running device."""
    from edge_cil_runtime.errors import EdgeCilError
    from edge_cil_runtime.loaded import open_peer
    from edge_cil_runtime.sync import exchange
    from edge_cil_runtime.sync.local import LocalPeer
    from edge_cil_runtime.teach.report import counted

    with open_peer(other, token) as peer:
        report = exchange.sync(LocalPeer(editing(model)).checked(), peer, dry_run)
    updates = [(model, report.here), (peer.name, report.there)]
    if as_json:
        print_json(asdict(report))
    for name, update in () if as_json else updates:
        photos = [f"kept photos: gains {update.photos}"] if update.photos else []
        lines = [*map(str, update.changes), *photos]
        click.echo(f"{name} {('would change:' if dry_run else 'changed:') if lines else 'is up to date.'}")
        for line in lines:
            click.echo(f"  {line}")
    problems = [
        f"{name} cannot learn {counted(update.unusable, 'photo', 'photos')} that another backbone learned and did not "
        "keep; teach or train them again there, with --keep-photos"
        for name, update in updates
        if update.unusable
    ]
    if problems:
        raise EdgeCilError("\n".join(problems))
