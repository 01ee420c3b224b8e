import json
import shutil
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil.corruptions import parse_corruption
from edge_cil.demo.belt import belt_frames, write_photos
from edge_cil_runtime.adapt import steps
from edge_cil_runtime.adapt.search import KeptFrame, Search
from edge_cil_runtime.classify.looks import look_of
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sources.iterables import picture_source
from tests import stored
from tests.conftest import FIRST_TASK, SECOND_TASK
from tests.rig import FFMPEG, prepared_samples


@pytest.fixture(scope="module")
def loaded(real):
    with edge_cil.load(real) as model:
        assert model.snapshot.encoder.precision == "int8"
        yield model


@pytest.fixture(scope="module")
def belt(tmp_path_factory, loaded):
    """New photos of the known parts, in turn, with their names."""
    folder = tmp_path_factory.mktemp("belt")
    write_photos(folder, FIRST_TASK + SECOND_TASK, 4, seed=5)
    paths = sorted(folder.glob("*/*.jpg"), key=lambda path: (path.name, path))
    return [(load_pixels(path, loaded.snapshot.preprocessing), path.parent.name) for path in paths]


@pytest.fixture(scope="module")
def gears(belt):
    return [item for item in belt if item[1] == "gear"]


def clean(items, count):
    return list(islice(cycle(items), count))


def shifted(items, count, shift="dark:4"):
    return [(parse_corruption(shift)(pixels, seed), name) for seed, (pixels, name) in enumerate(clean(items, count))]


def stream_of(model, items, adapt="continual", **options):
    return model.stream(picture_source("belt", [pixels for pixels, _ in items], 30), adapt=adapt, **options)


def right(answers, items):
    return np.mean([answer.label == name for answer, (_, name) in zip(answers, items, strict=True)])


def tops(answers):
    return [answer.top for answer in answers]


def events_of(stream):
    kinds, sink = [], Sink()
    sink.on_event = lambda event: event.kind != "not_adapting" and kinds.append(event.kind)
    stream.sinks.append(sink)
    return kinds


def test_a_clean_stream_gets_exactly_the_frozen_answers(loaded, belt):
    answers = list(stream_of(loaded, belt))
    assert tops(answers) == tops(stream_of(loaded, belt, "off"))
    assert {(one.adaptation, one.corrected, one.drift) for one in answers} == {("watching", False, 0)}


@pytest.mark.skipif(not FFMPEG, reason="needs ffmpeg")
@pytest.mark.parametrize("codec", ["libx264", "mjpeg"])
def test_compression_is_not_drift(loaded, tmp_path, codec):
    frames = np.stack([frame.picture for frame in belt_frames(["gear", "bracket"]) if frame.truth])
    command = f"-v error -f rawvideo -pix_fmt rgb24 -s 480x360 -i - -c:v {codec} -pix_fmt yuvj420p".split()
    subprocess.run([FFMPEG, *command, tmp_path / "belt.mkv"], input=frames.tobytes(), check=True)
    assert {one.drift for one in loaded.stream(tmp_path / "belt.mkv", reuse=False)} == {0}


def test_it_recovers_in_the_dark_and_returns_with_the_light(loaded, belt):
    items = shifted(belt, 48) + clean(belt, 20)
    stream = stream_of(loaded, items)
    events, answers = events_of(stream), list(stream)
    assert right(stream_of(loaded, items[28:48], "off"), items[28:48]) < 0.6
    assert right(answers[28:48], items[28:48]) > 0.8
    assert {(one.adaptation, one.drift, one.corrected) for one in answers[32:48]} == {("correcting", 1, True)}
    assert tops(answers[48:]) == tops(stream_of(loaded, items[48:], "off"))
    assert not any(one.corrected for one in answers[48:])
    assert answers[-1].adaptation == "watching" and answers[-1].drift <= 1 / 8
    assert events == ["correction_started", "correction_ended"]
    assert tops(stream_of(loaded, items[:32])) == tops(answers[:32])


