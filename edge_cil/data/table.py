"""Reads a CSV file of image paths and classes, in the forms that spreadsheets and labelling tools save."""

import csv
import io
import logging
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from edge_cil.data.columns import Columns, Row, find_columns, has_known_heading
from edge_cil.data.files import file_key, read_bytes
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import SUFFIXES
from edge_cil_runtime.model.names import clean_name

log = logging.getLogger("edge_cil")

MAX_ERRORS = 20


class Entry(NamedTuple):
    line: int
    path: Path
    label: str
    split: str | None  # None if the table has no split column


def read_table(table: Path) -> list[Entry]:
    """Return the labelled rows. An error names each wrong row."""
    rows = _read_rows(table)
    first = next((index for index, row in enumerate(rows) if _has_image(row.cells)), None)
    if first is None:
        raise EdgeCilError(f"{table} has no row with an image's path and a label")
    path_column = next(column for column, cell in enumerate(rows[first].cells) if _is_image(cell))
    while first and _has_misspelt_path(rows[first - 1], path_column):
        first -= 1
    columns = find_columns(table, rows[:first], rows[first:], path_column)
    finder, entries, errors = _FileFinder(table.parent), [], []
    for row in _without_unlabelled(table, rows[first:], columns):
        try:
            if columns.count and any(row.cells[columns.count :]):
                raise EdgeCilError("it has more cells than the header; put quotes round text that holds the separator")
            if not _is_image(path := row.cell(path_column)):
                raise EdgeCilError(f"{path!r} is not the path of an image")
            entries.append(Entry(row.line, finder.find(path), _label(row, columns), columns.split(row)))
        except EdgeCilError as error:
            errors.append(f"{table}, line {row.line}: {error}")
        if len(errors) == MAX_ERRORS:
            raise EdgeCilError("\n".join([*errors, f"{table} is not read beyond line {row.line}"]))
    if errors:
        raise EdgeCilError("\n".join(errors))
    return entries


def _without_unlabelled(table: Path, rows: list[Row], columns: Columns) -> list[Row]:
    """Drop any split that has no labels, and one-hot rows that mark no class. Any other missing label is an error."""
    labelled_splits = {columns.split(row) for row in rows if columns.labels(row)}
    kept = [row for row in rows if columns.split(row) in labelled_splits and not columns.marks_no_class(row)]
    if len(kept) < len(rows):
        log.warning("skipping %d rows of %s that have no class", len(rows) - len(kept), table)
    return kept


def _label(row: Row, columns: Columns) -> str:
    columns.check_flags(row)
    if len(labels := columns.labels(row)) > 1:
        raise EdgeCilError(f"it marks several classes ({', '.join(labels)}), but an image must have exactly one")
    return clean_name("".join(labels))


def _read_rows(table: Path) -> list[Row]:
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(table)), "utf-8-sig").read()  # it converts every kind of line end
        # csv.Sniffer is misled by title rows. The right separator is the one that isolates most image paths.
        separator = max(",;\t|", key=lambda one: sum(_has_image(row.cells) for row in _parse(text[:50_000], one)))
        return _parse(text, separator)
    except UnicodeDecodeError as error:
        raise EdgeCilError(f'{table} is not UTF-8 text; save it as "CSV UTF-8"') from error
    except csv.Error as error:
        raise EdgeCilError(f"{table} is not a CSV file: {error}") from error


def _parse(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [Row(line, cells) for line, cells in rows if any(cells)]


def _is_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _has_image(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(_is_image, cells))


def _has_misspelt_path(row: Row, path_column: int) -> bool:
    """Whether a row above the first image is data, and not a note or a header such as `file.name,label`."""
    looks_like_path = re.search(r"(?i)\w\.(?!name|path)\w+$|[/\\]", row.cell(path_column))
    return bool(looks_like_path) and sum(map(bool, row.cells)) > 1 and not has_known_heading(row, path_column)


class _FileFinder:
    """Finds files that were named on a system with other separators, drives, letter case or accent encoding."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, written: str) -> Path:
        if os.path.isfile(self._base / written):
            return self._base / written
        path = PureWindowsPath(written)
        starts = [(self._base, path.parts)]
        if path.anchor:  # it may be from another machine, so also look for its last parts beside the table
            starts = [(Path("/"), path.parts[1:]), *((self._base, path.parts[n:]) for n in range(1, len(path.parts)))]
        for folder, parts in starts:
            if found := self._descend(folder, parts):
                return found
        raise EdgeCilError(f"there is no file {written}")

    def _descend(self, at: Path, parts: tuple[str, ...]) -> Path | None:
        for part in parts:
            if os.path.exists(at / part):
                at /= part
                continue
            if at not in self._listings:
                self._listings[at] = {file_key(path.name): path for path in at.glob("*")}
            if file_key(part) not in self._listings[at]:
                return None
            at = self._listings[at][file_key(part)]
        return at if os.path.isfile(at) else None
