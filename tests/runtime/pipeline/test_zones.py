import shutil
import threading
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import edge_cil
from edge_cil import EdgeCilError, Zone
from edge_cil_runtime.model.origins import View, foreign_classes
from edge_cil_runtime.pipeline.states import UNKNOWN_DWELL, Dwell, relit
from edge_cil_runtime.pipeline.turns import Turns
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.snapshot import Sample
from edge_cil_runtime.zones import MAX_ZONES
from tests.rig import played, until

HALVES = {"left": (0, 0, 0.5, 1), "right": (480, 0, 480, 360)}


class Events(Sink, list):
    def on_event(self, event):
        self.append(event.to_dict())


def side_by_side(photos, *parts):
    return np.hstack([Image.open(photos / f"test/{part}/000.jpg") for part in parts])


def test_each_zone_has_its_own_record_and_reuses_its_own_answer(real, photos):
    clip = [side_by_side(photos, "gear", right) for right in ("fuse", "fuse", "bolt")]
    with edge_cil.load(real) as model:
        stream = model.stream(played(clip), zones=HALVES)
        stream.sinks.append(events := Events())
        records = [result.to_dict() for result in stream]
    assert [(one["frame"], one["zone"], one["label"], bool(one["passes"])) for one in records] == [
        *[(0, "left", "gear", True), (0, "right", "fuse", True)],
        *[(1, "left", "gear", False), (1, "right", "fuse", False)],
        *[(2, "left", "gear", False), (2, "right", "bolt", True)],
    ]
    assert (stream.counts["answered"], stream.counts["reused"]) == (3, 1)
    states = [(one["zone"], one["state"]["previous"], one["state"]["label"]) for one in events if "state" in one]
    assert states == [("left", None, "gear"), ("right", None, "fuse"), ("right", "fuse", "bolt")]
    assert not any("label" in one for one in events)


def test_a_zone_can_have_its_own_model_and_photos_have_zones_too(tmp_path, real, exported, photos):
    Image.fromarray(side_by_side(photos, "gear", "fuse")).save(tmp_path / "both.png")
    with edge_cil.load(real) as model, edge_cil.load(exported) as other:
        left, right = model.stream(tmp_path, zones={**HALVES, "right": Zone(HALVES["right"], other)})
        assert left.label == "gear" and left.answer.names is model.classifier.names
        assert right.top == other.predict(photos / "test/fuse/000.jpg").top


def test_classes_from_another_region_give_one_hint(tmp_path, real, photos):
    with edge_cil.load(shutil.copytree(real, tmp_path / "model")) as model:
        for name in model.classifier.names:
            model.forget(name)
        model.teach("gear", photos / "first/gear", roi=(0.25, 0.1, 0.5, 0.8))
        stream = model.stream(played([side_by_side(photos, "key")] * 2), zones={"corner": (0, 0, 0.2, 0.2)})
        stream.sinks.append(events := Events())
        assert [result.label for result in stream] == [None, None]
    [hint] = (event for event in events if event["event"] == "other_region")
    assert hint["zone"] == "corner" and "--roi 0.25,0.1,0.5,0.8" in hint["message"]


def test_a_zone_answers_with_another_zones_class_only_if_they_share_one(tmp_path, real, photos):
    def labels(*parts):
        stream = model.stream(played([side_by_side(photos, *parts)]), zones=HALVES, adapt="off")
        stream.sinks.append(events)
        return [result.label for result in stream]

    events = Events()
    with edge_cil.load(shutil.copytree(real, tmp_path / "model")) as model:
        for name in model.classifier.names:
            model.forget(name)
        for part, zone in {"gear": "left", "bolt": "left", "fuse": "right", "key": "right"}.items():
            model.teach(part, [side_by_side(photos, part, part)], roi=HALVES[zone])
        assert labels("gear", "fuse") == ["gear", "fuse"]
        assert labels("fuse", "gear") == [None, None]
        hints = {one["zone"]: one["message"] for one in events if one["event"] == "other_region"}
        assert "'bolt', 'gear' were taught only in other zones" in hints["right"]
        assert hints["right"].endswith("--roi 0.5,0,0.5,1")

        model.teach("fuse", photos / "test/fuse/001.jpg")  # a photo with no region
        assert labels("fuse", "gear")[0] == "fuse"
        model.undo()
        model.teach("bolt", [np.hstack([Image.open(photos / "test/bolt/001.jpg")] * 2)], roi=HALVES["right"])
        assert labels("fuse", "gear") == ["fuse", "gear"]


def test_an_excluded_class_yields_to_the_next_best(exported, photos):
    with edge_cil.load(exported) as model:
        snapshot, top_k = model.snapshot, len(model.classifier.names)
        sample = snapshot.sample(photos / "test/gear/000.jpg")
        [free] = snapshot.answer([sample], top_k)
        best = free.probabilities.argmax()
        [limited] = snapshot.answer([replace(sample, excluded=[best])], top_k)
    assert limited.probabilities[best] == 0 and limited.probabilities.sum() == pytest.approx(1)
    assert limited.familiarity <= free.familiarity


