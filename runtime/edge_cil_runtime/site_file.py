"""Reads `site.toml`. Its keys are the options of `run`, and those at the top are the defaults of every camera."""

import difflib
import os
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import LoadSettings, OutputSettings, Settings, StreamSettings
from edge_cil_runtime.sinks.folder import slug
from edge_cil_runtime.sources.cameras import is_camera
from edge_cil_runtime.zones import Zone, all_zones, checked_names

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_CAMERAS = 16
MAX_CHARACTERS = 1_000_000

SITE_ONLY = ("web", "token", "cameras")
CAMERA_ONLY = ("source", "camera", "roi", "zones")
OPTIONS = [spec.name for kind in (LoadSettings, StreamSettings, OutputSettings) for spec in fields(kind)]
INHERITED = ("model", "loop", "line", *(name for name in OPTIONS if name not in SITE_ONLY))
ZONE_KEYS = tuple(spec.name for spec in fields(Zone))
OUTPUT_PATHS = ("jsonl", "save_video", "save_uncertain", "save_items", "totals")
TABLES = {"cameras": "[cameras.NAME]", "zones": "[cameras.CAMERA.zones.NAME]"}
EXAMPLE = 'add a table such as [cameras.door], with source = "rtsp://..." and model = "shop"'
LOOK_ALIKES = {  # the remedy for each Unicode category
    "Zs": "replace it with a plain space",
    "Cf": "delete it",
    **dict.fromkeys(("Pi", "Pf"), "use straight quotes"),
    "Ps": "use a plain bracket or a straight quote",
    "Pd": "replace it with a plain hyphen",
}

Table = dict[str, Any]
Kind = TypeVar("Kind", bound=Settings)


@dataclass(frozen=True)
class CameraPlan:
    """One camera of the file. Each zone's `model` is a path."""

    source: str
    loop: bool
    zones: dict[str | None, Zone]
    loading: LoadSettings
    streaming: StreamSettings
    outputs: OutputSettings


@dataclass(frozen=True)
class SitePlan:
    path: Path
    cameras: dict[str, CameraPlan]
    outputs: OutputSettings  # only `web` and `token`


@contextmanager
def at(place: object) -> Iterator[None]:
    """Say where an error arose."""
    try:
        yield
    except EdgeCilError as error:
        raise EdgeCilError(f"{place}: {error}") from error


