"""A lost camera or a restart must not count again what is still in view."""

from collections import Counter

import pytest

from edge_cil_runtime.items.many import ManyItems
from edge_cil_runtime.items.one import OneItem
from tests.runtime.items.scenes import belt, drawn, labels, texture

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
