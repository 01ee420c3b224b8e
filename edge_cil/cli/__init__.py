"""The command line. A command imports its job only when it runs, which keeps `--help` quick."""

import io
import logging
import os
import sys
from typing import Any

import click

from edge_cil.cli import answering, building, demo, editing, inspecting, research, running, syncing, teaching
from edge_cil_runtime.errors import EdgeCilError


class _Group(click.Group):
    """The one place where users' errors become a line and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EdgeCilError as error:
            message = str(error)
        except BrokenPipeError:  # the program that read the output has exited
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except KeyboardInterrupt:
            click.echo("stopped; what was saved is kept", err=True)
            ctx.exit(130)
        for line in message.splitlines():
            click.echo(f"error: {line}", err=True)
        ctx.exit(1)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from edge_cil.console import console  # prints above a progress bar or the status line

        console.print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="edge-cil")
def main() -> None:
    """Learn new classes without forgetting old ones, and answer a camera within a latency budget."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    log = logging.getLogger("edge_cil")
    log.handlers, log.propagate = [_LogHandler()], False
    log.setLevel(logging.INFO)


for module in (building, answering, running, teaching, editing, syncing, inspecting, research, demo):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
