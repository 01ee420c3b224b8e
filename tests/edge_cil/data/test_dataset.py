"""DATA as folders, and as tables that spreadsheets save."""

import re
import unicodedata

import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil.data import dataset
from edge_cil.data.dataset import read_dataset
from edge_cil_runtime.limits import MAX_TABLE_BYTES
from tests.conftest import cli
from tests.stored import copy_stored, write_pictures

FILES = ["photos/a 1.jpg", "photos/a2.JPG", "photos/ä.png"]
CLASSES = {"007": FILES[2:], "Äpfel, rot": FILES[:2]}
CLEAN = 'path,label\nphotos/a 1.jpg,"Äpfel, rot"\nphotos/a2.JPG,"Äpfel, rot"\nphotos/ä.png,007\n'
SEMICOLONS = "path;label\nphotos/a 1.jpg;Äpfel, rot\nphotos/a2.JPG;Äpfel, rot\nphotos/ä.png;007\n"
SPLIT = "path,label,split\nphotos/a 1.jpg,a,Train\nphotos/a2.JPG,a,val\nphotos/ä.png,a,test\n"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def read(data, root, split="train"):
    return {name: [str(path.relative_to(root)) for path in paths] for name, paths in read_dataset(data, split).items()}


@pytest.fixture
def table(tmp_path):
    def read_text(text, split="train", encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.replace("ROOT", str(tmp_path)).encode(encoding))
        return read(tmp_path / "list.csv", tmp_path, split)

    touch(tmp_path, *FILES)
    return read_text


