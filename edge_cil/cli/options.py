"""Options made from the settings classes, and those that several commands share."""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from edge_cil_runtime.settings import DEFAULT_REJECT_RATE, LoadSettings, PlasticSettings, Settings, plain_type

if TYPE_CHECKING:
    from edge_cil_runtime.teach.editor import Editor

Command = Callable[..., None]

model_argument = click.argument("model", type=click.Path())
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _UnsplitText(click.types.StringParamType):
    envvar_list_splitter = "\n"  # by default, a repeatable option's variable is split at the spaces in a password


# Extra arguments for some options. Secrets may come from the environment, so that `ps` does not show them.
CLICK_ARGUMENTS: dict[str, dict[str, Any]] = {
    "web": {"is_flag": False, "flag_value": "8080", "metavar": "[[HOST:]PORT]"},
    "token": {"envvar": "EDGE_CIL_TOKEN", "show_envvar": True},
    "mqtt": {"envvar": "EDGE_CIL_MQTT", "show_envvar": True, "metavar": "URL", "type": _UnsplitText()},
    "sync": {"envvar": "EDGE_CIL_SYNC", "show_envvar": True, "metavar": "URL", "type": _UnsplitText()},
    "webhook": {"envvar": "EDGE_CIL_WEBHOOK", "show_envvar": True, "metavar": "URL", "type": _UnsplitText()},
    "dwell": {"metavar": "SECONDS"},
    "totals": {"metavar": "FILE"},
    "save-items": {"metavar": "FOLDER"},
    "mqtt-ca": {"metavar": "FILE"},
}
# These options refuse to be given twice, because click would silently drop the first value.
OUTPUTS = ("jsonl", "save-video", "save-uncertain", "save-items", "totals", "webhook", "web", "mqtt", "sync")


def settings_options(
    settings: type[Settings], into: str, prefix: str = "", only: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Add an option for each field. The command gets those that the user gave, as a dict in the argument `into`."""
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
            details = {"type": kind, "help": spec.metadata["help"], **CLICK_ARGUMENTS.get(name, {})}
            if name in OUTPUTS:
                details |= {"multiple": True, "callback": lambda _, parameter, values: _single(parameter, values)}
            click.option(flag, default=spec.default, show_default=True, **details)(gather)
        return gather

    return decorate


def _single(parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """click keeps only the last value of a repeated option, so these options collect them all, to refuse a second."""
    if len(values) > 1:
        raise click.UsageError(f"{parameter.opts[0]} is given {len(values)} times, but one run takes only one")
    return values[0] if values else None


def _four_numbers(text: str, form: str) -> tuple[float, ...]:
    with suppress(ValueError):
        if len(numbers := tuple(map(float, text.split(",")))) == 4:
            return numbers
    raise click.BadParameter(f"{text!r} is not four numbers {form}")


def _parse_numbers(
    _context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> tuple[float, ...] | None:
    return _four_numbers(text, str(option.metavar)) if (text := _single(option, values)) else None


def _parse_zones(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    zones = {}
    for name, _, numbers in (text.rpartition("=") for text in values):
        if not name or name in zones:
            raise click.BadParameter(f"give each zone a name of its own, as in door={numbers}")
        zones[name] = _four_numbers(numbers, "X,Y,W,H")
    return zones


def protect_stdout(source: str) -> None:
    """NVIDIA's camera library prints to standard output, so that goes to the log, and the results use a copy of it."""
    if re.search(r"(?i)^csi:|nvarguscamerasrc", source) and sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        os.dup2(2, 1)


def _parse_source(_context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    if name := _single(parameter, values):
        protect_stdout(name)
    return name


def _parse_camera(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> int | str | None:
    name = _parse_source(context, parameter, values)
    return int(name) if name and name.isdecimal() else name


def source_option(help: str) -> Callable[[Command], Command]:
    return click.option(
        "--source", metavar="VIDEO|FOLDER|URL|PIPELINE", multiple=True, callback=_parse_source, help=help
    )


load_options = settings_options(LoadSettings, "loading")
plastic_options = settings_options(PlasticSettings, "plastic", prefix="plastic_")
roi_option = click.option(
    "--roi",
    metavar="X,Y,W,H",
    multiple=True,
    callback=_parse_numbers,
    help="The part of the frame to look at, in pixels or in fractions of the frame.",
)
zone_option = click.option(
    "--zone",
    "zones",
    metavar="NAME=X,Y,W,H",
    multiple=True,
    callback=_parse_zones,
    help="A named part of the frame, with answers of its own. Give it once for each zone.",
)
line_option = click.option(
    "--line",
    metavar="X1,Y1,X2,Y2",
    multiple=True,
    callback=_parse_numbers,
    help="Count only the items that cross this line, with their direction. It implies --items many.",
)
camera_option = click.option(
    "--camera",
    is_flag=False,
    flag_value="0",
    multiple=True,
    callback=_parse_camera,
    metavar="[0|/dev/video2|csi:0]",
    help="The camera to open. With no value, it is the first one. For a size and rate, write 0:1920x1080@30.",
)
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


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def print_table(headings: list[str], rows: list[list[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
