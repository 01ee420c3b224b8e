"""Sync between model folders."""

import os
import random
import re
import shutil
from itertools import combinations, count

import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.model import changelog
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.sync import exchange
from edge_cil_runtime.sync.exchange import SyncReport, sync
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.teach.editor import Editor
from tests.stored import COLOURS, copy_migrated, copy_stored, counts, held, id_of, picture, pictures, scores

DAY = 86_400_000


@pytest.fixture
def shops(tmp_path):
    """Two copies of one folder."""
    first = copy_migrated(tmp_path / "a")
    with edge_cil.load(first) as a, edge_cil.load(shutil.copytree(first, tmp_path / "b")) as b:
        yield a, b


def synced(a, b):
    a.sync(b.store.folder)
    assert held(a) == held(b) and a.sync(b.store.folder) == SyncReport()
    return counts(a)


def test_new_classes_renames_moves_and_removals_travel_both_ways(shops):
    a, b = shops
    a.teach("kiwi", pictures("pink", 3))
    b.teach("KIWI", pictures("pink", 3, start=2))
    a.rename("blue", "navy")
    b.teach("blue", picture("blue", 50))
    b.forget("green")
    a.forget("red", picture("red", 0), move_to="plum")
    before = [model.store.manifest() for model in shops]
    report = a.sync(b.store.folder, dry_run=True)
    assert [model.store.manifest() for model in shops] == before
    assert {"green: removed, with 8 photos", "navy: gains 1 photo"} < set(map(str, report.here.changes))
    assert {"navy: renamed from blue", "plum: new, with 1 photo"} < set(map(str, report.there.changes))
    assert a.sync(b.store.folder) == report
    assert {name.lower(): n for name, n in synced(a, b).items()} == {"kiwi": 5, "navy": 6, "plum": 1, "red": 7}
    assert scores(a) == scores(b) and a.photos() == b.photos() and len(a.photos()) == 6
    assert a.store.device != b.store.device and b.store.device in a.history()[-1]["change"]


def test_two_format_1_copies_agree_on_their_classes(tmp_path):
    with edge_cil.load(copy_stored(tmp_path / "a")) as a, edge_cil.load(copy_stored(tmp_path / "b")) as b:
        assert a.sync(b.store.folder) == SyncReport() and a.store.manifest().format == 1
        a.rename("blue", "navy")
        assert synced(b, a) == {"green": 8, "navy": 5, "red": 8}


def test_photos_that_nobody_removed_outlive_their_class(shops):
    a, b = shops
    b.teach("blue", picture("blue", 50))
    a.forget("blue")
    a.purge()
    assert synced(a, b)["blue"] == 1


def test_of_two_corrections_the_later_wins_and_a_slow_clock_can_still_correct_it(shops, monkeypatch):
    a, b = shops
    for clock, model, name in ((5 * DAY, a, "first"), (9 * DAY, b, "second")):
        monkeypatch.setattr(changelog, "clock_ms", lambda clock=clock: clock)
        model.forget("red", picture("red", 0), move_to=name)
    assert synced(a, b).keys() & {"first", "second"} == {"second"}
    monkeypatch.setattr(changelog, "clock_ms", lambda: 1)
    a.forget("second")
    assert "second" not in synced(a, b)


def test_an_undo_travels_and_a_merge_elsewhere_undoes_no_correction(shops, tmp_path):
    a, b = shops
    a.teach("pink", pictures("pink"))
    a.pack(file := tmp_path / "pink.pack", "pink")
    a.forget("pink", picture("pink", 0))
    b.merge(file)
    assert synced(a, b)["pink"] == 4
    a.forget("red")
    assert "red" not in synced(a, b)
    revision = b.history()[-1]["revision"]
    with pytest.raises(EdgeCilError, match=rf"came from another device .* --expect {revision}$"):
        b.undo()
    b.undo(expect=revision)
    assert synced(a, b)["red"] == 8


def test_photos_move_only_between_models_that_both_keep_them(shops):
    a, b = shops
    b.configure(keep_photos=False)
    a.teach("pink", pictures("pink"))
    assert a.sync(b.store.folder).there.photos == 0 and synced(a, b)["pink"] == 5 and not b.store.kept.ids()
    b.configure(keep_photos=True)
    assert a.sync(b.store.folder).there.photos == 5 and len(b.photos()) == 5


def test_a_sync_moves_only_what_changed(shops, monkeypatch):
    a, b = shops
    for colour in COLOURS:
        a.teach(colour, pictures(colour, 15, start=200))
    monkeypatch.setattr(exchange, "BATCH_BYTES", 2_000_000)
    before = held(b)
    synced(a, b)
    assert sum(one["change"].startswith("sync") for one in b.history()) > 1
    moved = []

    class Watched(LocalPeer):
        def inventory(self, request):
            moved.append(len((answer := super().inventory(request)).records))
            return answer

        def receive(self, pack, *arguments, **options):
            moved.append((len(pack.records), len(pack.photos), len(pack.jpegs)))
            super().receive(pack, *arguments, **options)

    def traffic():
        moved.clear()
        sync(LocalPeer(a.editor), Watched(b.editor))
        return moved

    assert traffic() == []
    b.undo(expect=b.history()[-1]["revision"])
    assert held(b) == before  # however many batches the sync took
    b.undo(to=b.history()[-2]["revision"])
    traffic()
    a.teach("pink", picture("pink", 0))
    assert traffic()[0] < 10 and moved[1:] == [(1, 1, 1)]
    a.rename("pink", "rose")
    assert traffic()[1:] == [(1, 0, 0)]
    a.forget("rose", picture("pink", 0), move_to="red")
    assert traffic()[1:] == [(1, 0, 0)]


