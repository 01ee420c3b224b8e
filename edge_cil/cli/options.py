"""Options made from the settings classes, and those that several commands share."""

import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from edge_cil_runtime.settings import Settings, plain_type

Command = Callable[..., None]

model_argument = click.argument("model", type=click.Path())
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# What some settings' options need beyond their type. Secrets may come from the environment, where `ps` shows none.
PARTICULARS: dict[str, dict[str, Any]] = {
    "web": {"is_flag": False, "flag_value": "8080", "metavar": "[[HOST:]PORT]"},
    "token": {"envvar": "EDGE_CIL_TOKEN", "show_envvar": True},
    "mqtt": {"envvar": "EDGE_CIL_MQTT", "show_envvar": True, "metavar": "URL"},
    "mqtt-ca": {"metavar": "FILE"},
}


def settings_options(
    settings: type[Settings], into: str, prefix: str = "", only: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """An option for each field. The command gets those that the user gave, as a dict in the argument `into`."""
    specs = [spec for spec in fields(settings) if not only or spec.name in only]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**arguments: Any) -> None:
            source = click.get_current_context().get_parameter_source
            values = {spec.name: arguments.pop(prefix + spec.name) for spec in specs}
            given = {name: value for name, value in values.items() if source(prefix + name) != ParameterSource.DEFAULT}
            command(**arguments, **{into: given})

        for spec in reversed(specs):
            name, kind = (prefix + spec.name).replace("_", "-"), plain_type(spec.type)
            least, most = spec.metadata["least"], spec.metadata["most"]
            if get_origin(kind) is Literal:
                kind = click.Choice(get_args(kind), case_sensitive=False)
            elif least is not None:
                kind = (click.IntRange if kind is int else click.FloatRange)(least, most)
            flag = f"--{name}/--no-{name}" if kind is bool else f"--{name}"
            details = {"help": spec.metadata["help"], **PARTICULARS.get(name, {})}
            click.option(flag, type=kind, default=spec.default, show_default=True, **details)(gather)
        return gather

    return decorate


def _parse_roi(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        x, y, width, height = map(float, text.split(",")) if text else (0, 0, 0, 0)
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not four numbers X,Y,W,H") from error
    return (x, y, width, height) if text else None


def _parse_source(_context: click.Context, _parameter: click.Parameter, name: str | None) -> str | None:
    """NVIDIA's camera library prints to standard output. That goes to the log, and the results keep a copy of it."""
    if name and re.search(r"(?i)^csi:|nvarguscamerasrc", name):
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        os.dup2(2, 1)
    return name


def _parse_camera(context: click.Context, parameter: click.Parameter, name: str | None) -> int | str | None:
    return int(name) if name and name.isdecimal() else _parse_source(context, parameter, name)


def source_option(help: str) -> Callable[[Command], Command]:
    return click.option("--source", metavar="VIDEO|FOLDER|URL|PIPELINE", callback=_parse_source, help=help)


roi_option = click.option(
    "--roi", metavar="X,Y,W,H", callback=_parse_roi, help="The part of the frame to look at, in pixels or in shares."
)
camera_option = click.option(
    "--camera",
    is_flag=False,
    flag_value="0",
    callback=_parse_camera,
    metavar="[0|/dev/video2|csi:0]",
    help="A camera; the first by default.",
)


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def print_table(headings: list[str], rows: list[list[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
