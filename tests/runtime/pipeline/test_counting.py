import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil import EdgeCilError, Zone
from edge_cil.demo.belt import EMPTY, FRAMES_PER_PART, belt_frames
from edge_cil.predicting import describe
from edge_cil_runtime.events import Event
from edge_cil_runtime.images import open_image
from edge_cil_runtime.running import outputs_attached
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.sinks import webhook
from edge_cil_runtime.sinks.base import Sink
from tests.conftest import json_lines
from tests.rig import WebhookReceiver, crowded_pictures, played
from tests.scenes import scene
from tests.videos import read_all

PARTS, COUNTS = ["gear", "fuse", None, "gear"], {"fuse": 1, "gear": 2}


def run(stream, **outputs):
    settings = OutputSettings(**outputs)
    with outputs_attached({stream: settings}, settings, print_labels=False):
        return list(stream)


def test_items_and_totals_reach_every_output(tmp_path, real, monkeypatch):
    monkeypatch.setattr(webhook, "FIRST_RETRY", 0.01)
    files = {"jsonl": tmp_path / "out.jsonl", "save_items": tmp_path / "items", "save_video": tmp_path / "out.avi"}
    with edge_cil.load(real) as model, WebhookReceiver([503, None, 204, 429]) as receiver:
        stream = model.stream(played(crowded_pictures(), 7.5), line=(0.5, 0, 0.5, 1))
        run(stream, webhook=receiver.url, save_uncertain=tmp_path / "doubts", **files)
    records = json_lines(files["jsonl"].read_text())
    *items, totals = findings = [one for one in records if one.get("event") in ("item", "totals")]
    assert [(one["item"]["label"], one["direction"]) for one in items] == [(part, "right") for part in PARTS]
    assert all(len(one["item"]["top"]) == 3 and one["started"] < one["ended"] and "label" not in one for one in items)
    assert (totals["counts"], totals["unknown"], totals["directions"]["right"]["counts"]) == (COUNTS, 1, COUNTS)
    assert {found["id"] for one in records for found in one.get("objects", ())} == {one["id"] for one in items}
    assert receiver.records() == [findings[0]] * 3 + [findings[1], *findings[1:]]
    assert all(headers["Idempotency-Key"] == record["event_id"] for _, headers, record in receiver.requests)
    for one in items:
        [path] = files["save_items"].glob(f"{one['item']['label'] or 'unknown'}/*-{one['event_id']}.jpg")
        assert 30 < min(Image.open(path).size) < 250
    assert [path.name.split("-", 2)[2] for path in (tmp_path / "doubts").iterdir()] == ["item3-unknown.jpg"]
    assert abs(read_all(files["save_video"])[0][0].picture[200, 240].astype(int) - (56, 189, 248)).max() < 70


def test_zones_count_apart_in_the_frames_pixels_and_a_stop_loses_no_item(real):
    lanes = {"top": Zone((0, 0.06, 1, 0.44), items="many"), "bottom": Zone((0, 180, 480, 158), items="many")}
    with edge_cil.load(real) as model:
        stream, items = model.stream(played(crowded_pictures(), 7.5), zones=lanes, adapt="off"), []
        for item in stream.items():
            items.append(item)
            stream.stop()
    assert sorted((item.id, item.label) for item in items) == list(enumerate(PARTS, 1))
    assert all((item.box[1] >= 180) == (item.zone == "bottom") for item in items)
    assert stream.totals.of("bottom").counts == {"fuse": 1, "gear": 1} and stream.totals.of("top").unknown == 1


def test_two_like_things_on_a_scale_are_two_items_and_a_lost_camera_adds_none(real):
    empty = next(belt_frames([EMPTY])).picture
    shown = [frame.picture for frame in belt_frames(["gear", "gear", "fuse"])][12::FRAMES_PER_PART]
    source = played([picture for part in shown for picture in [empty] * 4 + [part] * 4], fps=3)
    frames = [*source.read(None), Event("camera_lost", "")]
    source = replace(source, read=lambda _: iter(frames))
    with edge_cil.load(real) as model:
        assert [item.label for item in model.stream(source, items="one").items()] == ["gear", "gear", "fuse"]


def test_what_stays_in_view_through_a_lost_camera_and_a_restart_counts_once(tmp_path, real):
    def watch(*parts):
        frames = [item for part in parts for item in (*played(part, 7.5).read(None), Event("camera_lost", ""))]
        stream = model.stream(
            replace(played([], kind="camera"), read=lambda _: iter(frames)), items="many", adapt="off"
        )
        stream.live = False  # so that no frame is dropped
        run(stream, totals=tmp_path / "totals.json")
        return stream.totals.of()

    pictures = crowded_pictures()
    with edge_cil.load(real) as model:
        before = watch(pictures[:20], pictures[19:20] * 5 + pictures[20:24])
        after = watch(pictures[23:24] * 5 + pictures[24:])
    assert before.counts and (after.counts, after.unknown) == (COUNTS, 1)


