"""Teach, rename, forget, undo, purge, pack and merge, through the Python API."""

import itertools
import json
import random
import unicodedata

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.limits import MAX_NAME_LENGTH
from edge_cil_runtime.model.store import HISTORY, Store, serialise
from edge_cil_runtime.sources.iterables import picture_source
from edge_cil_runtime.teach import draft, features
from edge_cil_runtime.teach.editor import Editor
from tests.stored import (
    COLOURS,
    STORED,
    copy_migrated,
    copy_stored,
    held,
    id_of,
    picture,
    pictures,
    scores,
    write_pictures,
)


@pytest.fixture
def small(tmp_path):
    with edge_cil.load(copy_migrated(tmp_path / "small")) as model:
        yield model


def emptied(folder):
    return edge_cil.load(copy_migrated(folder, empty=True))


def label(model, colour):
    return model.predict(picture(colour, 100)).top[0].label


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_match_a_plain_reference(tmp_path, seed):
    chooser, names = random.Random(seed), ["2", "10", "Zebra", "apple", "Äpfel", "a/b"]
    images = {id_of(image): image for colour in COLOURS for image in pictures(colour, 3, start=200)}
    model = emptied(tmp_path / "model")
    model.purge()
    state, trail = {}, []
    for _ in range(80):
        name, other = chooser.choice(names), chooser.choice(names)
        own, rest = state.get(name), {key: ids for key, ids in state.items() if key != name}
        some = set(chooser.sample(sorted(own or images), 1))
        verb = chooser.choice(["teach", "teach", "teach", "rename", "forget", "forget one", "move one", "undo"])
        if verb == "teach":
            ids = chooser.choices(list(images), k=3)
            after, change = {**rest, name: (own or set()) | set(ids)}, (model.teach, name, [images[i] for i in ids])
        elif verb == "rename":
            after, change = {**rest, other: own} if own and other not in rest else None, (model.rename, name, other)
        elif verb == "forget":
            after, change = rest if own else None, (model.forget, name)
        elif verb == "forget one":
            after, change = {**rest, name: own - some} if own else None, (model.forget, name, some)
        elif verb == "move one":
            after = {**rest, name: own - some, other: rest.get(other, set()) | some} if own and other != name else None
            change = (model.forget, name, some, other)
        else:
            after, change = trail.pop() if trail else None, (model.undo,)
        if after is None:
            with pytest.raises(EdgeCilError):
                change[0](*change[1:])
        else:
            change[0](*change[1:])
            if verb != "undo" and (verb != "teach" or after != state):
                trail = [*trail, state][-HISTORY:]
            state = {key: ids for key, ids in after.items() if ids}
        assert held(model) == state
    fresh = emptied(tmp_path / "fresh")
    for name, ids in state.items():
        fresh.teach(name, [images[id_] for id_ in ids])
    assert state and scores(model) == scores(fresh)


@pytest.mark.parametrize("name", ["pink", "blue", "red"], ids=["new", "taught", "with an adapter"])
def test_teach_then_forget_is_exact(small, name):
    before, answers, photos = small.store.manifest(), scores(small), pictures("pink")
    small.teach(name, photos)
    assert scores(small) != answers
    after = small.forget(name, None if name == "pink" else photos)
    assert (after.classes, after.tasks, after.head) == (before.classes, before.tasks, before.head)
    assert scores(small) == answers


def test_any_order_of_teaching_gives_the_same_model(tmp_path):
    lessons = [("pink", pictures("pink", 3)), ("pink", pictures("pink", 3, 3)[::-1]), ("red", pictures("red", 2, 50))]
    results = []
    for number, order in enumerate(itertools.permutations([*lessons, ("cyan", pictures("cyan"))])):
        if number % 5 == 0:
            with edge_cil.load(copy_stored(tmp_path / str(number))) as model:
                for lesson in order:
                    model.teach(*lesson)
                results.append((model.store.manifest().blobs(), scores(model)))
    assert results == results[:1] * 5


def test_names_hold_through_adding_forgetting_and_a_restart(tmp_path):
    names = {"2": "red", "10": "green", "Zebra": "blue", "apple": "yellow", "aaa": "pink"}
    model = emptied(tmp_path / "model")
    for name, colour in names.items():
        model.teach(name, pictures(colour))
    model.forget("apple")
    del names["apple"]
    with edge_cil.load(tmp_path / "model") as restarted:
        assert {name: label(restarted, colour) for name, colour in names.items()} == {name: name for name in names}


