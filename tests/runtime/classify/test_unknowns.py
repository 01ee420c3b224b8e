"""The threshold for unknowns, and the search for suspect photos, on made-up embeddings and on real ones."""

import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil.demo.belt import EMPTY, belt_frames, write_photos, write_video
from edge_cil_runtime.classify.fitting import fit_head
from edge_cil_runtime.classify.unknowns import THRESHOLD, fit_unknowns
from edge_cil_runtime.teach.suspects import find_suspects
from tests.conftest import TINY

WIDTH = 96


class World:
    """Embeddings of a made-up backbone. `offset` is the length of a part that they all share, as after a ReLU."""

    def __init__(self, offset=0):
        self.random = np.random.default_rng(0)
        self.shared = offset * self.random.normal(size=WIDTH)
        self.centres = self.random.normal(size=(30, WIDTH))
        self.background = self.photos(29, 16)

    def photos(self, label, count, spread=1.0):
        noise = self.random.normal(size=(count, WIDTH)) * spread * self.random.uniform(0.4, 1.2, (count, 1))
        return (self.shared + self.centres[label] + noise).astype(np.float32)

    def familiarity(self, unknowns, labels, count=100):
        return np.array([unknowns.familiarity(photo) for label in labels for photo in self.photos(label, count)])


@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize("rate", [0.03, 0.1, 0.25])
def test_about_the_stated_rate_of_known_photos_is_rejected(rate, offset):
    world = World(offset)
    fit = fit_head([world.photos(label, 60) for label in range(10)], whiten=True)
    unknowns = fit_unknowns(fit, world.background, rate)
    known = world.familiarity(unknowns, range(10), 200)
    assert rate / 3 < np.mean(known < THRESHOLD) < rate * 1.3
    assert np.median(known) > 0.9
    assert np.mean(world.familiarity(unknowns, range(10, 30), 10) < THRESHOLD) > 0.95


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("classes", "count"), [(1, 1), (1, 2), (1, 5), (2, 1), (3, 4)])
def test_very_few_photos_tell_known_from_unknown(classes, count, whiten):
    world = World()
    fit = fit_head([world.photos(label, count, 0.6) for label in range(classes)], whiten)
    unknowns = fit_unknowns(fit, world.background)
    assert np.median([unknowns.familiarity(photo) for photo in world.photos(0, 50, 0.6)]) > 0.7
    assert world.familiarity(unknowns, range(10, 30), 3).max() < THRESHOLD


@pytest.mark.parametrize("varied_classes", [0, 5])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_near_identical_photos_are_about_as_tolerant_as_one(noise, varied_classes):
    world = World()
    photo, others = world.photos(0, 1, 0.7), [world.photos(label, 10, 0.7) for label in range(1, 1 + varied_classes)]
    burst = (photo + world.random.normal(0, noise, (12, WIDTH))).astype(np.float32)
    unknowns = fit_unknowns(fit_head([burst, *others], whiten=True), world.background)
    assert np.mean([unknowns.familiarity(new) < THRESHOLD for new in world.photos(0, 200, 0.7)]) < 0.1


def test_a_class_that_looks_blank_is_mostly_known():
    world = World()
    unknowns = fit_unknowns(fit_head([world.photos(label, 10) for label in (0, 29)], whiten=True), world.background)
    assert np.mean(world.familiarity(unknowns, [29]) < THRESHOLD) < 0.2


def test_wrong_photos_lead_the_suspects_with_what_they_look_like():
    world = World()
    classes = [world.photos(label, count) for label, count in enumerate([8, 6, 6, 1, 2, 12])]
    classes[1][4], classes[5][7] = world.photos(2, 1, 0.7)[0], world.photos(20, 1)[0]
    fit = fit_head(classes, whiten=True)
    suspects = find_suspects(fit, "abcdef", world.background)
    assert [(one.label, one.index, one.looks_like) for one in suspects[:2]] == [("b", 4, "c"), ("f", 7, None)]
    assert len(suspects) <= 3
    assert find_suspects(fit, "abcdef", world.background, 5) == [one for one in suspects if one.label == "f"]


def x264(source, out):
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, "-c:v", "libx264", "-pix_fmt", "yuv420p", out], check=True)
    return out


def labels(model, video, frames):
    """Answer these frames of a video one by one, with no adaptation or smoothing to help."""
    folder = video.with_name(f"{video.name}-frames")
    folder.mkdir()
    subprocess.run(["ffmpeg", "-v", "error", "-i", video, "-start_number", "0", folder / "%d.bmp"], check=True)
    return [model.predict(folder / f"{frame}.bmp").label for frame in frames]


@pytest.fixture(scope="module")
def belt_model(tmp_path_factory):
    """The demo's classes on the whole ViT-Ti, in int8."""
    folder = tmp_path_factory.mktemp("belt")
    write_photos(folder / "photos", [EMPTY, "gear", "washer", "nut", "bolt", "spring", "bracket", "fuse"], 14)
    edge_cil.train(folder / "model", folder / "photos", backbone=TINY, epochs=0, tasks=1)
    edge_cil.export(folder / "model", target="onnxruntime", precision="int8")
    return folder / "model"


@pytest.mark.workstation
def test_the_demos_parts_stay_known_and_its_key_unknown_in_compressed_video(belt_model, tmp_path):
    parts = ["gear", "washer", "spring", EMPTY, "nut", "bolt", "bracket", "fuse", "key"]
    truth = write_video(tmp_path / "belt.avi", belt_frames(parts))
    frames = [n for n, name in enumerate(truth) if name in ("bracket", "key") or (name and n % 8 == 0)]
    expected = [None if truth[frame] == "key" else truth[frame] for frame in frames]
    with edge_cil.load(belt_model) as model:
        for video in (tmp_path / "belt.avi", x264(tmp_path / "belt.avi", tmp_path / "belt.mp4")):
            assert labels(model, video, frames) == expected


@pytest.mark.workstation
def test_groceries_that_were_taught_from_files_are_known_in_h264(belt_model, shared_data, tmp_path):
    names, shown = ["Banana", "Kiwi", "Arla-Standard-Milk"], []
    with edge_cil.load(shutil.copytree(belt_model, tmp_path / "model")) as model:
        for name in names:
            paths = sorted((shared_data / "grocery/train" / name).iterdir())
            model.teach(name, paths[:12:2])
            for path in paths[1:12:2]:
                Image.open(path).resize((352, 352)).save(tmp_path / f"{len(shown)}.bmp")
                shown.append(name)
        answers = labels(model, x264(tmp_path / "%d.bmp", tmp_path / "shop.mp4"), range(len(shown)))
    assert sum(answer == name for answer, name in zip(answers, shown, strict=True)) >= len(shown) - 1