@pytest.mark.parametrize(
    ("taught", "expected"),
    [
        ({"open": "a", "closed": "a", "out": "c", "away": "c", "trained": "-"}, ["away out", "", "closed open"]),
        ({"open": "a", "closed": "ab", "out": "c", "away": "c"}, ["away out", "away out", "closed open"]),
        ({"open": "a", "closed": "ab", "ajar": "b"}, ["", "", ""]),
        ({"open": "a", "ajar": "a", "shut": "c", "locked": "bc", "closed": "ab", "wide": "c"}, ["", "", ""]),
        ({"open": "a", "closed": "b"}, ["", "", ""]),
        ({"open": "a", "closed": "b", "ajar": "b"}, ["", "", ""]),
        ({"apple": "a-", "pear": "a-", "kiwi": "b", "lime": "b"}, ["", "", ""]),
        ({"open": "a", "closed": "a", "cat": "ax", "out": "c", "away": "c"}, ["away out", "", "closed open"]),
    ],
)
def test_only_another_zones_own_states_are_foreign(taught, expected):
    """a, b and c are the zones, x is another region, and - is a photo with none."""
    places = {name: View(region=(number / 4, 0, 0.25, 1)) for number, name in enumerate("abcx")}
    origins = {name: [places.get(one) for one in where] for name, where in taught.items()}
    zones = [View(region=places[name].region, zone=name) for name in "abc"]
    assert [" ".join(sorted(foreign_classes(origins, zones, own))) for own in zones] == expected


def test_a_state_outlasts_a_passing_thing_and_dim_light(real, photos):
    gear, key, fuse = (side_by_side(photos, part) for part in ("gear", "key", "fuse"))
    clip = [gear] * 2 + [key] * 3 + [fuse, gear] + [(0.2 * fuse).astype(np.uint8)] * 4
    with edge_cil.load(real) as model:
        results = list(model.stream(played(clip, fps=2), dwell=1))
        [uncorrected] = model.stream(played(clip[-1:]), dwell=1, adapt="off")
    assert [result.label for result in results] == ["gear"] * 9 + ["fuse"] * 2
    assert results[-1].corrected and results[-1].familiarity > uncorrected.familiarity + 0.2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(1, 15))), st.integers(0, 4))
def test_a_dwell_shows_what_lasts_and_nothing_that_has_not(runs, seconds):
    seen, dwell = ["a", *(label for label, length in runs for _ in range(length))], Dwell(seconds)
    shown = [dwell.smooth(SimpleNamespace(label=label), time).label for time, label in enumerate(seen)]
    for time in range(1, len(seen)):
        needed = int(UNKNOWN_DWELL) if seen[time] is None else seconds
        if time >= needed and len(set(seen[time - needed : time + 1])) == 1:
            assert shown[time] == seen[time]
        if shown[time] != shown[time - 1]:
            last_held = max(earlier for earlier in range(time) if seen[earlier] == shown[time - 1])
            assert shown[time] == seen[time] and seen[last_held:time].count(seen[time]) >= needed


def test_turns_go_round_even_when_one_camera_never_pauses():
    turns, order = Turns(), []

    def camera(name):
        for _ in range(5):
            with turns.taken():
                order.append(name)
                until(lambda: len(turns._line) >= min(3, 16 - len(order)))

    threads = [threading.Thread(target=camera, args=[name]) for name in "abc"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert order == order[:3] * 5 and len(list(groupby(order))) == 15


def test_a_wrong_zone_is_named(exported):
    clip = played([np.zeros((48, 64, 3), np.uint8)])
    with edge_cil.load(exported) as model:
        for words, options in {
            "zone door: .*inside the frame: 60,0,10,10 in 64x48": {"zones": {"door": (60, 0, 10, 10)}},
            "zone door: .*0.6,0,0.6,1": {"zones": {"door": (0.6, 0, 0.6, 1)}},
            "zone door: roi must be four numbers": {"zones": {"door": (0, 0, float("nan"), 1)}},
            "two zones are named 'Tür'": {"zones": {"tür": (0, 0, 1, 1), "Tu\u0308r": (0, 0, 1, 1)}},
            "printable": {"zones": {"a\nb": (0, 0, 1, 1)}},
            f"at most {MAX_ZONES} zones": {"zones": {str(number): (0, 0, 1, 1) for number in range(MAX_ZONES + 1)}},
            "either roi or zones": {"zones": HALVES, "roi": (0, 0, 1, 1)},
            "must come from edge_cil.load": {"zones": {"door": Zone((0, 0, 1, 1), "shop")}},
            "two different ends": {"line": (0.5, 0, 0.5, 0)},
            "needs items to be many": {"line": (0.5, 0, 0.5, 1), "items": "one"},
            "a zone of its own": {"items": "many", "dwell": 1},
            "the line 90,0,90,40 lies outside": {"line": (90, 0, 90, 40)},
        }.items():
            with pytest.raises(EdgeCilError, match=words):
                list(model.stream(clip, **options))


@pytest.mark.parametrize(
    ("level", "best", "expected"), [(40, "on", None), (160, "off", None), (20, "off", 38), (110, "on", 159)]
)
def test_a_lamp_is_never_relit_into_its_other_state(level, best, expected):
    looks = SimpleNamespace(means=np.log([[40] * 3, [160] * 3]))
    answer = SimpleNamespace(probabilities=np.array([best == "off", best == "on"]), passes=1)
    second = relit(Sample(np.full((8, 8, 3), level, np.uint8)), answer, looks)
    assert (second and second.pixels.max()) == expected
