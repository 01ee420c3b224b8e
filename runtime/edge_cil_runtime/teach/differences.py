"""How the classes differ between two states of a change log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.model.log_index import LoggedClass
from edge_cil_runtime.teach.report import counted

SUMMARISED = 3  # the changes that a one-line summary names


@dataclass(frozen=True)
class ClassChange:
    """What happened to one class. `str` gives it in words.

    Attributes:
        name: The class's name afterwards or, if it was removed, before.
        kind: "new", "removed" or "changed".
        added: The number of photos that it gained.
        removed: The number of photos that it lost.
        renamed_from: Its name before, if that was another.

    Example:
        >>> str(ClassChange("gold kiwi", "changed", added=2, renamed_from="kiwi"))
        'gold kiwi: renamed from kiwi, gains 2 photos'
    """

    name: str
    kind: Literal["new", "removed", "changed"]
    added: int = 0
    removed: int = 0
    renamed_from: str | None = None

    def __str__(self) -> str:
        added, removed = (counted(number, "photo", "photos") for number in (self.added, self.removed))
        if self.kind != "changed":
            return f"{self.name}: {self.kind}, with {added if self.kind == 'new' else removed}"
        parts = (
            self.renamed_from and f"renamed from {self.renamed_from}",
            self.added and f"gains {added}",
            self.removed and f"loses {removed}",
        )
        return f"{self.name}: {', '.join(part for part in parts if part)}"


def differences(before: Sequence[LoggedClass], after: Sequence[LoggedClass]) -> list[ClassChange]:
    unmatched = {old.name.casefold(): old for old in before}
    pairs = [(unmatched.pop(new.name.casefold(), None), new) for new in after]
    by_id = {id_: key for key, old in unmatched.items() for id_ in old.ids}
    changes = []
    for namesake, new in pairs:
        renamed = (unmatched.pop(by_id[id_]) for id_ in new.ids if by_id.get(id_) in unmatched)
        if not (old := namesake or next(renamed, None)):
            changes.append(ClassChange(new.name, "new", added=len(new.photos)))
        elif (old.name, old.photos.keys()) != (new.name, new.photos.keys()):
            added, removed = len(new.photos.keys() - old.photos), len(old.photos.keys() - new.photos)
            changes.append(ClassChange(new.name, "changed", added, removed, old.name if old.name != new.name else None))
    changes += [ClassChange(old.name, "removed", removed=len(old.photos)) for old in unmatched.values()]
    return sorted(changes, key=lambda change: change.name.casefold())


def summarise(changes: Sequence[ClassChange]) -> str:
    more = [f"and {len(changes) - SUMMARISED} more"] if len(changes) > SUMMARISED else []
    return "; ".join([*map(str, changes[:SUMMARISED]), *more]) or "no class changes"