def test_a_third_class_leaves_the_first_two_right(tmp_path):
    model = emptied(tmp_path / "model")
    for colour in ("red", "blue", "yellow"):
        model.teach(colour, pictures(colour))
    assert [label(model, colour) for colour in ("red", "blue", "yellow")] == ["red", "blue", "yellow"]


def test_the_same_photo_twice_changes_nothing(small, tmp_path):
    folder = write_pictures(tmp_path / "photos", "pink", 2)
    first = small.teach("pink", [folder, picture("pink", 0)])
    assert (first.added, first.skipped, first.images) == (2, 1, 2)
    Image.open(folder / "0.png").save(tmp_path / "converted.BMP")
    for again in (folder, str(folder), tmp_path / "converted.BMP", (folder / "1.png").read_bytes(), folder.glob("*")):
        report = small.teach("PINK", again)
        assert (report.name, report.added, report.images, report.revision) == ("pink", 0, 2, first.revision)


@pytest.mark.parametrize(
    "spelling", [unicodedata.normalize("NFD", "Äpfel rot"), " äpfel\u00a0 ROT\n", "\ufeffÄpfel\u200b rot\u200e"]
)
def test_spellings_that_look_alike_are_one_class(small, spelling):
    small.teach("Äpfel rot", picture("pink", 0))
    report = small.teach(spelling, picture("pink", 1))
    assert (report.name, report.images) == ("Äpfel rot", 2)


@pytest.mark.parametrize("name", ["", " \u200b", "a\x00b", "\x1b[31m", "caf\udce9", "x" * (MAX_NAME_LENGTH + 1)])
def test_bad_names_are_refused(small, name):
    before = small.store.manifest()
    for change in (small.rename, lambda old, new: small.forget(old, move_to=new)):
        with pytest.raises(EdgeCilError, match="class name"):
            change("red", name)
    with pytest.raises(EdgeCilError, match="class name"):
        small.teach(name, picture("pink", 0))
    assert small.store.manifest() == before


def test_the_limit_on_a_name_counts_composed_letters(small):
    assert small.teach("a\u0308" * MAX_NAME_LENGTH, picture("pink", 0)).name == "ä" * MAX_NAME_LENGTH


def test_the_limit_on_classes(small, monkeypatch):
    monkeypatch.setattr(draft, "MAX_CLASSES", 3)
    with pytest.raises(EdgeCilError, match="at most 3 classes"):
        small.teach("pink", pictures("pink"))
    assert small.teach("blue", picture("blue", 9)).added == 1
    assert small.rename("blue", "navy").classes[1].name == "navy"


def test_every_unreadable_photo_is_named_and_nothing_is_taught(small, tmp_path):
    folder, before = write_pictures(tmp_path / "photos", "pink"), small.store.manifest()
    (folder / "1-empty.jpg").touch()
    (folder / "3-cut.png").write_bytes((folder / "0.png").read_bytes()[:60])
    with pytest.raises(EdgeCilError, match=r"cannot read .*1-empty.jpg: .*\ncannot read .*3-cut.png: "):
        small.teach("pink", folder)
    with pytest.raises(EdgeCilError, match="no photos"):
        small.teach("pink", [])
    assert small.store.manifest() == before


def test_a_dry_run_reports_the_same_and_writes_nothing(small):
    before = sorted(small.store.folder.rglob("*"))
    dry = small.teach("pink", pictures("pink"), dry_run=True)
    assert dry.revision is None and sorted(small.store.folder.rglob("*")) == before
    assert vars(dry) == vars(small.teach("pink", pictures("pink"))) | {"revision": None}


def test_a_class_that_is_forgotten_while_photos_are_embedded_gets_only_the_new_photos(small, monkeypatch):
    other, embed = Editor(Store(small.store.folder)), features.embed

    def forget_meanwhile(*arguments):
        other.forget("red"), other.forget("green"), other.purge()
        return embed(*arguments)

    monkeypatch.setattr(features, "embed", forget_meanwhile)
    small.teach("red", picture("red", 50))
    assert small.classes()[1:] == [{"name": "red", "images": 1, "task": None}]


