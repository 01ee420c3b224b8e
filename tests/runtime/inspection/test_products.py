"""Inspection through a real model: teaching, verdicts, every change to a class, streams and `eval`."""

import json
import shutil
from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw

import edge_cil
from edge_cil.cli import main
from edge_cil.demo.belt import DAMAGED, EMPTY, belt_frames, write_photos
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.model import references
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.video import AnnotatedVideo
from edge_cil_runtime.sources.frames import Frame, Source

STAIN = (96, 70, 126, 100)


def plate(seed, stained=False, size=(200, 150)):
    """A surface with a pattern, which fills the picture."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[: size[1], : size[0]] + random.uniform(0, 2)
    grey = 140 + 40 * np.sin(rows / 4) * np.sin(columns / 4) + random.normal(0, 3, rows.shape)
    image = Image.fromarray((grey[..., None] * [1, 0.9, 0.7]).astype(np.uint8))
    if stained:
        ImageDraw.Draw(image).ellipse(STAIN, "#203080")
    return image


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def overlap(box, other):
    return max(box[0], other[0]) < min(box[2], other[2]) and max(box[1], other[1]) < min(box[3], other[3])


@pytest.fixture(scope="module")
def inspecting(tmp_path_factory, exported):
    """The belt's classes, and two inspected products. Read only."""
    folder = tmp_path_factory.mktemp("inspecting")
    write_photos(folder, ["knob"], 16)
    with edge_cil.load(shutil.copytree(exported, folder / "model"), backend="onnxruntime") as model:
        model.teach("plate", [plate(seed) for seed in range(8)], inspect=True)
        model.teach("knob", folder / "knob", inspect=True)
    return folder / "model"


@pytest.fixture
def shop(inspecting, tmp_path):
    with edge_cil.load(shutil.copytree(inspecting, tmp_path / "shop"), backend="onnxruntime") as model:
        yield model


def score(model, image=None):
    return model.predict(image or plate(50, stained=True)).anomaly_score


def test_a_picture_is_named_and_then_inspected_in_the_same_pass(shop, photos):
    good, bad = shop.predict(plate(50)), shop.predict(plate(50, stained=True))
    assert (good.label, good.defect, good.defects, good.passes) == ("plate", False, [], 1)
    assert bad.defect and bad.anomaly_score > 1 > good.anomaly_score and overlap(bad.defects[0].box, STAIN)
    assert bad.heat_map().shape == (150, 200) and bad.heat_map()[85, 111] > 1 > good.heat_map().max()
    foreign = shop.predict(np.random.default_rng(0).integers(0, 255, (90, 90, 3), np.uint8))
    assert foreign.label is None and foreign.defect and foreign.defects
    other = shop.predict(photos / "first" / "bolt" / "000.jpg")
    assert other.heat_map() is None
    assert other.to_dict().items() >= {"defect": None, "anomaly_score": None, "uninspected": "class"}.items()


def test_a_false_reject_is_mended_by_teaching_it_and_every_change_is_exact(shop):
    before, odd = score(shop), plate(50, stained=True)
    report = shop.teach("plate", odd)
    assert shop.predict(odd).defect is False
    assert [one.id for one in report.suspects] == [one["id"] for one in shop.photos("plate") if one["suspect"]][:1]
    shop.undo()
    assert score(shop) == before
    shop.teach("plate", odd)
    shop.forget("plate", odd)
    shop.rename("plate", "tile")
    assert score(shop) == before
    shop.configure(reject_rate=0.2)
    assert score(shop) > before
    shop.teach("tile", plate(0), inspect=False)
    shop.forget("knob")
    assert "defect" not in shop.predict(plate(1)).to_dict() and not shop.snapshot.manifest.patches


def test_known_defects_are_kept_apart_from_the_good(shop, tmp_path):
    report = shop.teach("plate", [plate(seed, stained=True) for seed in range(60, 64)], defective=True).inspection
    assert (report.good, report.defective, report.defects_caught, report.suspects) == (8, 4, 100, [])
    assert report.good_rejected < 3 and shop.predict(plate(60, stained=True)).defect
    assert {path.parent.name for path in shop.write_photos(tmp_path / "out", "plate")} == {"plate", "plate (defective)"}
    with pytest.raises(EdgeCilError, match="not inspected"):
        shop.teach("bolt", plate(0), defective=True)


