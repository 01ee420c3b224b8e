import json
from types import SimpleNamespace

from edge_cil_runtime.pipeline.totals import Totals, TotalsFile


def classes(**names):
    return [SimpleNamespace(id=id_, name=name) for id_, name in names.items()]


def started(path, **names):
    totals = Totals("belt")
    totals.count_in([None])
    totals.follow(None, classes(**names))
    return totals, TotalsFile(totals, path)


def test_counts_follow_a_rename_a_swap_and_a_forgotten_class(tmp_path):
    totals, _ = started(tmp_path / "totals.json", a="kiwi", b="lime")
    for label in ("kiwi", "kiwi", "lime", None):
        totals.add(None, label, "right")
    totals.follow(None, classes(a="gold", b="lime"))
    totals.add(None, "kiwi", "right")  # it was in view during the rename
    totals.add(None, "gold", "left")
    assert (totals.of().counts, totals.of().unknown) == ({"gold": 4, "lime": 1}, 1)
    assert totals.of().directions["right"]["counts"] == {"gold": 3, "lime": 1}
    totals.follow(None, classes(a="lime", b="gold"))
    assert totals.of().counts == {"gold": 1, "lime": 4}
    totals.follow(None, classes(b="gold", c="kiwi"))
    totals.add(None, "kiwi", "right")
    assert totals.of().counts == {"gold": 1, "kiwi": 1, "lime": 4}


def test_a_file_without_ids_opens_whole_and_then_follows_a_rename_between_runs(tmp_path):
    path = tmp_path / "totals.json"
    rows = [{"label": label, "direction": None, "count": n} for label, n in {"kiwi": 5, "gone": 2, None: 1}.items()]
    path.write_text(json.dumps({name: {"since": "then", "counts": rows} for name in ("", "unused")}))
    totals, file = started(path, a="kiwi")
    assert totals.of().counts == {"gone": 2, "kiwi": 5}
    file.close()
    totals, _ = started(path, a="gold", b="kiwi")
    assert totals.of().details() == {"counts": {"gold": 5, "gone": 2}, "unknown": 1, "since": "then"}
    assert totals.of("unused").counts == {"gone": 2, "kiwi": 5}
