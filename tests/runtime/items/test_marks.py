"""A belt's own seams and streaks are no items, but long things are."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from edge_cil_runtime.items.line import Line
from edge_cil_runtime.items.many import ManyItems
from tests.runtime.items.scenes import HEIGHT, WIDTH, belt, by_colour, texture

DARK = (25, 25, 25)
AHEAD = 3 * WIDTH + 60  # this column of the belt comes into view after 100 px
FPS, TRAVELS = 5, range(0, 420, 12)


def spindle(ground, length=60):
    along = np.linspace(-1, 1, 41)
    half = np.c_[AHEAD + length * along, 4 * (1 - along**2)]
    cv2.fillPoly(ground, [(16 * (np.r_[half, half[::-1] * (1, -1)] + (0, 35))).astype(int)], DARK, cv2.LINE_AA, 4)


def seam(ground):
    ground[:, AHEAD : AHEAD + 6] = DARK


def knows_no_grey(crops):
    return [replace(one, familiarity=one.familiarity * (one.label != "empty")) for one in by_colour(crops)]


def counted(paint, colours=(), line=None, classify=knows_no_grey, rails=False, travels=TRAVELS):
    ground, counter, steps = texture(roughness=3), ManyItems(line), []
    paint(ground)
    for index, frame in enumerate(belt(colours, travels, ground=ground, first=-80)):
        if rails:
            frame[:12] = frame[-12:] = 200
        steps.append(counter.update(frame, index / FPS, classify))
    items = [item for step in [*steps, counter.finish(classify)] for item in step.items]
    return items, {one.id for step in steps for one in step.objects}


@pytest.mark.parametrize("line", [None, Line(WIDTH / 2, 0, WIDTH / 2, HEIGHT)])
@pytest.mark.parametrize(("paint", "rails"), [(spindle, False), (seam, False), (seam, True)])
def test_a_mark_is_neither_counted_nor_shown(paint, rails, line):
    assert counted(paint, line=line, rails=rails) == ([], set())


def test_a_streak_does_not_join_the_things_that_lie_on_it():
    items, _ = counted(lambda ground: spindle(ground, 90), ["red", "blue", "red"])
    assert [item.label for item in items] == ["red", "blue", "red"]
    assert all(item.crop.shape[1] <= 34 for item in items)


@pytest.mark.parametrize(
    ("start", "end"),
    [((0, 20), (0, 100)), ((-40, 60), (40, 60)), ((-30, 30), (30, 90)), ((-130, 60), (80, 60))],
    ids=["across", "along", "aslant", "longer than the zone"],
)
def test_an_unknown_grey_rod_is_one_item(start, end):
    def rod(ground):
        cv2.line(ground, (AHEAD + start[0], start[1]), (AHEAD + end[0], end[1]), DARK, 5, cv2.LINE_AA)

    items, _ = counted(rod, travels=range(0, 450, 12))
    assert [item.label for item in items] == [None]


def test_a_known_thing_counts_though_it_has_the_shape_of_a_mark():
    def knows_all(crops):
        return [replace(one, familiarity=1.0) for one in by_colour(crops)]

    assert len(counted(spindle, classify=knows_all)[0]) == 1
