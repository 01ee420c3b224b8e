"""Keeps the defective photos of an inspected class from being taught as good ones by accident."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.teach.contents import Contents
from edge_cil_runtime.teach.report import counted

log = logging.getLogger("edge_cil")

GOOD_FOLDERS = {"good", "ok", "normal"}  # these names count in any letter case
DEFECTIVE_FOLDERS = {"bad", "defective", "defects", "ng", "nok"}
DEFECTIVE_SUFFIX = " (defective)"  # of the folders that defects are written to


def refuse_mixed_grades(photos: Iterable[object]) -> None:
    """Refuse photos that their folders sort into good and defective ones, as in MVTec AD's layout."""
    folders = {Path(os.path.abspath(one)).parent for one in photos if isinstance(one, str | os.PathLike)}
    good = {folder for folder in folders if folder.name.casefold() in GOOD_FOLDERS}
    test_sets = {folder.parent for folder in good if folder.parent.name.casefold() == "test"}
    defective = {
        folder
        for folder in folders - good
        if folder.name.casefold() in DEFECTIVE_FOLDERS
        or folder.name.endswith(DEFECTIVE_SUFFIX)
        or folder.parent in test_sets
    }
    if defective and folders - defective:
        raise EdgeCilError(
            f"{min(defective)} seems to hold defective parts, and {min(good or folders - defective)} good ones; "
            "teach them separately, and give --defective for the defective ones"
        )


def grades_of(contents: Contents, name: str) -> dict[str, bool]:
    """Return whether each photo of a class is a known defect."""
    logged = contents.log.find(name)
    return {id_: record.defective for id_, record in logged.photos.items()} if logged else {}


def warn_of_regrading(before: Mapping[str, bool], after: Mapping[str, bool]) -> None:
    """A photo that is taught again adds nothing, so the report alone would hide that its grade has changed."""
    for defective, change in ((False, "defective to good"), (True, "good to defective")):
        if changed := sum(before.get(id_, now) != now == defective for id_, now in after.items()):
            log.warning("this changes %s from %s", counted(changed, "photo", "photos"), change)
