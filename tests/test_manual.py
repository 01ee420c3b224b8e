"""The manual's own commands, on files of the names that they use."""

import os
import re
import shutil
from functools import partial

import pytest

import edge_cil
from edge_cil.demo.belt import write_photos
from tests.conftest import cli
from tests.pages import ROOT, Reader, blocks
from tests.videos import read_all


@pytest.fixture
def at_home(tmp_path, monkeypatch, photos, video):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", ["bolt", "fuse", "gear", "washer"], 3)
    copies = {"apple.jpg": "test/gear/000.jpg", "kiwi1.jpg": "extra/key/000.jpg", "kiwi2.jpg": "extra/key/001.jpg"}
    for name, photo in copies.items():
        shutil.copy(photos / photo, name)
    shutil.copy(video, "belt.mp4")


def test_the_readmes_commands_with_the_default_backbone(at_home):
    user = Reader("README.md")
    user.commands = [one for one in user.commands if one.startswith("edge-cil")]
    assert "4 classes from 12 images" in user.run("edge-cil train")
    assert re.findall(r"shop: (\w+)", user.run("edge-cil export"))[:2] == ["onnxruntime", "openvino"]
    assert user.run("edge-cil predict").split("\t")[:2] == ["apple.jpg", "gear"]
    assert user.run("edge-cil teach").startswith("kiwi: added 2 photos")
    printed = cli(*user.next_words("edge-cil run")[1:]).stdout
    assert "\tgear\t" in printed and "\tfuse\t" in printed


def test_the_python_examples(at_home, monkeypatch, capsys, backbone):
    """The default backbone would only make them slow."""
    monkeypatch.setattr(edge_cil, "train", partial(edge_cil.train, backbone=backbone))
    monkeypatch.setattr(edge_cil, "export", partial(edge_cil.export, target="onnxruntime"))
    exec(blocks("docs/reference.md", "python")[0], {})
    printed = capsys.readouterr().out.splitlines()
    assert (printed[0], printed[-1], len(printed)) == ("gear", "100.0", 51)
    exec(blocks("docs/cameras.md", "python")[0], {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0", "1", "2"]


def test_the_demo_learns_both_tasks_and_recovers_in_the_dark(tmp_path, exported):
    shutil.copytree(exported, tmp_path / "demo-output" / "model")  # as if taught since an earlier demo
    (tmp_path / "demo-output" / ".edge-cil-demo").touch()
    printed = cli("demo", cwd=tmp_path, timeout=900).stdout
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
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