def read_site(path: Path, overrides: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> SitePlan:
    """`overrides` replace the file's options for every camera, and `defaults` fill in those that it leaves out."""
    with at(path):
        top = {**(defaults or {}), **_table(_parse(path), (*INHERITED, *SITE_ONLY), path.parent)}
        if not (cameras := _named_tables(top, "cameras")):
            raise EdgeCilError(f"there are no cameras; {EXAMPLE}")
        if len(cameras) > MAX_CAMERAS:
            raise EdgeCilError(f"a site may have at most {MAX_CAMERAS} cameras, not {len(cameras)}; run several sites")
        for kind in (LoadSettings, StreamSettings, OutputSettings):  # so that a mistake is reported where it is written
            _settings(kind, top)
        plans = {}
        for name, camera in zip(checked_names(cameras, "camera"), cameras.values(), strict=True):
            with at(f"cameras.{name}"):
                own = _table(camera, (*INHERITED, *CAMERA_ONLY), path.parent)
                plans[name] = _camera(name, {**top, **own, **overrides}, path.parent)
        served = _settings(OutputSettings, {**top, **overrides})
        return SitePlan(path, plans, OutputSettings(web=served.web, token=served.token))


def _parse(path: Path) -> Table:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise EdgeCilError(f"it is longer than {MAX_CHARACTERS:,} characters, so it is no site file")
        return tomllib.loads(text)
    except OSError as error:
        raise EdgeCilError(f"cannot read it: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise EdgeCilError("it is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EdgeCilError(f"it is not valid TOML: {error}{_syntax_hint(str(error), text)}") from error


def _syntax_hint(error: str, text: str) -> str:
    """Text from a web page or a word processor has spaces and quotes that only look like plain ones."""
    place = re.search(r"at line (\d+), column (\d+)", error)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if not found.isascii() and (remedy := LOOK_ALIKES.get(unicodedata.category(found))):
        return f"; the character there is a {unicodedata.name(found).lower()}, so {remedy}"
    if re.search(r"(?i)escape|hex", error):
        return "; put a path with backslashes in single quotes"
    return '; text needs quotes: model = "shop"' if "Invalid value" in error else ""


def _table(given: Any, known: Collection[str], folder: Path) -> Table:
    """Check a table's keys, fill in environment variables, and resolve paths from the file's folder."""
    if not isinstance(given, dict):
        raise EdgeCilError(f"this must be a table; {EXAMPLE}")
    table = {}
    for written, value in given.items():
        if (key := written.lower().replace("-", "_")) not in known:
            raise EdgeCilError(f"there is no key {written!r} here; {_remedy(key, known)}")
        if key in table:
            raise EdgeCilError(f"{key} is given twice, in two spellings")
        with at(key):
            table[key] = _value(key, value, folder)
    return table


def _remedy(key: str, known: Collection[str]) -> str:
    if key == "camera" and "cameras" in known:
        return "did you mean 'cameras'? Write [cameras.NAME] for each, and its source below"
    if key == "zones":
        return f"write {TABLES[key]} for each zone"
    if key in SITE_ONLY:
        return "move it to the top of the file, above the first table"
    if key in (*CAMERA_ONLY, *INHERITED):
        return "move it to a camera's table, such as [cameras.door]"
    close = difflib.get_close_matches(key, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(known))}"


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in ("web", "source", "camera") and type(value) is int:
        return str(value)
    if key == "web" and isinstance(value, bool):
        return "8080" if value else None
    if key in ("source", "camera", "model") and not (isinstance(value, str) and value):
        raise EdgeCilError(f"it must be text in quotes, not {value!r}")
    if key == "loop" and not isinstance(value, bool):
        raise EdgeCilError(f"it must be true or false, not {value!r}")
    if not isinstance(value, str):
        return value
    value = re.sub(r"\$\{(\w+)\}", _variable, value)
    is_file = key in ("source", "camera") and not ("://" in value or is_camera(value))
    is_path = is_file or (key in ("model", "mqtt_ca", *OUTPUT_PATHS) and value not in ("", "-"))
    return str(folder / os.path.expanduser(value)) if is_path else value


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise EdgeCilError(f"the environment variable {match[1]} is not set")
    return os.environ[match[1]]


def _named_tables(table: Table, key: str) -> Table:
    if not isinstance(named := table.get(key, {}), dict):
        raise EdgeCilError(f"{key} must be tables with names; write {TABLES[key]} for each, in single brackets")
    return named


def _settings(kind: type[Kind], table: Table) -> Kind:
    return kind(**{spec.name: table[spec.name] for spec in fields(kind) if spec.name in table})


def _camera(name: str, table: Table, folder: Path) -> CameraPlan:
    if ("source" in table) == ("camera" in table):
        raise EdgeCilError('give it one source, such as source = "rtsp://camera/stream" or source = 0')
    streaming, outputs = _settings(StreamSettings, table), _settings(OutputSettings, table)
    paths = {key: path.replace("{camera}", slug(name)) for key in OUTPUT_PATHS if (path := getattr(outputs, key))}
    zones = {}
    for zone_name, given in _named_tables(table, "zones").items():
        with at(f"zones.{zone_name}"):
            own = _table(given, ZONE_KEYS, folder) if isinstance(given, dict) else {"roi": given}
            if "roi" not in own:
                raise EdgeCilError("it has no roi; add roi = [x, y, width, height]")
            zones[zone_name] = Zone(**own)
    filled = all_zones(zones, Zone(table.get("roi"), None, streaming.dwell, streaming.items, table.get("line")))
    filled = {key: replace(zone, model=zone.model or table.get("model")) for key, zone in filled.items()}
    if not all(zone.model for zone in filled.values()):
        raise EdgeCilError('it has no model; add model = "FOLDER" here, or at the top for every camera')
    source, loading = table.get("source") or table["camera"], _settings(LoadSettings, table)
    return CameraPlan(source, table.get("loop", False), filled, loading, streaming, replace(outputs, **paths))
