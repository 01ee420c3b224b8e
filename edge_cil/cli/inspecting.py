"""The commands that examine an installation and its speed."""

import json
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import click

from edge_cil.cli.options import (
    camera_option,
    json_option,
    model_argument,
    print_json,
    print_table,
    settings_options,
    source_option,
)
from edge_cil.profiling.settings import ProfileSettings
from edge_cil_runtime.errors import EdgeCilError

OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command()
@model_argument
@camera_option
@source_option("Real frames, instead of drawn ones.")
@settings_options(ProfileSettings, "options")
@json_option
@click.option("--html", type=OUTPUT, help="Write a report with plots here.")
@click.option("--trace", type=OUTPUT, help="Write a trace for Perfetto here.")
def profile(
    model: str,
    camera: str | None,
    source: str | None,
    as_json: bool,
    html: Path | None,
    trace: Path | None,
    options: dict[str, Any],
) -> None:
    """Time each stage on each backend, flat out and at the camera's rate."""
    from edge_cil.jetson import Jetson
    from edge_cil.profiling import page, tables
    from edge_cil.profiling import profile as profiling
    from edge_cil.profiling import trace as tracing

    if camera is not None and source is not None:
        raise click.UsageError("give either --camera or --source")
    for path in filter(None, (html, trace)):
        if not path.parent.is_dir():  # now, and not after minutes of measuring
            raise EdgeCilError(f"cannot write {path}: there is no folder {path.parent}")
    result = profiling.profile(model, camera or source, ProfileSettings(**options), Jetson.find())
    if as_json:
        print_json(result.report)
    else:
        for table in tables.tables(result.report):
            print_table(table.headings, table.rows)
            click.echo()
    if html:
        html.write_text(page.page(result), "utf-8", "backslashreplace")
    if trace:
        trace.write_text(json.dumps(tracing.trace(result.measurements)))


@click.command()
@click.argument("model", type=click.Path(), required=False)
@json_option
def doctor(model: str | None, as_json: bool) -> None:
    """Check the installation, and test MODEL on each backend that is here."""
    from edge_cil.doctor.installation import check_installation
    from edge_cil.doctor.model import check_model
    from edge_cil.jetson import Jetson

    findings = []
    for finding in chain(check_installation(Jetson.find()), () if model is None else check_model(model)):
        findings.append(finding)
        if not as_json:
            click.echo(f"{finding.status:<6}{finding.subject:<21}{finding.detail}")
    if as_json:
        print_json(list(map(asdict, findings)))
    if failed := dict.fromkeys(finding.subject for finding in findings if finding.status == "fail"):
        raise EdgeCilError(f"these checks failed: {', '.join(failed)}")