def test_crops_get_a_whole_search_only_if_a_correction_helps_a_few(loaded, belt, monkeypatch):
    monkeypatch.setattr(Search, "run", lambda *_: "searched")

    def search(pictures):
        frames = [KeptFrame(pixels, look_of(pixels), number, 0, None) for number, pixels in enumerate(pictures)]
        return Search(loaded.snapshot, frames, []).run_if_promising(None)

    assert search([pixels for pixels, _ in shifted(belt, 8)]) == "searched"
    assert search(np.random.default_rng(0).integers(0, 60, (8, *belt[0][0].shape), np.uint8)) is None


def test_one_class_is_corrected_when_the_background_has_darkened_too(loaded, belt, gears):
    items = clean(gears, 16) + shifted(gears, 32) + shifted(belt, 10)
    answers = list(stream_of(loaded, items))
    assert right(answers[40:48], items[40:48]) == 1
    assert right(answers[48:], items[48:]) >= 0.8


@pytest.mark.parametrize("shift", ["dark:4", "colour_cast:3+dark:2+gaussian_noise:1"])
def test_one_class_with_no_evidence_gets_exactly_the_frozen_answers(loaded, gears, shift):
    items = shifted(gears, 4, shift)
    answers = list(stream_of(loaded, clean(items, 32)))
    assert answers[-1].drift == 1
    assert tops(answers) == clean(tops(stream_of(loaded, items, "off")), 32)


def darken(pixels):
    return (pixels * 0.12).astype(np.uint8)


def bleach(pixels):
    return (pixels * 0.12 + 190).astype(np.uint8)


@pytest.mark.parametrize(
    ("good", "spoil"), [("grocery/train/Floury-Potato", darken), ("defects/cookies/train/good", bleach)]
)
def test_a_run_of_defects_is_not_repainted_as_the_good_class(real, shared_data, tmp_path, good, spoil):
    paths = sorted((shared_data / good).iterdir())[:16]
    with edge_cil.load(shutil.copytree(real, tmp_path / "model")) as model:
        model.teach("good", paths[:10])
        parts = [load_pixels(path, model.snapshot.preprocessing) for path in paths[10:]]
        defects = [(spoil(pixels), None) for pixels in parts]
        frozen = [one.label for one in stream_of(model, defects, "off")]
        answers = list(stream_of(model, clean([(pixels, "good") for pixels in parts], 8) + clean(defects, 36)))[8:]
    assert None in frozen
    assert [one.label for one in answers] == clean(frozen, 36)
    assert not any(one.corrected for one in answers)


def test_unknown_things_are_not_learned(loaded, shared_data, stepping):
    paths = sorted((shared_data / "trashnet" / "test").glob("*/*"))[::4]
    answers = list(stream_of(loaded, [(path, None) for path in paths]))
    assert {(one.label, one.adaptation) for one in answers} == {(None, "watching")}
    assert max(one.drift for one in answers) > 0.5


@pytest.mark.parametrize("colour", ["orange", "cyan"])
def test_a_thing_of_an_unknown_colour_is_not_repainted(tmp_path, colour):
    folder = shutil.copytree(Path(stored.__file__).parent / "format-1" / "model", tmp_path / "model")
    with edge_cil.load(folder) as model:
        frozen = model.predict(stored.picture(colour, 201)).label
        answers = list(stream_of(model, [(stored.picture(colour, 201), None)] * 300))
    assert {(one.label, one.corrected) for one in answers} == {(frozen, False)}


def test_freeze_keeps_what_is_learned_and_reset_drops_it(loaded, belt):
    items, answers = shifted(belt, 64), []
    stream = stream_of(loaded, items, one_at_a_time=True)
    events = events_of(stream)
    for answer in stream:
        answers.append(answer)
        if answer.frame in (19, 39):
            loaded.freeze() if answer.frame == 19 else loaded.reset()
        if answer.frame == 41:
            loaded.freeze()
    assert {one.adaptation for one in answers[20:40]} == {"frozen"}
    assert right(answers[20:40], items[20:40]) > 0.8
    assert not any(one.corrected for one in answers[40:])
    assert answers[-1].drift == 1
    assert events == ["correction_started", "correction_ended"]


