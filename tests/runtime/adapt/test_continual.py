import json
import shutil
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import edge_cil
from edge_cil.corruptions import parse_corruption
from edge_cil.demo.belt import write_photos
from edge_cil_runtime.adapt import steps
from edge_cil_runtime.adapt.correction import Correction
from edge_cil_runtime.adapt.watch import Watch
from edge_cil_runtime.classify.looks import LOOK_SIZE, fit_looks, from_planes, look_of, to_planes
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.sources.iterables import picture_source
from tests import stored
from tests.conftest import FIRST_TASK, SECOND_TASK
from tests.rig import prepared_samples

darken = parse_corruption("dark:4")


@pytest.fixture(scope="module")
def loaded(real):
    with edge_cil.load(real) as model:
        yield model


@pytest.fixture(scope="module")
def belt(tmp_path_factory, loaded):
    """New photos of the known parts, in turn, and their names."""
    folder = tmp_path_factory.mktemp("belt")
    write_photos(folder, FIRST_TASK + SECOND_TASK, 4, seed=5)
    paths = sorted(folder.glob("*/*.jpg"), key=lambda path: path.name)
    preprocessing = loaded.classifier.manifest.network.preprocessing
    return [(load_pixels(path, preprocessing), path.parent.name) for path in paths]


def clean(items, count):
    return list(islice(cycle(items), count))


def dark(items, count):
    return [(darken(pixels, seed), name) for seed, (pixels, name) in enumerate(clean(items, count))]


def stream_of(model, items, adapt="continual", **options):
    return model.stream(picture_source("belt", [pixels for pixels, _ in items], 30), adapt=adapt, **options)


def right(answers, items):
    return np.mean([answer.label == name for answer, (_, name) in zip(answers, items, strict=True)])


def test_planes_lose_nothing(belt):
    pixels = belt[0][0]
    assert np.array_equal(from_planes(*to_planes(pixels)), pixels)
    assert np.array_equal(Correction(look_of(pixels), look_of(pixels), 224, free=True, colour=True)(pixels), pixels)


@pytest.mark.parametrize(
    "shift",
    [
        lambda pixels: pixels * 0.2,
        lambda pixels: pixels * [1.2, 0.9, 0.5],
        lambda pixels: (pixels - pixels.mean((0, 1))) * 0.2 + pixels.mean((0, 1)),
        lambda pixels: np.random.default_rng(0).normal(pixels, 25),
        lambda pixels: np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(1.2))),
    ],
)
def test_a_correction_measured_on_some_pictures_restores_another(belt, shift):
    originals = [pixels for pixels, _ in belt[:11]]
    shifted = [shift(pixels).round().clip(0, 255).astype(np.uint8) for pixels in originals]
    looks = [np.mean([look_of(pixels) for pixels in group[1:]], axis=0) for group in (shifted, originals)]
    restored = Correction(*looks, 224, free=True, colour=True)(shifted[0])
    before, after = (np.square(pixels - originals[0].astype(float)).mean() for pixels in (shifted[0], restored))
    assert after < 0.6 * before


@pytest.mark.parametrize("seed", range(5))
def test_a_shift_too_mild_for_one_frame_is_seen_in_several_classes_but_not_in_one(seed):
    random, labels = np.random.default_rng(seed), np.repeat(range(16), 30)
    contrast = np.r_[np.zeros(3), np.ones(LOOK_SIZE - 3)]
    usual = random.normal(0, 0.1, (len(labels), LOOK_SIZE)) + random.normal(0, 0.35, (len(labels), 1)) * contrast
    looks = fit_looks(usual, labels)

    def drifted(rows, shift):
        watch = Watch()
        return [watch.has_drifted(usual[row] + shift * contrast, labels[row], 1, looks) for row in rows][-4:]

    one_of_each, one_class = range(0, len(labels), 30), range(16)
    assert all(drifted(one_of_each, np.log(0.4)))
    assert not any(drifted(one_of_each, 0) + drifted(one_class, np.log(0.4)))


def test_a_clean_stream_gets_exactly_the_frozen_answers(loaded, belt):
    items = clean(belt, 40)
    answers = list(stream_of(loaded, items))
    assert [one.top for one in answers] == [one.top for one in stream_of(loaded, items, "off")]
    assert {one.adaptation for one in answers} == {"watching"}


def test_it_recovers_in_the_dark_and_returns_with_the_light(loaded, belt):
    items = dark(belt, 60) + clean(belt, 30)
    answers = list(stream_of(loaded, items))
    assert right(list(stream_of(loaded, items[40:60], "off")), items[40:60]) < 0.5
    assert right(answers[40:60], items[40:60]) > 0.8
    assert (answers[45].adaptation, answers[45].drift) == ("correcting", 1)
    assert [one.top for one in answers[60:]] == [one.top for one in stream_of(loaded, items[60:], "off")]
    assert (answers[-1].adaptation, answers[-1].drift) == ("watching", 0)
    assert [one.top for one in stream_of(loaded, items[:45])] == [one.top for one in answers[:45]]


def test_one_class_in_the_dark_does_not_absorb_the_others(loaded, belt):
    items = dark([item for item in belt if item[1] == "gear"], 80) + dark(belt, 10)
    answers = list(stream_of(loaded, items))
    assert right(answers[40:80], items[40:80]) > 0.9
    assert np.mean([a.top[0].label == name for a, (_, name) in zip(answers[80:], items[80:], strict=True)]) >= 0.8


