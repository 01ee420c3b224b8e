"""A CSV of path and label, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import SUFFIXES
from edge_cil_runtime.limits import MAX_TABLE_BYTES
from edge_cil_runtime.model.names import clean_name

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "name")
SPLIT_HEADINGS = ("split", "set", "subset")
NAMED_ERRORS = 20

Row = tuple[int, list[str]]  # its line, and its cells


class Entry(NamedTuple):
    line: int
    path: Path
    label: str
    split: str | None  # None where there is no such column


def read_table(table: Path) -> list[Entry]:
    """The error names the rows that are wrong."""
    rows = _read_rows(table)
    first = next((index for index, (_, cells) in enumerate(rows) if _has_image(cells)), None)
    if first is None:
        raise EdgeCilError(f"{table} has no row with an image's path and a label")
    path_column = next(column for column, cell in enumerate(rows[first][1]) if _is_image(cell))
    columns: dict[str, int] = {}
    header = next((index for index in reversed(range(first)) if _columns(rows[index], path_column)), None)
    if header is not None:
        columns = _columns(rows[header], path_column)
        # A row between the header and the first image is a note, unless it has a path (misspelt) and more.
        first = next(index for index in range(header + 1, first + 1) if index == first or _is_data(rows[index][1]))
    split_column = next((columns[name] for name in SPLIT_HEADINGS if name in columns), None)
    label_column = _label_column(table, columns, rows[first:], {path_column, split_column})
    finder, entries, errors = _Finder(table.parent), [], []
    for line, cells in rows[first:]:
        cell = dict(enumerate(cells))
        try:
            if header is not None and any(cells[len(rows[header][1]) :]):
                raise EdgeCilError("it has more cells than the header; put quotes round text that holds the separator")
            if not _is_image(cell.get(path_column, "")):
                raise EdgeCilError(f"{cell.get(path_column, '')!r} is not the path of an image")
            split = None if split_column is None else cell.get(split_column, "").casefold()
            entries.append(Entry(line, finder.find(cell[path_column]), clean_name(cell.get(label_column, "")), split))
        except EdgeCilError as error:
            errors.append(f"{table}, line {line}: {error}")
        if len(errors) == NAMED_ERRORS:
            raise EdgeCilError("\n".join([*errors, f"{table} is not read beyond line {line}"]))
    if errors:
        raise EdgeCilError("\n".join(errors))
    return entries


def _read_rows(table: Path) -> list[Row]:
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise EdgeCilError(f"{table} is larger than {MAX_TABLE_BYTES // 2**20} MiB")
    try:
        text = table.read_text("utf-8-sig")
        # csv.Sniffer is misled by title rows. The right separator is the one that sets image paths apart.
        separator = max(",;\t|", key=lambda one: sum(_has_image(cells) for _, cells in _parse(text[:50_000], one)))
        return _parse(text, separator)
    except UnicodeDecodeError as error:
        raise EdgeCilError(f'{table} is not UTF-8 text; save it as "CSV UTF-8"') from error
    except csv.Error as error:
        raise EdgeCilError(f"{table} is not a CSV file: {error}") from error


def _parse(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _is_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


def _has_image(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(_is_image, cells))


def _is_data(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(re.search(r"\w\.\w+$|[/\\]", cell) for cell in cells)


def _columns(row: Row, path_column: int) -> dict[str, int]:
    """Each heading's column, if this row is a header."""
    columns = {re.sub(r"[\W_]", "", cell).casefold(): n for n, cell in enumerate(row[1]) if n != path_column}
    return columns if columns.keys() & {*LABEL_HEADINGS, *SPLIT_HEADINGS} else {}


def _label_column(table: Path, columns: dict[str, int], rows: list[Row], taken: set[int | None]) -> int:
    for heading in LABEL_HEADINGS:
        if heading in columns:
            return columns[heading]
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell and column not in taken}
    if len(filled) != 1:
        raise EdgeCilError(f'{table}: cannot tell which column holds the classes; head it "label"')
    return filled.pop()


class _Finder:
    """Finds files that were named on a system with other separators, drives, letter case or accent encoding."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, written: str) -> Path:
        if os.path.isfile(self._base / written):
            return self._base / written
        path = PureWindowsPath(written)
        starts = [(self._base, path.parts)]
        if path.anchor:  # one from another machine's root is found by its longest tail that lies beside the table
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
                self._listings[at] = {_fold(path.name): path for path in at.glob("*")}
            if _fold(part) not in self._listings[at]:
                return None
            at = self._listings[at][_fold(part)]
        return at if os.path.isfile(at) else None


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