def test_sync_packs_and_rebuild_carry_an_inspected_class(shop, model, exported, tmp_path):
    shop.teach("plate", plate(60, stained=True), defective=True)
    before = score(shop)
    shop.sync(model)
    shop.pack(tmp_path / "plate.pack", ["plate"])
    with edge_cil.load(model, backend="onnxruntime") as synced:
        assert score(synced) == before
    with edge_cil.load(shutil.copytree(exported, tmp_path / "merged"), backend="onnxruntime") as merged:
        merged.merge(tmp_path / "plate.pack")
        assert score(merged) == before
    edge_cil.rebuild(shop.store.folder)
    assert score(shop) == pytest.approx(before, rel=0.25) and shop.predict(plate(50)).defect is False


def test_the_references_are_bounded_and_a_full_bank_still_takes_a_correction(shop, monkeypatch):
    monkeypatch.setattr(references, "MAX_GOOD", 6)
    monkeypatch.setattr(references, "SAMPLE", 3)
    assert shop.teach("plate", plate(50, stained=True)).inspection.references == 6
    assert shop.predict(plate(50, stained=True)).defect is False
    shop.forget("plate", plate(50, stained=True))  # a kept photo takes its place
    assert len(shop.refresh().manifest.patches) == 2 * 6 and score(shop) > 1


def test_a_damaged_reference_means_no_verdict_until_a_rebuild(shop):
    for digest in shop.snapshot.manifest.patches.values():
        next(shop.store.folder.rglob(f"{digest}.*")).write_bytes(b"damaged")
    with edge_cil.load(shop.store.folder, backend="onnxruntime") as damaged:
        assert damaged.predict(plate(0)).uninspected == "no_references"
        edge_cil.rebuild(shop.store.folder)
        assert score(damaged) > 1


def test_a_wide_picture_is_inspected_in_tiles(shop):
    wide = {"size": (1000, 150)}
    shop.teach("strip", [plate(seed, **wide) for seed in range(8)], inspect=True)
    good, bad = shop.predict(plate(9, **wide)), shop.predict(plate(9, stained=True, **wide))
    assert (good.defect, good.passes, bad.defect) == (False, 5, True) and overlap(bad.defects[0].box, STAIN)


def test_no_reuse_correction_or_smoothing_hides_a_defect_in_a_zone(shop, tmp_path):
    def frame(stained, light):
        image = Image.new("RGB", (320, 200))
        image.paste(plate(50, stained), (100, 20))
        return (np.asarray(image) * light).astype(np.uint8)

    frames = [frame(index in (5, 14), 1 if index < 8 else 0.4) for index in range(16)]
    stream = shop.stream(frames, zones={"tray": (100, 20, 200, 150)}, pictures=True)
    stream.sinks.append(AnnotatedVideo(tmp_path / "seen.mp4", 15))
    results = list(stream)
    alone = [shop.predict(one, roi=(100, 20, 200, 150)) for one in frames]
    assert [one.defect for one in results[:8]] == [index == 5 for index in range(8)] and results[14].defect is not False
    assert all(one.anomaly_score in (None, own.anomaly_score) for one, own in zip(results[:8], alone, strict=False))
    assert results[5].defects == alone[5].defects and results[5].heat_map()[105, 211] > 1
    with closing(av.open(str(tmp_path / "seen.mp4"))) as video:
        red, _, blue = [one.to_ndarray(format="rgb24") for one in video.decode(video=0)][5][105, 211]
    assert red > blue  # the stain is blue


def test_a_late_answer_never_passes(inspecting):
    with edge_cil.load(inspecting, backend="onnxruntime", budget_ms=0.01) as model:
        good, bad = model.predict(plate(50)), model.predict(plate(50, stained=True))
    assert (good.missed, good.defect, good.anomaly_score, good.uninspected) == (True, None, None, "budget")
    assert bad.defect