def test_unknown_things_are_not_learned(loaded, shared_data, stepping):
    paths = sorted((shared_data / "trashnet" / "test").glob("*/*"))[::3]
    answers = list(stream_of(loaded, [(path, None) for path in paths]))
    assert {one.label for one in answers} == {None}
    assert max(one.drift for one in answers) > 0.5
    assert "adapting" not in {one.adaptation for one in answers}


@pytest.mark.parametrize("defect", ["scratched", "another part"])
def test_one_unknown_thing_at_rest_is_not_repainted_as_a_known_one(loaded, belt, photos, defect):
    gear = next(pixels for pixels, name in belt if name == "gear").copy()
    if defect == "scratched":
        gear[::9] = 220
    else:
        gear = load_pixels(photos / "extra" / "key" / "000.jpg", loaded.classifier.manifest.network.preprocessing)
    assert loaded.predict(gear).label is None
    assert {one.label for one in stream_of(loaded, [(gear, None)] * 70)} == {None}


@pytest.mark.parametrize("colour", ["orange", "cyan"])
def test_nor_is_a_thing_of_an_unknown_colour(tmp_path, colour):
    folder = shutil.copytree(Path(stored.__file__).parent / "format-1" / "model", tmp_path / "model")
    items = [(stored.picture(colour, 201), None)] * 300
    with edge_cil.load(folder) as model:
        assert {one.label for one in stream_of(model, items)} == {None}


def test_freeze_keeps_what_is_learned_and_reset_drops_it(loaded, belt):
    items, answers = dark(belt, 80), []
    for answer in stream_of(loaded, items):
        answers.append(answer)
        if answer.frame in (39, 59):
            loaded.freeze() if answer.frame == 39 else loaded.reset()
        if answer.frame == 61:
            loaded.freeze()
    assert {one.adaptation for one in answers[40:60]} == {"frozen"}
    assert right(answers[40:60], items[40:60]) > 0.8
    assert right(answers[70:], items[70:]) < 0.5


def test_a_frozen_stream_still_reports_its_drift(loaded, belt):
    stream = stream_of(loaded, dark(belt, 30) + clean(belt, 50))
    loaded.freeze()
    answers = list(stream)
    assert (answers[29].drift, answers[-1].drift) == (1, 0)


@pytest.mark.parametrize("budget_ms", [None, 1])
def test_a_live_stream_recovers_between_frames_even_with_no_time_to_spare(real, belt, budget_ms):
    items = dark(belt, 20) * 200
    with edge_cil.load(real, budget_ms=budget_ms) as model:
        stream = stream_of(model, items, realtime=True)
        for answer in stream:
            if answer.adaptation == "correcting" and answer.label == items[answer.frame][1]:
                stream.stop()
    assert answer.adaptation == "correcting"


@pytest.fixture
def stepping(monkeypatch):
    """Five classes count as varied, and no stream as recovered."""
    monkeypatch.setattr(steps, "VARIED", 3)
    monkeypatch.setattr(steps, "RECOVERED", 2)


@pytest.mark.workstation
def test_a_varied_stream_steps_layer_norm_and_a_single_class_never_does(loaded, belt, stepping):
    items = dark(belt, 60)
    shots = prepared_samples(stream_of(loaded, items + clean(belt, 1)))
    assert 0 < np.abs(shots[59].norms - loaded.classifier.norms).max() < 0.1
    assert shots[60].norms is None
    one_class = dark([item for item in belt if item[1] == "gear"], 50)
    assert all(shot.norms is None for shot in prepared_samples(stream_of(loaded, one_class)))


def test_values_that_fail_the_check_are_rolled_back(loaded, belt, stepping, monkeypatch, caplog):
    sidepath = pytest.importorskip("edge_cil_runtime.adapt.sidepath")
    monkeypatch.setattr(sidepath, "publish", lambda values: values.detach().flip(1).cpu().numpy())
    items = dark(belt, 80)
    answers = list(stream_of(loaded, items))
    assert "failed their check" in caplog.text
    assert right(answers[65:], items[65:]) > 0.8


def test_when_the_side_path_dies_the_stream_goes_on_unadapted(loaded, belt, stepping, monkeypatch, caplog):
    sidepath = pytest.importorskip("edge_cil_runtime.adapt.sidepath")
    monkeypatch.setattr(sidepath, "ViT", None)
    items = dark(belt, 45)
    answers = list(stream_of(loaded, items))
    assert answers[-1].adaptation == "failed"
    assert [one.top for one in answers[-5:]] == [one.top for one in stream_of(loaded, items[-5:], "off")]
    assert caplog.text.count("goes on unadapted") == 1


@pytest.mark.parametrize(("mode", "state"), [("continual", "correcting"), ("plastic", "off")])
def test_without_torch_it_runs_and_says_so(real, belt, tmp_path, mode, state):
    for index, (pixels, _) in enumerate(dark(belt, 30)):
        Image.fromarray(pixels).save(tmp_path / f"{index:02}.png")
    program = "import sys; sys.modules['torch'] = None; from edge_cil.cli import main; main()"
    arguments = ["run", real, "--source", tmp_path, "--adapt", mode, "--jsonl", "-"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert "not adapting" in result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["adaptation"] == state
