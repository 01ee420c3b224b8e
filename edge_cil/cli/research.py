"""The commands for comparing methods."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from edge_cil.benchmark.presets import PRESETS
from edge_cil.benchmark.settings import PAPERS_SEED, BenchmarkSettings, ProtocolSettings
from edge_cil.cli.options import Command, json_option, print_json, print_table, settings_options
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.errors import require
from edge_cil_runtime.settings import AdaptMode, LoadSettings, Method, PlasticSettings

RECIPE = tuple(spec.name for spec in fields(TrainSettings) if spec.name not in ("method", "seed", "tasks"))


def _list_option(flag: str, into: str, kind: Any, help: str) -> Callable[[Command], Command]:
    """Make an option that may be repeated, or hold several values between commas."""
    choices = get_args(kind) or kind
    if isinstance(choices, tuple):
        kind, help = click.Choice(choices, case_sensitive=False), f"Any of {', '.join(choices)}.  {help}"

    def split(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
        values = (kind.convert(part.strip(), parameter, context) for text in texts for part in text.split(","))
        return list(dict.fromkeys(values))

    return click.option(flag, into, multiple=True, callback=split, metavar="A[,B...]", help=help)


@click.command()
@click.argument("data", nargs=-1, required=True, type=click.Path())
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS), case_sensitive=False),
    metavar="NAME",
    help=f"A paper's settings: {', '.join(PRESETS)}.",
)
@_list_option("--method", "methods", Method, f"[default: the preset's, or {TrainSettings.method}]")
@_list_option(
    "--seed", "seeds", click.IntRange(0, 2**31), f"Seeds the class order and training.  [default: {PAPERS_SEED}]"
)
@_list_option("--adapt", "adapts", AdaptMode, "[default: off; plastic for that method]")
@_list_option("--order", "orders", ("shuffled", "sorted"), "[default: shuffled]")
@_list_option(
    "--top-k", "top_ks", click.IntRange(1), f"How many classes the adapters re-rank.  [default: {LoadSettings.top_k}]"
)
@_list_option("--corruption", "corruptions", click.STRING, "Corrupt the test images by NAME[:SEVERITY], or none.")
@click.option("--download", is_flag=True, help="First download CIFAR-100 into DATA, unless it is there.")
@json_option
@settings_options(ProtocolSettings, "protocol")
@settings_options(BenchmarkSettings, "options")
@settings_options(TrainSettings, "training", only=RECIPE)
@settings_options(PlasticSettings, "plastic", prefix="plastic_")
def benchmark(download: bool, as_json: bool, options: dict[str, Any], **asked: Any) -> None:
    """Compare methods by accuracy and latency, learning DATA's classes task by task.

    DATA holds train/ and test/. DATA:N is its first N classes, and several DATA are a task each. Every combination of
    the listed values is a run. Options override a preset's settings. A stopped benchmark resumes when started again.
    """
    from edge_cil.benchmark.table import results_table, seeds_table

    if download:
        if len(asked["data"]) > 1 or "cifar100" not in (asked["preset"] or "cifar100"):
            raise click.UsageError("--download fetches only CIFAR-100, into a single DATA")
        require("edge_cil.benchmark.cifar", "train").download_cifar100(Path(asked["data"][0]))
    job, settings = require("edge_cil.benchmark.run", "train"), BenchmarkSettings(**options)
    report = job.benchmark(job.Request(**asked), settings)
    if as_json:
        return print_json(report)
    print_table(*results_table(report["runs"]))
    if len(report["summary"]) < len(report["runs"]):
        click.echo()
        print_table(*seeds_table(report["summary"]))
    click.echo(f"\nThe report is {Path(settings.out, 'report.html')}")