def test_different_networks_need_photos_on_both_sides(shops, exported):
    with pytest.raises(EdgeCilError, match=r"differ in network.*keeps none"):
        shops[0].configure(keep_photos=False)
        shops[0].sync(exported, dry_run=True)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_three_devices_with_skewed_clocks_and_kills_converge_and_lose_nothing(tmp_path, monkeypatch, seed):
    chooser, numbers, ticks = random.Random(seed), count(200), count(100 * DAY)
    names, skews = ["kiwi", "lime", "plum", "pear"], [0, -30 * DAY, 3 * DAY]
    folders = [copy_migrated(tmp_path / name, empty=True) for name in "abc"]
    snapshot = (model := edge_cil.load(folders[0])).snapshot
    state = {"writes left": float("inf"), "skew": 0}

    def mortal(call):
        """After the kill, nothing more reaches the disk, not even the cleaning up."""

        def write(*arguments, **options):
            state["writes left"] -= 1
            if state["writes left"] < 0:
                raise Killed
            return call(*arguments, **options)

        return write

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    monkeypatch.setattr(changelog, "clock_ms", lambda: next(ticks) + state["skew"])

    def photos_in(folder):
        return {id_: name for name, ids in held(Editor(Store(folder))).items() for id_ in ids}

    def sync_folders(first, second):
        sync(LocalPeer(Editor(Store(first))), LocalPeer(Editor(Store(second))))

    taught, removed, rewritten, kills = set(), set(), set(), 0
    for _ in range(70):
        device, other = chooser.sample(range(3), 2)
        editor, before = Editor(Store(folders[device])), photos_in(folders[device])
        verb = chooser.choice(
            ["teach"] * 4 + ["sync"] * 4 + ["rename", "forget", "remove", "move", "join", "undo", "purge"]
        )
        photo, new_name = chooser.choice(sorted(before) or [None]), chooser.choice(names)
        name = before.get(photo, new_name)
        new = [picture(chooser.choice(list(COLOURS)), next(numbers)) for _ in range(2)]
        call, *arguments = {
            "teach": (editor.teach, new_name, new, snapshot),
            "sync": (sync_folders, folders[device], folders[other]),
            "rename": (editor.rename, name, new_name),
            "forget": (editor.forget, name),
            "remove": (editor.forget_ids, name, [photo] if photo else []),
            "move": (editor.forget_ids, name, [photo] if photo else [], new_name),
            "join": (editor.forget, name, None, new_name),
            "undo": (editor.undo, None, editor.store.manifest().revision),
            "purge": (editor.purge,),
        }[verb]
        state.update({"skew": skews[device], "writes left": chooser.randrange(20) if chooser.random() < 0.3 else 1e9})
        try:
            call(*arguments)
            assert verb != "teach" or set(map(id_of, new)) <= photos_in(folders[device]).keys()
        except Killed:
            kills += 1
        except EdgeCilError as error:
            assert re.search("there is (no class|already|nothing)|are already in", str(error))
        state["writes left"] = float("inf")
        after = photos_in(folders[device])
        if verb == "teach":
            taught |= after.keys() - before.keys()
        elif verb != "sync":
            removed |= before.keys() - after.keys()
            # A later move or undo elsewhere may rightly override a removal.
            rewritten |= {id_ for id_ in after if verb == "undo" or after[id_] != before.get(id_)}

    results = []
    for order in range(2):
        copies = [shutil.copytree(folder, tmp_path / f"{folder.name}{order}") for folder in folders]
        pairs = list(combinations(copies, 2))
        for pair in pairs[::-1] if order else pairs:
            sync_folders(*pair)
        results += [(held(Editor(Store(copy))), Store(copy).manifest().head) for copy in copies]
        final = photos_in(copies[0]).keys()
        assert taught - removed <= final <= taught - (removed - rewritten)
        assert all(Store(copy).kept.read(id_) for copy in copies for id_ in final)
    model.close()
    assert results == results[:1] * 6 and kills and removed and taught - removed


def test_a_mistyped_address_or_token_is_refused_without_printing_the_token(shops):
    for other, token in (("hub:8080/#token=a-long-secret", None), ("http://127.0.0.1:1", b"a-long-secret")):
        with pytest.raises(EdgeCilError, match=r"http://HOST:PORT|a token must be") as refusal:
            shops[0].sync(other, token=token)
        assert "a-long-secret" not in str(refusal.value)


@pytest.mark.parametrize("side", [0, 1])
def test_a_sync_repairs_a_damaged_kept_photo_on_either_side(shops, side):
    shops[0].teach("pink", picture("pink", 0))
    synced(*shops)
    path = shops[side].store.kept.path(id_of(picture("pink", 0)))
    path.write_bytes((intact := path.read_bytes()).replace(b"\0", b"\1", 1))
    synced(*shops)
    assert path.read_bytes() == intact
