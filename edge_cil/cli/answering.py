"""The commands that answer images."""

from typing import TYPE_CHECKING, Any

import click

import edge_cil
from edge_cil.cli.options import (
    json_option,
    load_options,
    model_argument,
    plastic_options,
    print_json,
    print_table,
    roi_option,
    settings_options,
)
from edge_cil.settings import EvalSettings
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.limits import DEFAULT_THRESHOLD
from edge_cil_runtime.settings import PlasticSettings

if TYPE_CHECKING:
    from edge_cil_runtime.sources.frames import Roi


@click.command()
@model_argument
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@roi_option
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=DEFAULT_THRESHOLD,
    show_default=True,
    help="How certain a model that finds objects must be that something is one.",
)
@click.option(
    "--save", type=click.Path(file_okay=False), metavar="DIR", help="Write the images here, with the answers drawn on."
)
@json_option
@load_options
def predict(
    model: str,
    paths: tuple[str, ...],
    roi: "Roi | None",
    threshold: float,
    save: str | None,
    as_json: bool,
    loading: dict[str, Any],
) -> None:
    """Classify images, or folders of them. A model that was taught boxes finds the objects in each.

    A model that was taught with --inspect also says whether each shows a defect.
    """
    from edge_cil.predicting import describe, predict_all

    with edge_cil.load(model, **loading) as loaded:
        for result in predict_all(loaded, paths, roi, threshold, save):
            if as_json:
                print_json(result.to_dict(stream_fields=False))
            else:
                click.echo(describe(result, loaded.snapshot.labels_without_boxes))


@click.command("eval")
@model_argument
@click.argument("data", type=click.Path())
@json_option
@settings_options(EvalSettings, "options")
@load_options
@plastic_options
def evaluate(
    model: str, data: str, as_json: bool, options: dict[str, Any], loading: dict[str, Any], plastic: dict[str, Any]
) -> None:
    """Measure accuracy, rejection and latency on labelled images, mAP50 on images with boxes, or AUROC on defects."""
    with edge_cil.load(model, **loading) as loaded:
        if not loaded.classifier.names:
            raise EdgeCilError(f"{model} has no classes")
        report = edge_cil.evaluate(loaded, data, plastic=PlasticSettings(**plastic), **options)
    if as_json:
        print_json(report)
    elif "map50" in report:
        _print_box_evaluation(report)
    elif "inspection" in report:
        _print_inspection(report)
    else:
        _print_evaluation(report)
    if report["unreadable"]:
        raise EdgeCilError(f"{len(report['unreadable'])} of the images could not be read, and were left out")


def _print_evaluation(report: dict[str, Any]) -> None:
    """Print the classes from the best to the worst, and then the totals, so that the end shows what matters most."""
    rows: list[list[object]] = []
    for name, one in sorted(report["classes"].items(), key=lambda item: -(item[1]["accuracy"] or 0)):
        confusions = [f"{label} ({count})" for label, count in one["confusions"].items()]
        shown = ", ".join(confusions[:3] + ["..."] * bool(confusions[3:]))
        rows.append([name, one["images"], one["accuracy"], one["rejected"], shown])
    print_table(["class", "images", "accuracy %", "rejected %", "mistaken for"], rows)
    click.echo()
    rows = []
    for name, value in report.items():
        if name == "scored" and report["accuracy"] is None:
            rows.append(["scored images", value["images"]])
        elif name not in ("classes", "k", "scored", "unreadable"):
            title = f"top-{report['k']} accuracy" if name == "top_k" else name
            nested = value.items() if isinstance(value, dict) else [("", value)]
            rows += [[f"{title} {part}".replace("_", " "), figure] for part, figure in nested if figure is not None]
    print_table(["measure (rates in %)", "value"], rows)


def _print_inspection(report: dict[str, Any]) -> None:
    columns = {
        "good": "good",
        "defective": "defective",
        "auroc": "AUROC %",
        "good_rejected": "good rejected %",
        "defects_caught": "defects caught %",
        "pixel_auroc": "pixel AUROC %",
    }
    products = report["products"]
    kinds = [[name, kind, *own.values()] for name, one in products.items() for kind, own in one["kinds"].items()]
    if len(kinds) > len(products):
        print_table(["product", "defect", "images", "caught %"], kinds)
        click.echo()
    rows = [*products.items(), *([("all", report["inspection"])] if len(products) > 1 else [])]
    print_table(["product", *columns.values()], [[name, *map(one.get, columns)] for name, one in rows])


def _print_box_evaluation(report: dict[str, Any]) -> None:
    classes = sorted(report["classes"].items(), key=lambda item: -item[1]["ap50"])
    total = ["all", report["boxes"], report["map50"], *report["objects"].values()]
    print_table(
        ["class", "boxes", "AP50 %", "precision %", "recall %", "F1 %"],
        [*([name, *one.values()] for name, one in classes), total],
    )
    click.echo(
        f"\nmAP50 is {report['map50']} on {report['images']} images, or {report['map50_top3']} with three names a box."
    )
