"""The manual's code blocks, and a way to run its commands as they are written."""

import logging
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from edge_cil.cli import main
from tests.rig import Command

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class Reader:
    """Someone who types a page's commands in order, in the current folder, with their own hosts and cameras."""

    def __init__(self, page, replacements=None):
        self.page, self.replacements = page, replacements or {}
        self.commands = [line for block in blocks(page, "sh") for line in block.splitlines()]

    def adapted(self, text):
        for written, own in self.replacements.items():
            text = text.replace(written, str(own))
        return text

    def next_words(self, start):
        """Return the words of the next command, which must begin with `start`."""
        command = self.commands.pop(0)
        assert command.startswith(start), f"{self.page} goes on with: {command}"
        return shlex.split(os.path.expandvars(self.adapted(command)), comments=True)

    def run(self, start, *more):
        """Run the next command and return its output. edge-cil runs in this process, which has torch loaded already."""
        program, *arguments = [*self.next_words(start), *map(str, more)]
        if program != "edge-cil":
            return subprocess.check_output([program, *arguments], text=True, timeout=90)
        with mock.patch.multiple(logging.getLogger("edge_cil"), handlers=[], propagate=True):  # main replaces both
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def start(self, start, *more):
        """Start the next command in a process of its own."""
        return Command(*self.next_words(start)[1:], *more)