@pytest.mark.parametrize("mode", ["one", "many"])
def test_each_item_gets_a_verdict(shop, mode):
    frames = belt_frames([EMPTY, "knob", EMPTY, DAMAGED + "knob"])
    stream = shop.stream((one.picture for one in frames), items=mode, fps=15, adapt="off")
    good, bad = stream.items()
    assert (good.label, good.defect, bad.to_dict()["item"]["defect"]) == ("knob", False, True)
    assert overlap(bad.defects[0].box, bad.box)
    assert stream.totals.of().to_dict().items() >= {"good": 1, "defective": 1, "uninspected": 0}.items()


def test_a_lost_camera_and_the_part_that_it_cut_short_are_reported_as_uninspected(shop):
    def read(_):
        for index, frame in enumerate(islice(belt_frames([EMPTY, "knob"]), 33)):
            yield Frame("belt", index, index / 15, frame.picture)
        yield Event("camera_lost", "it is gone")

    events, sink = [], Sink()
    sink.on_event = events.append
    stream = shop.stream(Source("belt", "video", 15, read), line=(0.9, 0, 0.9, 1), adapt="off")
    stream.sinks.append(sink)
    assert not list(stream.items())
    part, camera = (one.message for one in events if one.kind == "uninspected")
    assert "knob" in part and "did not cross" in part and "camera" in camera


def test_the_commands_teach_draw_and_evaluate_mvtecs_layout(model, tmp_path):
    data = tmp_path / "plate"
    for folder, seeds in (("train/good", range(6)), ("test/Good", range(50, 53)), ("test/stain", range(53, 56))):
        (data / folder).mkdir(parents=True)
        for seed in seeds:
            plate(seed, "stain" in folder).save(data / folder / f"{seed}.png")
    (data / "ground_truth/stain").mkdir(parents=True)
    mask = Image.new("L", (200, 150))
    ImageDraw.Draw(mask).ellipse(STAIN, 255)
    mask.save(data / "ground_truth/stain/53_mask.png")
    engine = "--backend", "onnxruntime"
    assert "Expect about 3% of good parts" in command(
        "teach", model, "plate", data / "train/good", "--inspect", *engine
    )
    report = json.loads(command("eval", model, data, "--json", *engine))["inspection"]
    assert (report["auroc"], report["good_rejected"], report["defects_caught"]) == (100, 0, 100)
    assert report["pixel_auroc"] > 95 and "pixel AUROC" in command("eval", model, data / "test", *engine)
    assert "DEFECT" in command("predict", model, data / "test/stain/53.png", "--save", tmp_path / "out", *engine)
    drawn = Image.open(tmp_path / "out/53.png")
    red, _, blue = drawn.getpixel((111 * drawn.width // 200, 85 * drawn.width // 200))
    assert red > blue
    (data / "ground_truth/stain/54_mask.png").touch()
    with edge_cil.load(model, backend="onnxruntime") as loaded:
        report = edge_cil.evaluate(loaded, data)
    assert (report["images"], report["unreadable"]) == (5, [str(data / "test/stain/54.png")])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_photo_blank_photos_and_odd_sizes_give_finite_scores(shop):
    report = shop.teach("sheet", np.full((40, 40, 3), 200, np.uint8), inspect=True)
    assert report.more_photos_would_help and "wide margin" in report.advice
    shop.teach("sheet", [np.full((40, 40, 3), grey, np.uint8) for grey in (201, 202)])
    for shape in ((1, 1), (2, 900), (40, 40)):
        for grey in (0, 200):
            result = shop.predict(np.full((*shape, 3), grey, np.uint8))
            assert np.isfinite(result.anomaly_score) and np.isfinite(result.heat_map()).all()
            assert result.defect == bool(result.defects)


@pytest.mark.workstation
def test_a_rebuild_on_another_input_size_still_inspects(trained, backbone, tmp_path):
    with edge_cil.load(shutil.copytree(trained, tmp_path / "model")) as model:
        model.teach("plate", [plate(seed) for seed in range(6)], inspect=True)
        edge_cil.rebuild(tmp_path / "model", backbone, size=128)
        assert model.refresh().preprocessing.size == 128 and score(model) > 1 > score(model, plate(50))
