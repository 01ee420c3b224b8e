"""A CSV of path and label, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import SUFFIXES
from edge_cil_runtime.limits import MAX_TABLE_BYTES
from edge_cil_runtime.model.names import clean_name

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "name")
SPLIT_HEADINGS = ("split", "set", "subset")

Row = tuple[int, list[str]]  # its line, and its cells


def read_table(table: Path, splits: tuple[str, ...]) -> Iterator[tuple[Path, str]]:
    """Each row's image and class. Where there is a split column, only the rows of one of `splits`."""
    rows = _read_rows(table)
    first = next((index for index, (_, cells) in enumerate(rows) if _has_image(cells)), None)
    if first is None:
        raise EdgeCilError(f"{table} has no row with an image's path and a label")
    path_column = next(column for column, cell in enumerate(rows[first][1]) if _is_image(cell))
    headings = (
        {re.sub(r"[\W_]", "", cell).casefold(): column for column, cell in enumerate(cells) if column != path_column}
        for _, cells in reversed(rows[:first])
    )
    columns = next((found for found in headings if found.keys() & LABEL_HEADINGS), {})
    label_column = _label_column(table, columns, rows[first:], path_column)
    split_column = next((columns[name] for name in SPLIT_HEADINGS if name in columns), None)
    finder, found = _Finder(table.parent), False
    for line, cells in rows[first:]:
        cell = dict(enumerate(cells))
        if split_column is not None and cell.get(split_column, "").casefold() not in splits:
            continue
        try:
            if not _is_image(cell.get(path_column, "")):
                raise EdgeCilError(f"{cell.get(path_column, '')!r} is not the path of an image")
            yield finder.find(cell[path_column]), clean_name(cell.get(label_column, ""))
        except EdgeCilError as error:
            raise EdgeCilError(f"{table}, line {line}: {error}") from error
        found = True
    if not found:
        raise EdgeCilError(f"{table} has no row whose split is {splits[0]}")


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


def _label_column(table: Path, columns: dict[str, int], rows: list[Row], path_column: int) -> int:
    filled = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {path_column}
    for heading in LABEL_HEADINGS:
        if heading in columns:
            return columns[heading]
    if len(filled) != 1:
        raise EdgeCilError(f'{table}: cannot tell which column holds the classes; head it "label"')
    return filled.pop()


class _Finder:
    """Finds files that were named on a system with other separators, drives, letter case or accent encoding."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, written: str) -> Path:
        if (self._base / written).is_file():
            return self._base / written
        path = PureWindowsPath(written)
        # A path from another machine's root is found by its longest tail that lies beside the table.
        for start in range(1, len(path.parts)) if path.anchor else [0]:
            if found := self._descend(path.parts[start:]):
                return found
        raise EdgeCilError(f"there is no file {written}")

    def _descend(self, parts: tuple[str, ...]) -> Path | None:
        at = self._base
        for part in parts:
            if not at.is_dir():
                return None
            if at not in self._listings:
                self._listings[at] = {_fold(path.name): path for path in at.iterdir()}
            at = at / part if (at / part).exists() else self._listings[at].get(_fold(part), at / part)
        return at if at.is_file() else None


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