TABLES = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": SEMICOLONS.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "another machine": SEMICOLONS.replace("photos/", "C:\\Users\\Ann\\Photos\\"),
    "absolute and decomposed": unicodedata.normalize("NFD", CLEAN.replace("photos/", "ROOT/photos/")),
    "empty rows": SEMICOLONS.replace("\n", "\n;\n\n"),
    "title": "Shelf photos, week 3;\n;\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "no header": CLEAN.partition("\n")[2],
    "foreign header": SEMICOLONS.replace("path;label", "Datei;Klasse"),
    "spaces": SEMICOLONS.replace(";", " ; "),
    "trailing separators": SEMICOLONS.replace("\n", ";;\n"),
    "a row twice": CLEAN + "photos/ä.png,007\n",
    "more columns": ",Class Name,note,File\n0,007,x,photos/ä.png\n"
    + "".join(f'1,"Äpfel, rot",,{f}\n' for f in FILES[:2]),
    "one-hot": ',file,"Äpfel, rot",007\n0,photos/a 1.jpg,1,0\n1,photos/a2.JPG,1,0\n2,photos/ä.png,0,1',
    "dotted headings": SEMICOLONS.replace("path;label", "file.name;Klasse"),
    "two spellings": SEMICOLONS.replace("JPG;Äpfel", "JPG;äpfel"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(table, form):
    assert table(TABLES[form]) == CLASSES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row with an image's path"),
        (CLEAN.replace("a2", "a3").replace("007", ""), "line 3: there is no file photos/a3.JPG\n.*line 4: .* empty"),
        (CLEAN.replace("1.jpg", "1.jgp"), "line 2: 'photos/a 1.jgp' is not the path of an image"),
        (CLEAN.replace('"', ""), "line 2: it has more cells than the header"),
        (SPLIT.partition("\n")[2].replace("Train", "x"), "cannot tell which column"),
        (SPLIT.replace(",a,", ",").replace("label,", ""), "cannot tell which column"),
        (SPLIT.replace("val", "trian"), "line 3: the split must be train, test or val, not 'trian'"),
        (SPLIT.replace("Train", "test"), "no row whose split is train"),
        (CLEAN + "x" * 5000 + ".jpg,a\n", "line 5: there is no file"),
        (CLEAN + "gone.jpg,a\n" * 100, "not read beyond line 24"),
        (f"path,a,b\n{FILES[0]},1,0\n{FILES[1]},#N/A,0", "line 3: column 'a' must hold 0 or 1, not '#N/A'"),
        (SPLIT.replace("split", "Teil").replace("val", "train").replace("test", "prüfen"), "line 4: the split must"),
    ],
    ids=range(12),
)
def test_a_wrong_table_names_its_cause(table, text, cause):
    with pytest.raises(EdgeCilError, match=f"list.csv.*{cause}"):
        table(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_with_its_fix(table, encoding):
    with pytest.raises(EdgeCilError, match='save it as "CSV UTF-8"'):
        table(CLEAN, encoding=encoding)


def test_a_split_column_chooses_rows_as_split_folders_do(table):
    assert (table(SPLIT), table(SPLIT, "test")) == ({"a": FILES[:1]}, {"a": FILES[2:]})
    assert table(SPLIT.replace("test", "train"), "test") == {"a": FILES[1:2]}


def test_the_limits_on_a_table_and_on_classes(table, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(EdgeCilError, match=r"huge\.csv is larger than 256 MiB"):
        read_dataset(tmp_path / "huge.csv", "train")
    monkeypatch.setattr(dataset, "MAX_CLASSES", 1)
    touch(tmp_path, "second/a.jpg")
    for attempt in (lambda: table(CLEAN), lambda: read_dataset(tmp_path, "train")):
        with pytest.raises(EdgeCilError, match="has 2 classes; a model holds at most 1"):
            attempt()


def test_class_folders_with_nesting_strays_and_both_spellings_of_an_accent(tmp_path):
    wanted = {"10": ["10/A.JPG", "10/day 2/b.png"], "Äpfel": ["A\u0308pfel/b.jpg", "Äpfel/a.jpg"]}
    touch(tmp_path, *wanted["10"], *wanted["Äpfel"], "10/._A.JPG", "10/Thumbs.db", ".DS_Store", "__MACOSX/10/a.jpg")
    assert read(tmp_path, tmp_path) == wanted


def test_the_order_that_seeded_runs_depend_on_is_not_the_natural_one(tmp_path):
    touch(tmp_path, "2/2.jpg", "2/10.jpg", "10/1.jpg")
    assert list(read(tmp_path, tmp_path).items()) == [("10", ["10/1.jpg"]), ("2", ["2/10.jpg", "2/2.jpg"])]


def test_splits_and_a_class_called_train(tmp_path):
    touch(tmp_path, "split/Train/a/1.jpg", "split/val/a/2.jpg", "toys/train/1.jpg", "toys/car/1.jpg")
    assert read(tmp_path / "split", tmp_path) == {"a": ["split/Train/a/1.jpg"]}
    assert read(tmp_path / "split", tmp_path, "test") == {"a": ["split/val/a/2.jpg"]}
    assert list(read(tmp_path / "toys", tmp_path)) == ["car", "train"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a.jpg"], "holds no class folders"),
        (["a/1.jpg", "b/notes.txt"], "b holds no images"),
        (["a/1.jpg", "A/1.jpg"], "differ only in letter case"),
        (["test/a/1.jpg"], "has no train folder"),
    ],
)
def test_a_wrong_folder_names_its_cause(tmp_path, files, cause):
    touch(tmp_path, *files)
    with pytest.raises(EdgeCilError, match=cause):
        read_dataset(tmp_path, "train")


def test_train_names_every_unreadable_file_and_the_old_model_stays(tmp_path):
    model, data = copy_stored(tmp_path / "model"), tmp_path / "data"
    before = (model / "model.json").read_bytes()
    good = write_pictures(data / "pink", "pink") / "0.png"
    (data / "pink" / "cut.png").write_bytes(good.read_bytes()[:70])
    touch(data, "pink/empty.jpg", "pink/._a.jpg", "pink/.DS_Store", "pink/Thumbs.db", "__MACOSX/a.jpg")
    with pytest.raises(EdgeCilError) as caught:
        edge_cil.train(model, data)
    assert re.findall(r"cannot read .*/(\S+):", str(caught.value)) == ["cut.png", "empty.jpg"]
    assert (model / "model.json").read_bytes() == before


def test_train_and_eval_read_a_table(tmp_path):
    model = copy_stored(tmp_path / "model")
    write_pictures(tmp_path / "all" / "shots", "yellow", 6)
    rows = [f"shots\\{number}.png;Gelb;{'test' if number > 3 else 'train'}" for number in range(6)]
    (tmp_path / "all" / "list.csv").write_text("\r\n".join(["\ufeffWeek 3;;", "File;Label;Split", *rows]))
    edge_cil.train(model, tmp_path / "all" / "list.csv", epochs=0)
    assert re.search(r"Gelb +4", cli("classes", model).stdout)
    with edge_cil.load(model) as loaded:
        report = edge_cil.evaluate(loaded, tmp_path / "all" / "list.csv")
    assert (report["images"], report["accuracy"]) == (2, 100)


def roboflow(folder, **tables):
    """Flat split folders, each with a one-hot table. Its classes include words that elsewhere head other columns."""
    for split, rows in tables.items():
        touch(folder / split, *(row.partition(",")[0] for row in rows))
        (folder / split / "_classes.csv").write_text("\n".join(["filename, label, set, Unlabeled", *rows]))
    return folder


def test_a_roboflow_export_gives_its_classes_and_never_its_splits(tmp_path):
    train = ["1.jpg, 1, 0, 0", "2.jpg, 0, 1, 0", "3.jpg, 0, 0, 1", "4.jpg, 0, 0, 0"]
    roboflow(tmp_path, train=train, valid=["5.jpg, 0, 1, 0"], test=["6.jpg, 1, 0, 0"])
    for data in (tmp_path, tmp_path / "train", tmp_path / "train/_classes.csv"):
        assert read(data, tmp_path) == {"label": ["train/1.jpg"], "set": ["train/2.jpg"]}
    assert read(tmp_path, tmp_path, "test") == {"label": ["test/6.jpg"]}
    assert read(roboflow(tmp_path, test=["6.jpg, 0, 0, 0"]), tmp_path, "test") == {"set": ["valid/5.jpg"]}
    with pytest.raises(EdgeCilError, match=r"_classes.csv, line 2: it marks several classes \(label, set\)"):
        read(roboflow(tmp_path, train=["1.jpg, 1, 1, 0"]), tmp_path)


@pytest.mark.parametrize(
    "splits", [("train", "valid", "test"), ("Training Set", "test_images"), ("seg_train", "seg_test")]
)
def test_split_folders_are_never_learned_as_classes(tmp_path, splits):
    touch(tmp_path, *(f"flat/{split}/1.jpg" for split in splits), "flat/labels.csv")
    touch(tmp_path, *(f"nested/{split}/a/1.jpg" for split in splits))
    with pytest.raises(EdgeCilError, match=f"{splits[0]} holds no class folders.*such as .*labels.csv"):
        read(tmp_path / "flat", tmp_path)
    assert read(tmp_path / "nested", tmp_path, "test") == {"a": [f"nested/{splits[-1]}/a/1.jpg"]}


@pytest.mark.parametrize("classes", [("valid", "invalid"), ("train",), ("test tube", "toy train")])
def test_classes_may_have_names_like_splits(tmp_path, table, classes):
    touch(tmp_path / "data", *(f"{name}/1.jpg" for name in classes))
    assert set(read(tmp_path / "data", tmp_path)) == set(classes)
    assert set(table("".join(f"data/{name}/1.jpg,{name}\n" for name in classes))) == set(classes)


@pytest.mark.parametrize("unlabelled", ["test/1.jpg", "test/images/1.jpg", "test/.keep"])
def test_an_unlabelled_test_folder_gives_way_to_the_validation_folder(tmp_path, unlabelled):
    touch(tmp_path, "train/a/1.jpg", "valid/a/2.jpg", unlabelled)
    assert read(tmp_path, tmp_path, "test") == {"a": ["valid/a/2.jpg"]}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("filepaths,labels,data set", ["a,train", "a,valid", "a,test"]),
        ("Datei,Klasse,Teil", ["a,Training", "a,dev", "a,Test set"]),
        ("", ["train,a", "val,a", "test,a"]),
        ("path,label,is_valid", ["a,False", "a,False", "a,True"]),
        ("path,label,is_training_img", ["a,1", "a,1", "a,0"]),
        ("path,label,split", ["a,train", ",test", "a,valid"]),
        ("path,a,b,phase", ["1,0,train", "1.0,,val", "1,0,test"]),
    ],
)
def test_a_split_column_is_found_under_any_heading(table, header, cells):
    text = "\n".join([header, *(f"{file},{rest}" for file, rest in zip(FILES, cells, strict=True))])
    assert table(text, "test") == {"a": FILES[2:]}
    assert table(text)["a"] in (FILES[:1], FILES[:2])


def test_a_table_that_leaves_the_split_unclear_says_so(table):
    with pytest.raises(EdgeCilError, match="several columns could hold the split"):
        table(f"path,label,one,two\n{FILES[0]},a,train,test\n{FILES[1]},a,test,train")
    with pytest.raises(EdgeCilError, match="no row whose split is test"):
        table(f"path,label,data set\n{FILES[0]},a,train", "test")