def test_a_taught_detector_finds_a_photos_objects_and_counts_a_videos(tmp_path, model, caplog):
    picture = np.asarray(open_image(scene(3).image))
    Image.fromarray(picture).save(tmp_path / "tray.png")
    with edge_cil.load(model) as loaded:
        loaded.teach_boxes([scene(0), scene(1), scene(2)])
        expected = loaded.predict(picture).objects
        [photo] = loaded.stream(tmp_path / "tray.png")
        [frame] = loaded.stream(played([picture]), adapt="off")
        assert frame.objects is None and frame.top, "most classes have no boxes, so frames are still labelled"
        assert describe(replace(photo, label="gear"), loaded.snapshot.labels_without_boxes).count("\n") == len(expected)
        stream = loaded.stream(played([picture] * 4), items="many", adapt="off")
        *_, last = results = list(stream)
        assert "may miss" in caplog.text and "gear" in caplog.text
        for name in loaded.snapshot.labels_without_boxes[1:]:
            loaded.forget(name)
        assert [one.totals is not None for one in loaded.stream(played([picture]), adapt="off")] == [True]
    assert photo.objects == expected and sorted(one.box for one in last.objects) == sorted(one.box for one in expected)
    assert results[0].passes > len(expected) > 1 and last.passes == 0 and all(one.id for one in last.objects)
    assert stream.totals.of().counts == Counter(one.label for one in expected if one.label)


def test_under_a_budget_a_detector_classifies_no_object_in_every_frame(model, caplog):
    picture = np.asarray(open_image(scene(3).image))
    with edge_cil.load(model) as loaded:
        loaded.teach_boxes([scene(0), scene(1), scene(2)])
        boxes = sorted(one.box for one in loaded.predict(picture).objects)
    with edge_cil.load(model, budget_ms=0.001) as loaded:
        results = list(loaded.stream(played([picture] * 4, fps=1), items="many", adapt="off", reuse=False))
        tiles = loaded.snapshot.passes_to_find(())
    assert f"the detector's {tiles} passes take" in caplog.text
    assert results[0].passes == tiles and sorted(one.box for one in results[-1].objects) == boxes
    assert all(one.answer for one in results[-1].objects)


def test_supervision_takes_a_frames_objects(real):
    supervision = pytest.importorskip("supervision")
    with edge_cil.load(real) as model:
        results = list(model.stream(played(crowded_pictures()[:24], 7.5), items="many", pictures=True))
    found, picture = results[-1].to_supervision(), results[-1].picture()
    assert dict(zip(found.tracker_id, found["class_name"], strict=True)).items() >= {2: "fuse", 3: "unknown"}.items()
    assert (supervision.BoxAnnotator().annotate(picture.copy(), found) != picture).any()
    assert len(results[0].to_supervision()) == 0


def test_totals_survive_a_restart_until_they_are_reset(tmp_path, exported):
    def total(**outputs):
        stream = model.stream(played(crowded_pictures()[:22], 7.5), items="many", adapt="off")
        run(stream, totals=path, **outputs)
        return sum(stream.totals.of().counts.values()) + stream.totals.of().unknown

    path = tmp_path / "totals.json"
    with edge_cil.load(exported) as model:
        once = total()
        assert once >= 3 and (total(), total(reset_totals=True)) == (2 * once, once)
        path.write_text(json.dumps({"": {"counts": 5}}))
        with pytest.raises(EdgeCilError, match=r"totals\.json is damaged"):
            total()
        with pytest.raises(EdgeCilError, match="--totals needs --items"):
            run(model.stream(played([])), totals=path)


def test_counting_separate_photos_warns_and_a_zone_in_two_units_is_refused(tmp_path, model, caplog):
    Image.fromarray(next(belt_frames([EMPTY])).picture).save(tmp_path / "belt.png")
    with edge_cil.load(model) as loaded:
        stream = loaded.stream(tmp_path / "belt.png", items="many")
        assert not list(stream.items()) and "consecutive frames" in caplog.text
        assert str(stream.counts["reused"]) == "1"
        with pytest.raises(EdgeCilError, match=r"zone door: .*mixes pixels and fractions"):
            list(loaded.stream(tmp_path / "belt.png", zones={"door": (100, 0, 0.5, 1)}))


def test_a_stall_sends_an_event(real):
    source = played([next(belt_frames([EMPTY])).picture] * 3, fps=4)
    frames = [replace(frame, time=time) for frame, time in zip(source.read(None), (0, 0.25, 13.25), strict=True)]
    with edge_cil.load(real) as model:
        stream, events = model.stream(replace(source, read=lambda _: iter(frames)), items="many"), []
        stream.sinks.append(sink := Sink())
        sink.on_event = events.append
        list(stream)
    assert [event.message[:6] for event in events if event.kind == "frame_gap"] == ["13.0 s"]
