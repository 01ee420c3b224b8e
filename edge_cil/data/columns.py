"""Works out which columns of a table hold the classes and the split."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from edge_cil.data.splits import WORDS, has_train_and_another, recognise_splits
from edge_cil_runtime.errors import EdgeCilError

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "name")
SPLIT_HEADINGS = ("split", "set", "subset")
SPLIT_HINT = re.compile("set|split|partition|phase|stage|usage")  # in a heading, it confirms what the values suggest
INDEX_HEADINGS = ("", "id", "index", "unnamed0")
ROBOFLOW_TABLE = "_classes.csv"
ROBOFLOW_NO_CLASS = "Unlabeled"
FLAG_WORDS = {"true": True, "false": False, "": False}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class Columns:
    count: int  # of headings; 0 if there is no header
    label_column: int | None = None
    one_hot: dict[int, str] = field(default_factory=dict)  # the class of each column of flags
    split_column: int | None = None
    splits: dict[str, str] = field(default_factory=dict)  # the split that each value of that column means

    def labels(self, row: Row) -> list[str]:
        if self.label_column is not None:
            return [label] if (label := row.cell(self.label_column)) else []
        marked = (name for column, name in self.one_hot.items() if _flag(row.cell(column)))
        return [name for name in marked if name != ROBOFLOW_NO_CLASS]

    def marks_no_class(self, row: Row) -> bool:
        flags = [_flag(row.cell(column)) for column in self.one_hot]
        return bool(flags) and None not in flags and not self.labels(row)

    def check_flags(self, row: Row) -> None:
        for column, name in self.one_hot.items():
            if _flag(row.cell(column)) is None:
                raise EdgeCilError(f"column {name!r} must hold 0 or 1, not {row.cell(column)!r}")

    def split(self, row: Row) -> str | None:
        """The row's split, or the cell's own text if that names none."""
        if self.split_column is None:
            return None
        return self.splits.get(cell := row.cell(self.split_column).casefold(), cell)


def find_columns(table: Path, above: list[Row], rows: list[Row], path_column: int) -> Columns:
    """`above` holds the rows before the data: titles, notes and perhaps a header."""
    header = _find_header(above, rows[0], path_column)
    others = [
        column for column in range(len(header.cells) or max(len(row.cells) for row in rows)) if column != path_column
    ]
    values = {column: Counter(row.cell(column).casefold() for row in rows) for column in others}
    headings = {column: _plain(header.cell(column)) for column in others}
    columns = Columns(len(header.cells))
    if table.name != ROBOFLOW_TABLE:  # there, a heading such as "set" or "label" is a class
        labelled = (column for name in LABEL_HEADINGS for column in others if headings[column] == name)
        columns.label_column = next(labelled, None)
        candidates = {column: headings[column] for column in others if column != columns.label_column}
        columns.split_column, columns.splits = _find_split(table, candidates, values, columns.label_column)
    if columns.label_column is not None:
        return columns
    filled = [column for column in others if any(values[column]) and column != columns.split_column]
    flags = {column: header.cell(column) for column in filled if header.cell(column) and _mostly_flags(values[column])}
    only_flags = all(column in flags or headings[column] in INDEX_HEADINGS for column in filled)
    # Beside other columns, flags are the classes only if nearly every row sets exactly one.
    exclusive = sum(sum(bool(_flag(row.cell(column))) for column in flags) == 1 for row in rows) >= 0.9 * len(rows)
    if table.name == ROBOFLOW_TABLE or (len(flags) > 1 and (only_flags or exclusive)):
        columns.one_hot = flags
    elif len(filled) == 1:
        columns.label_column = filled[0]
    else:
        raise EdgeCilError(f'{table}: cannot tell which column holds the classes; give it the heading "label"')
    return columns


@lru_cache(maxsize=64)
def _flag(cell: str) -> bool | None:
    """Read 0 or 1 in any spelling. None for anything else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return FLAG_WORDS.get(cell.casefold())


def _mostly_flags(counts: Counter[str]) -> bool:
    """A few wrong cells do not change what a column is. They are reported by line."""
    return sum(count for value, count in counts.items() if _flag(value) is not None) >= counts.total() / 2


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def has_known_heading(row: Row, path_column: int) -> bool:
    headings = {_plain(cell) for column, cell in enumerate(row.cells) if column != path_column}
    return not headings.isdisjoint(LABEL_HEADINGS + SPLIT_HEADINGS)


def _find_header(above: list[Row], first: Row, path_column: int) -> Row:
    """The last row with a heading that we know, or else the last with a heading over every value but an index."""
    for row in reversed(above):
        if has_known_heading(row, path_column):
            return row
    used = [column for column, cell in enumerate(first.cells) if cell and (column or not cell.isdecimal())]
    return next((row for row in reversed(above) if all(map(row.cell, used))), Row(0, []))


def _find_split(
    table: Path, headings: dict[int, str], values: dict[int, Counter[str]], label_column: int | None
) -> tuple[int | None, dict[str, str]]:
    """Find the split by its heading, or else by its values, because data sets head it in many ways."""
    for name in SPLIT_HEADINGS:
        for column in (column for column, heading in headings.items() if heading == name):
            return column, recognise_splits(values[column])
    found = {}
    for column, heading in headings.items():
        counts, splits = values[column], recognise_splits(values[column])
        mostly_train = sum(counts[value] for value, split in splits.items() if split == "train") > counts.total() / 2
        flag = re.fullmatch(f"is({'|'.join(WORDS)})(im(a?ge?)|set)?", heading)  # such as fastai's is_valid
        if flag and _mostly_flags(counts):
            marked = WORDS[flag[1]]
            unmarked = "test" if marked == "train" else "train"
            found[column] = {
                value: marked if _flag(value) else unmarked for value in counts if _flag(value) is not None
            }
        elif (
            has_train_and_another(splits.values())
            or (splits and SPLIT_HINT.search(heading))
            or (mostly_train and label_column is not None)
        ):
            found[column] = splits
    if len(found) > 1:
        raise EdgeCilError(f'{table}: several columns could hold the split; give the right one the heading "split"')
    return next(iter(found.items()), (None, {}))
