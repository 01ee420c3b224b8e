"""No model is ever lost: kills, races, a full disk, damage."""

import errno
import json
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.model.store import HISTORY, Store
from edge_cil_runtime.teach.editor import Editor
from tests.conftest import cli
from tests.runtime.model.writers import whole_classes
from tests.stored import STORED, copy_stored, counts, held, picture, pictures, scores, write_pictures

BEFORE = {"blue", "green", "red"}
PACK = STORED / "classes.pack"


@pytest.fixture
def folder(tmp_path):
    return copy_stored(tmp_path / "my model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("job", ["kill_at_random", "kill_at_each_step", "race"])
def test_killed_and_racing_writers_lose_nothing(folder, job):
    command = [sys.executable, Path(__file__).with_name("writers.py"), job, folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_threads_that_share_a_model_lose_nothing(folder):
    def teach(number):
        model.teach(f"class {number % 4}", picture("pink", number))
        return model.predict(picture("blue", 100)).label

    with edge_cil.load(folder) as model, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(teach, range(12))) == {"blue"}
        assert [one["images"] for one in model.classes() if one["name"] not in BEFORE] == [3] * 4


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("change", "after"),
    [
        (lambda editor: editor.merge(PACK), BEFORE | {"yellow"}),
        (lambda editor: editor.forget("red"), BEFORE - {"red"}),
        (lambda editor: editor.rename("red", "rot"), BEFORE ^ {"red", "rot"}),
        (lambda editor: editor.undo(), BEFORE - {"blue"}),
        (lambda editor: editor.purge(), BEFORE),
    ],
    ids=["merge", "forget", "rename", "undo", "purge"],
)
def test_a_disk_that_fills_at_each_write_leaves_the_old_revision_or_the_new(tmp_path, monkeypatch, call, change, after):
    start = copy_stored(tmp_path / "start")
    Editor(Store(start)).configure(reject_rate=0.1)  # which migrates it
    Editor(Store(start)).undo()
    real = getattr(os, call)
    for room in count():
        folder, writes = shutil.copytree(start, tmp_path / str(room)), count()

        def fill(*arguments, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fill)
            try:
                change(Editor(Store(folder)))
                allowed = [after]
            except EdgeCilError as error:
                assert re.fullmatch(f"cannot write {re.escape(str(folder))}/.*: No space left on device", str(error))
                allowed = [BEFORE, after] if call == "fsync" and room else [BEFORE]
        left = whole_classes(folder)
        assert left in allowed
        assert not any(folder.rglob("*.partial"))
        editor = Editor(Store(folder))
        editor.forget("green")
        assert {entry.name for entry in editor.undo().classes} == left
        if next(writes) <= room:
            break
    assert room >= 2


