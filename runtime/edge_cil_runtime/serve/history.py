"""A model's history, with each change's effect on the classes, and what undo and redo would do."""

import re
from typing import Any

from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.differences import ClassChange

RETURN = re.compile(r"return to revision (\d+)(?:, taking back: (.*)|:.*)?")


def describe_history(store: Store) -> dict[str, Any]:
    current = store.manifest()
    known = {one.revision: one for one in store.readable_manifests() if one.revision <= current.revision}
    manifests = [known[number] for number in sorted(known)]
    changes, undone = [], []  # `undone` is the stack of revisions that redo returns to
    titles: dict[int, str] = {}  # of the change that an undo from each revision takes back
    for before, one in zip([None, *manifests], manifests, strict=False):
        title = titles[one.revision] = one.change
        returned = RETURN.fullmatch(one.change)
        if returned and returned[2] and before:
            undone.append(before)
            title = f"undo: {titles[before.revision]}"
            titles[one.revision] = titles.get(int(returned[1]), one.undoable)
        elif returned and undone and int(returned[1]) == undone[-1].revision:
            titles[one.revision] = titles[undone.pop().revision]
            title = f"redo: {titles[one.revision]}"
        else:
            undone.clear()
            if returned:
                title = titles[one.revision] = f"go back to change {returned[1]}"
        effects = _effects(before, one) if before and before.revision == one.revision - 1 else []
        changes.append(
            {"revision": one.revision, "change": title, "effects": effects, "device": one.device, "time": one.time}
        )
    earlier = next((known[number] for number in reversed(current.past) if number in known), None)
    redo = undone[-1] if undone else None
    return {
        "revision": current.revision,
        "changes": changes[::-1],
        "undo": earlier and {"change": titles[current.revision], "effects": _effects(current, earlier)},
        "redo": redo and {"change": titles[redo.revision], "effects": _effects(current, redo), "to": redo.revision},
    }


def _effects(before: Manifest, after: Manifest) -> list[str]:
    """It compares the manifests alone, because reading the change log of every revision would take seconds."""
    gone, changes = {entry.id: entry for entry in before.classes}, []
    for new in after.classes:
        if not (old := gone.pop(new.id, None)):
            changes.append(ClassChange(new.name, "new", added=new.images))
        elif (old.name, old.images) != (new.name, new.images):
            gain, renamed = new.images - old.images, old.name if old.name != new.name else None
            changes.append(ClassChange(new.name, "changed", max(gain, 0), max(-gain, 0), renamed))
    changes += [ClassChange(old.name, "removed", removed=old.images) for old in gone.values()]
    return list(map(str, changes))
