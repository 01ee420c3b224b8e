"""The commands that create, export and rebuild a model, and that choose its backbone."""

import re
import shlex
from typing import Any

import click

import edge_cil
from edge_cil.cli.options import (
    json_option,
    keep_photos_option,
    model_argument,
    print_json,
    print_table,
    reject_rate_option,
    restore_option,
    settings_options,
    with_photos_option,
)
from edge_cil.training.settings import TrainSettings
from edge_cil_export.settings import ExportSettings


@click.command()
@model_argument
@click.argument("data", type=click.Path(), required=False)
@keep_photos_option
@reject_rate_option
@restore_option
@settings_options(TrainSettings, "options")
def train(model: str, data: str | None, options: dict[str, Any], **choices: Any) -> None:
    """Create MODEL, or add DATA's classes and images to it.

    DATA is a folder with a folder of images for each class, a folder that holds train/ and test/ of that form, or a
    CSV of path and label. A stopped run resumes when it is started again.

    DATA may also hold boxes as COCO, YOLO or VOC files. The model then finds objects.

    With no DATA, it trains adapters from the kept photos, for the classes that MODEL confuses.
    """
    from edge_cil_runtime.model.store import Store

    edge_cil.train(model, data, **choices, **options)
    manifest = Store(model).manifest()
    images = sum(entry.images for entry in manifest.classes)
    click.echo(
        f"{model}: {len(manifest.classes)} classes from {images} images, with {len(manifest.tasks)} task adapters"
    )


@click.command()
@model_argument
@settings_options(ExportSettings, "options")
@click.option("--data", type=click.Path(), help="Images to calibrate and check on.  [default: the kept photos]")
@click.option("--out", type=click.Path(), help="Write a complete, exported copy here, and leave MODEL as it is.")
@with_photos_option
@click.option("--replace", is_flag=True, help="If --out holds a model, drop its classes instead of merging them in.")
def export(model: str, data: str | None, out: str | None, options: dict[str, Any], **copying: bool) -> None:
    """Export MODEL to the fast engines, each checked against torch.

    For tensorrt, a workstation writes the graph, and the same command on the device builds the engine from it.
    """
    from edge_cil_runtime.backends import named_exports
    from edge_cil_runtime.model.store import Store

    for exported in edge_cil.export(model, data, out, **copying, **options):
        timing = f", {exported.pass_ms:.1f} ms a pass" if exported.pass_ms else ""
        click.echo(f"{out or model}: {exported.label}{timing}")
    store = Store(out or model)
    if len(runnable := named_exports(store, store.manifest().network, "auto")) > 1:
        click.echo(f"The default here is {runnable[0].label}.")


@click.command()
@model_argument
@click.option("--backbone", metavar="NAME", help="Move to this backbone: a timm name, or a folder.")
@click.option("--size", type=click.IntRange(32), help="The side of that backbone's input, in pixels.")
@click.option("--skip-missing", is_flag=True, help="Move even if some photos are not kept, and leave those out.")
def rebuild(model: str, backbone: str | None, size: int | None, skip_missing: bool) -> None:
    """Embed the kept photos again, as one revision that can be undone. A running camera goes on meanwhile."""
    click.echo(f"done: {edge_cil.rebuild(model, backbone, skip_missing, size).change}")


@click.command()
@click.argument("photos", metavar="MODEL|DATA", type=click.Path())
@click.option("--try", "names", metavar="NAME[@SIZE]", multiple=True, help="Try these instead of the short list.")
@json_option
def backbones(photos: str, names: tuple[str, ...], as_json: bool) -> None:
    """Compare a few backbones on a model's kept photos or on DATA, and recommend one.

    The accuracy is from cross-validation, and the latency is that of one pass on this machine.
    """
    from edge_cil_runtime.model.store import Store

    matches = [(name, re.fullmatch(r"(.+)@([0-9]+)", name)) for name in names]
    scores = edge_cil.backbones(
        photos, [(sized[1], int(sized[2])) if sized else (name, None) for name, sized in matches]
    )
    if as_json:
        return print_json([vars(one) for one in scores])
    rows: list[list[object]] = [
        [
            one.backbone,
            one.size,
            one.accuracy,
            one.latency_ms,
            one.megabytes,
            one.engine,
            "yes" if one.tunable else "no",
        ]
        for one in scores
    ]
    print_table(["backbone", "px", "accuracy %", "ms", "MB", "engine", "adapters"], rows)
    [best] = [one for one in scores if one.recommended]
    command = ["rebuild", photos] if Store(photos).exists() else ["train", "MODEL", photos]
    click.echo(f"\n{best.backbone} at {best.size} px is the fastest of the most accurate. To use it, run:")
    click.echo(shlex.join(["edge-cil", *command, "--backbone", best.backbone, "--size", str(best.size)]))