def test_rename_keeps_the_adapter_and_the_answers(small):
    before = scores(small)
    small.rename("red", "a first name")
    assert [(one["name"], one["task"]) for one in small.classes()] == [
        ("a first name", 1),
        ("blue", None),
        ("green", 1),
    ]
    for name, answer in scores(small).items():
        assert answer["top"][0]["confidence"] == pytest.approx(before[name]["top"][0]["confidence"], abs=1e-3)
    assert small.rename("blue", "Blue").classes[1].name == "Blue"
    with pytest.raises(EdgeCilError, match="already a class 'green'"):
        small.rename("blue", "green")
    with pytest.raises(EdgeCilError, match="no class 'gren'; did you mean 'green'"):
        small.rename("gren", "lime")


def test_a_wrong_photo_moves_as_if_it_had_been_taught_there(small, tmp_path):
    path = write_pictures(tmp_path / "photos", "pink", 1) / "0.png"
    small.teach("pink", path)
    right = scores(small)
    small.undo()
    small.teach("red", path)
    small.forget("red", str(path), move_to="pink")
    assert scores(small) == right


def test_forgetting_no_photos_or_a_strange_one_forgets_nothing(small):
    before = small.store.manifest()
    with pytest.raises(EdgeCilError, match="no photo of 'blue'"):
        small.forget("blue", [])
    with pytest.raises(EdgeCilError, match="not one of the photos of 'blue'"):
        small.forget("blue", [picture("blue", 0), picture("pink", 0)])
    assert small.store.manifest() == before


def test_undo_takes_back_a_return_to_an_older_revision(small):
    small.forget("blue")
    first = small.history()[-1]["revision"]
    small.teach("pink", pictures("pink"))
    latest = held(small)
    assert small.undo(to=first).change == f"return to revision {first}: pink: removed, with 5 photos"
    assert list(held(small)) == ["green", "red"]
    small.undo()
    assert held(small) == latest
    with pytest.raises(EdgeCilError, match="no revision 99"):
        small.undo(to=99)


def test_undo_names_what_it_took_back_and_spares_a_change_that_it_did_not_expect(small):
    mine = small.teach("pink", pictures("pink")).revision
    theirs = Editor(Store(small.store.folder)).forget("blue").revision
    with pytest.raises(EdgeCilError, match=rf"nothing was undone: .* {theirs} \(forget blue\), not {mine}"):
        small.undo(expect=mine)
    assert small.undo(expect=theirs).change.endswith("taking back: forget blue")
    assert small.undo().change.endswith("taking back: teach pink")


def test_purge_leaves_no_trace_of_what_was_forgotten(small):
    def everything():
        return b"".join(path.read_bytes() for path in small.store.folder.rglob("*") if path.is_file())

    small.teach("first secret", pictures("pink"))
    manifest = small.rename("first secret", "second secret")
    traces = [b"first secret", b"second secret", b'"red"', small.store.get(manifest.tasks[0].adapter)["adapter"][0, 0]]
    for entry in manifest.classes[1:]:
        arrays = small.store.get(entry.photos)
        traces += [*arrays["keys"], *arrays["raw"], *arrays.get("adapted", [])]
    traces += [small.photo(id_) for id_ in held(small)["second secret"]]
    traces += [id_.encode() for name in ("red", "second secret") for id_ in held(small)[name]]
    traces = [trace if isinstance(trace, bytes) else trace.tobytes() for trace in traces]
    (small.store.folder / "history" / ".left-by-a-kill.partial").write_text("second secret")
    for name in ("green", "red", "second secret"):
        small.forget(name)
    answers, before = scores(small), everything()
    assert all(trace in before for trace in traces)
    small.purge()
    after = everything()
    assert not any(trace in after for trace in traces)
    assert scores(small) == answers and [one["change"] for one in small.history()] == ["purge the history"]
    with pytest.raises(EdgeCilError, match="nothing to undo"):
        small.undo()


def test_a_model_with_no_classes_answers_unknown_and_learns_again(tmp_path):
    model = emptied(tmp_path / "model")
    answer = model.predict(picture("red", 0))
    assert (answer.label, answer.confidence, answer.top, model.classes()) == (None, 0, [], [])
    with pytest.raises(EdgeCilError, match="no classes to pack"):
        model.pack(tmp_path / "none.pack")
    model.teach("red", picture("red", 0))
    assert model.predict(picture("red", 0)).label == "red"