def test_a_write_that_the_system_cuts_short_is_one_line_and_changes_nothing(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    result = cli("merge", folder, PACK, status=1, preexec_fn=limit)
    assert re.fullmatch("error: cannot write .*: File too large\n", result.stderr)
    assert whole_classes(folder) == BEFORE


DAMAGE = {
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"!" + path.read_bytes()[-8:]),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", ["manifest", "head", "photos"])
def test_a_damaged_file_is_named_and_the_last_good_revision_offered(folder, part, damage):
    with edge_cil.load(folder) as model:
        model.configure(keep_photos=True)
        expected, good = scores(model), model.store.manifest().revision
        manifest = model.store.manifest() if part == "manifest" else None
        if not manifest:
            model.merge(PACK)
            manifest = model.store.manifest()
    blob = manifest.head if part == "head" else manifest.classes[-1].photos
    path = folder / ("model.json" if part == "manifest" else f"blobs/{blob}.safetensors")
    DAMAGE[damage](path)
    with pytest.raises(EdgeCilError) as caught, edge_cil.load(folder) as model:
        model.teach("pink", pictures("pink"))
    assert str(caught.value).startswith(f"{path} is damaged")
    assert shlex.split(str(caught.value).split("run: ")[1]) == ["edge-cil", "undo", str(folder), "--to", str(good)]
    Editor(Store(folder)).undo(good)
    with edge_cil.load(folder) as model:
        assert scores(model) == expected


def test_a_class_whose_photos_are_damaged_in_every_revision_can_be_forgotten(folder):
    editor = Editor(Store(folder))
    (folder / "blobs" / f"{editor.store.manifest().classes[-1].photos}.safetensors").write_bytes(b"")
    with pytest.raises(EdgeCilError, match=r"embeddings of 'red', which you can forget.*restore the file from a copy"):
        editor.merge(PACK)
    editor.forget("red")
    assert whole_classes(folder) == BEFORE - {"red"}


@pytest.mark.parametrize("version", [1, 2])
def test_two_damaged_classes_can_be_forgotten_one_after_the_other(tmp_path, version, caplog):
    editor = Editor(Store(folder := copy_stored(tmp_path / "model", version)))
    for entry in editor.store.manifest().classes[1:]:
        (folder / "blobs" / f"{entry.photos}.safetensors").write_bytes(b"")
    editor.forget("red")
    assert "'green' is damaged" in caplog.text and list(counts(editor)) == ["blue", "green"]
    with edge_cil.load(folder) as model:
        assert model.predict(picture("blue", 100)).top[0].label == "blue"
    editor.forget("green")
    assert whole_classes(folder) == {"blue"}


def test_rebuild_repairs_a_damaged_class_from_its_kept_photos(tmp_path):
    store = Store(folder := copy_stored(tmp_path / "model", 2))
    (folder / "blobs" / f"{store.manifest().classes[-1].photos}.safetensors").write_bytes(b"")
    edge_cil.rebuild(folder)
    assert whole_classes(folder) == BEFORE and Editor(store).classes()[-1] == {"name": "red", "images": 8, "task": 1}


def test_a_damaged_change_log_is_repaired_from_the_classes(tmp_path, caplog):
    editor = Editor(Store(folder := copy_stored(tmp_path / "model", 2)))
    before = held(editor)
    for path in folder.glob("changes/*/*.json"):
        DAMAGE["flipped"](path)
    editor.rename("red", "rot")
    assert "is damaged" in caplog.text and whole_classes(folder) == BEFORE ^ {"red", "rot"}
    assert held(editor)["rot"] == before["red"] and len(editor.photos()) == 21


@pytest.mark.parametrize("suffix", [".onnx", ".json"])
def test_a_damaged_export_is_named(folder, suffix):
    [path] = (folder / "exports").glob(f"*{suffix}")
    DAMAGE["cut"](path)
    with pytest.raises(EdgeCilError, match=re.escape(f"{path} is damaged")):
        edge_cil.load(folder, backend="onnxruntime")


def test_a_manifest_edited_by_hand_is_damaged(folder):
    path = folder / "model.json"
    path.write_text(path.read_text().replace('"red"', '"rot"'))
    assert "model.json is damaged" in cli("classes", folder, status=1).stderr


def test_a_damaged_revision_is_not_returned_to(folder):
    editor = Editor(Store(folder))
    DAMAGE["cut"](folder / "history" / f"{editor.store.manifest().past[-1]:06}.json")
    with pytest.raises(EdgeCilError, match=r"history.* is damaged"):
        editor.undo()
    assert [entry["change"] for entry in editor.history()] == ["teach blue"]
    assert whole_classes(folder) == BEFORE


def test_a_newer_format_is_refused_and_left_alone(folder):
    editor, path = Editor(Store(folder)), folder / "model.json"
    older = editor.store.manifest().past[-1]
    path.write_text(json.dumps({"format": 99, "anything": "else"}))
    before = contents(folder)
    for use in (lambda: edge_cil.load(folder), editor.classes, editor.purge, editor.undo, lambda: editor.undo(older)):
        with pytest.raises(EdgeCilError, match=r"format 99, newer than .*; upgrade"):
            use()
    assert contents(folder) == before


def test_the_history_and_its_files_are_bounded(folder):
    editor = Editor(Store(folder))
    with edge_cil.load(folder) as model:
        for number in range(HISTORY + 5):
            model.teach("pink", picture("pink", number))
    kept = [editor.store.revision(number) for number in editor.store.revisions()]
    assert len(kept) == HISTORY + 1
    assert {path.stem for path in (folder / "blobs").iterdir()} == set().union(*(one.blobs() for one in kept))
    assert {path.stem for path in folder.glob("changes/*/*")} == set().union(*(one.log.values() for one in kept))
    for _ in range(HISTORY):
        editor.undo()
    with pytest.raises(EdgeCilError, match="nothing to undo"):
        editor.undo()
    assert {one["name"]: one["images"] for one in editor.classes()}["pink"] == 5


def test_what_others_leave_in_the_folder_is_passed_over_and_kept(folder):
    strays = [folder / "blobs/@eaDir/thumb", folder / "blobs/notes.txt", folder / "history/._000003.json"]
    for path in strays:
        path.parent.mkdir(exist_ok=True)
        path.write_text("not ours")
    editor = Editor(Store(folder))
    editor.forget("blue")
    editor.purge()
    assert all(path.exists() for path in strays) and len(editor.history()) == 1


def test_a_reader_that_a_purge_overtakes_is_not_told_of_damage(folder):
    store, editor = Store(folder), Editor(Store(folder))
    head = store.manifest().head
    editor.forget("blue")
    editor.purge()
    with pytest.raises(EdgeCilError, match="changed while it was being read"):
        store.get(head)


@pytest.mark.parametrize("name", ["holiday.jpg", "history.txt", "blobs of mine"])
def test_no_model_is_started_among_other_files(tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).touch()
    with pytest.raises(EdgeCilError, match="exists and is not a model"):
        Store(tmp_path / "mine").check_vacant()


def test_changing_a_model_that_is_not_there_creates_nothing(tmp_path):
    editor = Editor(Store(tmp_path / "typo"))
    for change in (editor.undo, editor.purge, lambda: editor.forget("red"), lambda: editor.merge(PACK)):
        with pytest.raises(EdgeCilError, match="typo is not a model: no such folder"):
            change()
    assert not any(tmp_path.iterdir())


def test_a_grown_model_loads_in_a_new_process(folder, tmp_path):
    with edge_cil.load(folder) as model:
        model.teach("pink", pictures("pink"))
    photo = write_pictures(tmp_path / "new", "pink", 1, start=100)
    assert json.loads(cli("predict", folder, photo, "--json").stdout)["label"] == "pink"
