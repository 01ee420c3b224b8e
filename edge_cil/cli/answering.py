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
    settings_options,
)
from edge_cil.settings import EvalSettings
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings, StreamSettings

if TYPE_CHECKING:
    pass


@click.command()
@model_argument
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@json_option
@load_options
def predict(model: str, paths: tuple[str, ...], as_json: bool, loading: dict[str, Any]) -> None:
    """Classify images, or folders of them."""
    from edge_cil_runtime.images import expand_folders
    from edge_cil_runtime.sources.iterables import picture_source

    source = picture_source("images", expand_folders(paths), StreamSettings.fps)
    with edge_cil.load(model, **loading) as loaded:
        for result in loaded.stream(source, one_at_a_time=True):  # so each latency is that of a photo on its own
            if as_json:
                print_json(result.to_dict(stream_fields=False))
            else:
                click.echo(f"{result.source}\t{result.describe()}")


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
    """Measure accuracy, rejection and latency on labelled images."""
    with edge_cil.load(model, **loading) as loaded:
        if not loaded.classifier.names:
            raise EdgeCilError(f"{model} has no classes")
        report = edge_cil.evaluate(loaded, data, plastic=PlasticSettings(**plastic), **options)
    if as_json:
        print_json(report)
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
