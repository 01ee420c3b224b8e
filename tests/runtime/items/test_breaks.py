"""A lost camera or a restart must not count again what is still in view."""

from collections import Counter

import numpy as np
import pytest

from edge_cil.demo.belt import crowded_belt
from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.line import Line
from edge_cil_runtime.items.many import ManyItems
from edge_cil_runtime.items.one import OneItem
from tests.runtime.items.scenes import belt, by_colour, drawn, labels, texture

FPS, STEP = 5, 8
GROUND = texture(roughness=5)


def counted_in_parts(kind, parts, seconds, empty=None):
    """Each part is seen by a new counter, after a break of this many seconds."""
    counted, found = (), []
    for frames in parts:
        counter = kind()
        counter.resume(counted, seconds)
        found += labels(counter, frames, FPS, empty)
        counted = counter.counted
    return found


@pytest.mark.parametrize("colours", [["red"] * 6, ["red", "blue", "blue"] * 2])
@pytest.mark.parametrize("lost_at", [104, 136, 192])
@pytest.mark.parametrize(("moved", "resting"), [(64, 0), (0, 30), (40, 10)], ids=["runs on", "stops", "stops later"])
def test_things_on_a_belt_count_once_across_a_break(colours, lost_at, moved, resting):
    before, after = range(0, lost_at + 1, STEP), [lost_at + moved] * resting + [*range(lost_at + moved, 420, STEP)]
    parts = [belt(colours, travels, ground=GROUND) for travels in (before, after)]
    assert Counter(counted_in_parts(ManyItems, parts, 64 / STEP / FPS)) == Counter(colours)


def test_a_belt_may_stand_through_several_restarts():
    parts = [belt(["red", "blue"], one, ground=GROUND) for one in (range(0, 121, 8), [120] * 5, range(120, 300, 8))]
    assert counted_in_parts(ManyItems, parts, 60) == ["red", "blue"]


@pytest.mark.parametrize(("after", "expected"), [("red", ["red", "red"]), ("blue", ["red", "blue", "red"])])
def test_a_thing_that_stays_on_a_scale_counts_once(after, expected):
    empty, red, other = ([drawn(GROUND, [(80, 60, 40, one)] if one else [])] * 5 for one in (None, "red", after))
    assert counted_in_parts(OneItem, [empty + red, other, other + empty + red], 10, "empty") == expected


MIXED = ["red", "blue", "blue"] * 3


def at_times(counter, frames, times):
    """Return the items, and the gaps that were reported."""
    steps = [counter.update(frame, time, by_colour) for frame, time in zip(frames, times, strict=True)]
    steps.append(counter.finish(by_colour))
    return [item for step in steps for item in step.items], [step.gap for step in steps if step.gap]


def belt_at(times, speed, line=None):
    return at_times(ManyItems(line), belt(MIXED, speed * times, ground=GROUND), times)


def test_things_count_once_across_a_stall():
    times = np.r_[0:9.5:0.25, 14.5:26:0.25]
    items, gaps = belt_at(times, 20)
    assert Counter(item.label for item in items) == Counter(MIXED) and gaps == [5.25]
    crossings, _ = belt_at(times, 20, Line(80, 0, 80, 120))
    assert [item.direction for item in crossings] == ["right"] * 6  # three crossed unseen


def test_things_count_once_when_every_frame_is_seconds_late():
    times = np.cumsum([0] + [0.25] * 8 + [1.6, 2.0, 2.4] * 4)
    items, gaps = belt_at(times, 20, Line(80, 0, 80, 120))
    assert [item.label for item in items] == MIXED and gaps


@pytest.mark.parametrize("kind", [OneItem, ManyItems])
def test_a_stall_is_reported_though_nothing_was_in_view(kind):
    assert at_times(kind(), [drawn(GROUND)] * 4, [0, 0.25, 13.25, 13.5]) == ([], [13])


@pytest.mark.parametrize(("speed", "least"), [(60, 9), (90, 3)])
def test_rare_frames_of_a_fast_belt_get_one_warning_and_no_backward_crossing(speed, least):
    items, gaps = belt_at(np.arange(0, 540 / speed, 0.77), speed, Line(80, 0, 80, 120))
    assert {item.direction for item in items} == {"right"} and least <= len(items) <= 9 and len(gaps) == 1


def row_of_look_alikes(step, fps, line=None, spacing=35):
    """Eight red things in one lane. Return the items, and the gaps that were reported."""
    travels = np.arange(0, 220 + 8 * spacing, step)
    frames = (drawn(GROUND, [(one - 20 - spacing * n, 60, 10, "red") for n in range(8)]) for one in travels)
    return at_times(ManyItems(line), frames, travels / step / fps)


@pytest.mark.parametrize("line", [None, Line(80, 0, 80, 120)])
@pytest.mark.parametrize(("step", "fps", "spacing"), [(25, 1.3, 35), (50, 1.3, 70), (25, 3, 35)])
def test_look_alikes_that_get_over_halfway_to_each_other_are_counted_with_a_warning(step, fps, spacing, line):
    items, gaps = row_of_look_alikes(step, fps, line, spacing)
    assert [item.direction for item in items] == ["right" if line else None] * 8 and len(gaps) == 1


@pytest.mark.parametrize(("step", "warnings"), [(14, 0), (95, 1)])
def test_a_warning_depends_on_the_step_and_not_on_the_frame_rate(step, warnings):
    assert len(row_of_look_alikes(step, 3, spacing=4 * step)[1]) == warnings


def test_an_empty_belt_gives_no_more_warnings():
    travels = np.arange(0, 500, 25)
    frames = [drawn(GROUND, [(one - 20 - 35 * n, 60, 10, "red") for n in range(8)]) for one in travels]
    frames += [drawn(GROUND)] * 220  # over a minute
    items, gaps = at_times(ManyItems(), frames, np.arange(len(frames)) / 3)
    assert (len(items), len(gaps)) == (8, 1)


@pytest.mark.parametrize(("start", "fps"), [(23, 5), (40, 5), (41, 5), (50, 2)])
def test_a_start_with_a_part_against_the_rail_adds_no_item(start, fps):
    frames = [frame.picture for frame in crowded_belt(["gear", "nut", "bracket", "gear", "fuse", "washer"])]
    assert len(labels(ManyItems(), frames[start:], fps)) == 6


def test_one_early_crossing_backwards_does_not_hide_the_traffic():
    places = [[(100, 30)], [(85, 30)], [(60, 30)], [(10, 30)], []]
    places += [[(x, 90), (x - 40, 60)] for x in (15, 60, 105, 150, 195, 240)] * 4
    counter, items = ManyItems(Line(80, 0, 80, 120)), []
    for index, centres in enumerate(places):
        found = [FoundObject((x - 10, y - 10, x + 10, y + 10), None, 1.0) for x, y in centres if 0 < x < 160]
        items += counter.update(GROUND[:, :160], 0.77 * index, by_colour, None, found).items
    assert [item.direction for item in items] == ["left"] + ["right"] * 7  # the eighth only drew level


@pytest.mark.parametrize("kind", [OneItem, ManyItems])
def test_a_still_scene_may_have_rare_frames(kind):
    frames = [drawn(GROUND, [(80, 60, 20, "red")] * there) for there in (0, 0, 1, 1, 1, 1, 0, 0, 0, 0)]
    items, gaps = at_times(kind(), frames, range(0, 50, 5))
    assert [item.label for item in items] == ["red"] and not gaps
