"""The manual's own commands, with the default backbone, on files of the names that they use."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from edge_cil.demo.belt import write_photos
from tests.conftest import cli
from tests.videos import read_all

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def home(tmp_path_factory, photos, video):
    folder = tmp_path_factory.mktemp("home")
    write_photos(folder / "photos", ["bolt", "fuse", "gear", "washer"], 3)
    copies = {"apple.jpg": "test/gear/000.jpg", "kiwi1.jpg": "extra/key/000.jpg", "kiwi2.jpg": "extra/key/001.jpg"}
    for name, photo in copies.items():
        shutil.copy(photos / photo, folder / name)
    shutil.copy(video, folder / "belt.mp4")
    return folder


def test_the_readmes_commands_and_then_the_python_example(home, monkeypatch, capsys):
    lines = [line for line in blocks("README.md", "sh")[1].splitlines() if line.startswith("edge-cil")]
    train, export, predict, teach, run = (cli(*shlex.split(line, comments=True)[1:], cwd=home) for line in lines)
    assert "4 classes from 12 images" in train.stdout
    assert "onnxruntime" in export.stdout
    assert predict.stdout.split("\t")[:2] == ["apple.jpg", "gear"]
    assert teach.stdout.startswith("kiwi: added 2 photos")
    assert "\tgear\t" in run.stdout and "\tfuse\t" in run.stdout

    monkeypatch.chdir(home)
    monkeypatch.setattr("edge_cil.exporting._targets", lambda _: ["onnxruntime"])  # the others were exported above
    exec(blocks("docs/reference.md", "python")[0])
    printed = capsys.readouterr().out.splitlines()
    assert (printed[0], printed[-1], len(printed)) == ("gear", "100.0", 51)
    exec(blocks("docs/cameras.md", "python")[0], {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0", "1", "2"]


def test_the_demo_learns_both_tasks_and_recovers_in_the_dark(tmp_path, exported):
    shutil.copytree(exported, tmp_path / "demo-output" / "model")  # as if taught since an earlier demo
    (tmp_path / "demo-output" / ".edge-cil-demo").touch()
    printed = cli("demo", cwd=tmp_path).stdout
    assert cli("classes", tmp_path / "demo-output" / "model-1").stdout == cli("classes", exported).stdout

    def percent(title):
        return int(re.search(rf"{title} +(\d+)%", printed)[1])

    assert "synthetic" in printed
    assert re.findall(r"(good|DEFECT) [\d.]+ +on the belt: (.+)", printed) == [
        ("good", "gear"),
        ("good", "gear"),
        ("DEFECT", "damaged gear"),
        ("good", "gear"),
    ]
    assert min(percent("old classes"), percent("new classes")) > 60  # a slow machine drops frames, and lags
    assert percent("with adaptation") > percent("without adaptation") + 40
    assert read_all(tmp_path / "demo-output" / "annotated.mp4")[0]
    assert "counted      bracket 1, fuse 1, gear 3, nut 2, washer 2, unknown 1" in printed
    assert "flagged  item 6," in printed


def test_the_demo_leaves_other_peoples_files_alone(tmp_path):
    (tmp_path / "model").mkdir()
    assert "holds other files" in cli("demo", "--out", tmp_path, status=1).stderr
    assert os.listdir(tmp_path) == ["model"]


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