def test_a_running_stream_takes_up_a_whole_change_and_drops_no_frame(small):
    answers = []
    for answer in small.stream(picture_source("frames", [picture("yellow", 100)] * 100_000, 30)):
        answers.append(answer)
        if answer.frame == 5:
            Editor(Store(small.store.folder)).merge(STORED / "classes.pack")
        if answer.label:
            break
    old = answers[0].revision
    assert {(one.revision, one.label, len(one.top)) for one in answers} == {(old, None, 3), (old + 1, "yellow", 4)}
    assert [one.frame for one in answers] == list(range(len(answers)))


def test_merging_a_pack_equals_teaching_its_photos(small, tmp_path):
    small.teach("りんご", pictures("pink"))
    small.teach("blue", pictures("blue", 2, 50))
    assert small.pack(tmp_path / "two.pack", ["りんご", "BLUE"]) == ["りんご", "blue"]
    with edge_cil.load(copy_stored(tmp_path / "other")) as other:
        assert other.merge(tmp_path / "two.pack") == {"りんご": 5, "blue": 2}
        assert scores(other) == scores(small)
        revision = other.store.manifest().revision
        assert small.pack(tmp_path / "two.pack") == ["blue", "green", "red", "りんご"]
        assert set(other.merge(tmp_path / "two.pack").values()) == {0}
        assert other.store.manifest().revision == revision
    assert small.pack(tmp_path / "one.pack", "blue") == ["blue"]


@pytest.mark.parametrize("part", ["weights", "norms", "preprocessing", "first_adapter"])
def test_a_pack_from_another_network_or_preprocessing_is_refused(small, part):
    manifest = small.store.manifest()
    network, other = manifest.network, manifest.tasks[0].adapter
    if part == "preprocessing":
        network = network.model_copy(update={part: network.preprocessing.model_copy(update={"crop": 0.875})})
    elif part != "first_adapter":
        network = network.model_copy(update={"backbone": network.backbone.model_copy(update={part: other})})
    first = other if part == "first_adapter" else None
    small.store.commit(manifest.model_copy(update={"network": network, "first_adapter": first}), "another network")
    with pytest.raises(EdgeCilError, match=r"classes\.pack was made by another network or preprocessing"):
        small.merge(STORED / "classes.pack")


def test_bad_packs_are_named_and_change_nothing(small, tmp_path):
    def repacked(fields=(), **arrays):
        arrays = safetensors.numpy.load(good) | arrays
        description = json.loads(arrays["description"].tobytes()) | dict(fields)
        arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
        return serialise(arrays, {"edge-cil pack": Store.name_of(arrays)})

    good, path, before = (STORED / "classes.pack").read_bytes(), tmp_path / "bad.pack", small.store.manifest()
    for content, cause in [
        (b"", "is not a pack"),
        (good[:-1], "is not a pack"),
        (good.replace(b"yellow", b"mellow"), "is damaged"),
        (repacked({"classes": {"a\0b": 5}}), "control character"),
        (repacked({"format": 99}), "format 99, newer"),
        (repacked({"classes": {"yellow": 4}}), "do not fit"),
        (repacked(raw=np.zeros((4, 24), np.float32)), "do not fit"),
        (repacked(raw=np.full((5, 24), np.nan, np.float32)), "not numbers"),
    ]:
        path.write_bytes(content)
        with pytest.raises(EdgeCilError, match=f"bad.pack .*{cause}"):
            small.merge(path)
    assert small.store.manifest() == before


def test_pack_overwrites_no_other_file(small, tmp_path):
    photo = write_pictures(tmp_path / "photos", "pink", 1) / "0.png"
    with pytest.raises(EdgeCilError, match="exists and is not a pack"):
        small.pack(photo)
    assert np.array_equal(load_pixels(photo, small.store.manifest().network.preprocessing), picture("pink", 0))


def test_an_undo_after_a_format_1_undo_names_the_classes_that_it_changes(small):
    small.teach("pink", pictures("pink"))
    with small.store.locked():  # release 0.1.0 described its undo only like this
        taught = small.store.manifest()
        small.store.commit(
            taught, "return to revision 4", taught.model_copy(update={"undoable": "return to revision 4"})
        )
    assert small.undo().change.endswith("taking back: pink: new, with 5 photos")