@pytest.mark.parametrize("budget_ms", [None, 1])
def test_a_live_stream_recovers_its_labels_even_with_no_time_to_spare(real, belt, budget_ms):
    items, corrected = shifted(belt, 19) * 500, []
    with edge_cil.load(real, budget_ms=budget_ms) as model:
        for answer in stream_of(model, items, realtime=True):
            if answer.corrected:
                corrected.append(answer)
            if len(corrected) == 20:
                break
    assert len(corrected) == 20
    assert right(corrected, [items[answer.frame] for answer in corrected]) >= 0.7


@pytest.fixture
def stepping(monkeypatch):
    """Five classes count as varied, and a step comes every five frames."""
    monkeypatch.setattr(steps, "VARIED", 3)
    monkeypatch.setattr(steps, "BATCH", 5)
    monkeypatch.setattr(steps, "RECOVERED", 2)


@pytest.mark.workstation
def test_layer_norm_steps_gain_on_what_the_filter_leaves(loaded, belt, stepping, monkeypatch):
    items = shifted(belt[:10], 60, "defocus_blur:4") + shifted(belt[10:], 10, "defocus_blur:4")
    stepped = list(stream_of(loaded, items + belt[:1]))
    monkeypatch.setattr(steps, "MAX_STEPS", 0)
    filtered = list(stream_of(loaded, items))
    assert right(stepped[60:70], items[60:]) >= right(filtered[60:], items[60:]) + 0.2
    assert tops(stepped[70:]) == tops(stream_of(loaded, belt[:1], "off"))


@pytest.mark.workstation
def test_a_single_class_takes_no_step(loaded, gears, stepping):
    samples = prepared_samples(stream_of(loaded, clean(gears, 16) + shifted(gears, 32)))
    assert samples[-1].corrected
    assert all(sample.norms is None for sample in samples)


@pytest.mark.workstation
def test_values_that_fail_the_check_never_answer_a_frame(loaded, belt, stepping, monkeypatch):
    monkeypatch.setattr(
        "edge_cil_runtime.adapt.gradients.publish", lambda values: values.detach().flip(1).cpu().numpy()
    )
    items = shifted(belt, 40)
    stream = stream_of(loaded, items)
    events, answers = events_of(stream), list(stream)
    assert events == ["correction_started", "adaptation_rolled_back"]
    assert right(answers[24:], items[24:]) > 0.8


@pytest.mark.workstation
def test_when_a_step_fails_the_stream_goes_on_unadapted(loaded, belt, stepping, monkeypatch):
    monkeypatch.setattr("edge_cil_runtime.adapt.gradients.load_backbone", None)
    items = shifted(belt, 44)
    stream = stream_of(loaded, items)
    events, answers = events_of(stream), list(stream)
    assert answers[-1].adaptation == "failed"
    assert tops(answers[-4:]) == tops(stream_of(loaded, items[-4:], "off"))
    assert events == ["correction_started", "correction_ended", "adaptation_failed"]


@pytest.mark.parametrize(("mode", "state"), [("continual", "correcting"), ("plastic", "off")])
def test_without_torch_it_runs_and_says_so(real, belt, tmp_path, mode, state):
    for index, (pixels, _) in enumerate(shifted(belt, 28)):
        Image.fromarray(pixels).save(tmp_path / f"{index:02}.png")
    program = "import sys; sys.modules['torch'] = None; from edge_cil.cli import main; main()"
    arguments = ["run", real, "--source", tmp_path, "--adapt", mode, "--jsonl", "-"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert "not adapting" in result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["adaptation"] == state
