from dataclasses import replace

import cv2
import numpy as np
import pytest

from edge_cil_runtime.items.item import View
from edge_cil_runtime.items.one import OneItem
from edge_cil_runtime.items.views import Views, pool, with_surroundings
from tests.runtime.items.scenes import COLOURS, FOREIGN, by_colour, drawn, items, labels, steps, texture

GROUND = texture()
EMPTY = drawn(GROUND)


def visit(colour, fps, radius=30, others=()):
    """A thing slides in for a third of a second, rests for one, and is gone for two thirds."""
    slide = [drawn(GROUND, [(x, 60, radius, colour)]) for x in np.linspace(0, 80, fps // 3, endpoint=False)]
    return slide + [drawn(GROUND, [(80, 60, radius, colour)])] * fps + [drawn(GROUND, others)] * (2 * fps // 3)


@pytest.mark.parametrize("fps, empty", [(3, None), (3, "empty"), (30, "empty")])
def test_each_thing_is_one_item_as_soon_as_it_rests(fps, empty):
    frames = [EMPTY] + [frame for colour in ("red", "red", FOREIGN) for frame in visit(colour, fps)]
    counted = items(OneItem(), frames, fps, empty)
    assert [(item.id, item.label) for item in counted] == [(1, "red"), (2, "red"), (3, None)]
    assert all(item.ended - item.started < 0.7 for item in counted)


def test_changes_of_exposure_are_no_items():
    frames = [drawn(GROUND, light=light) for light in (1, 1, 0.35, 0.35, 0.35, 1.6, 1.6, 1)] + visit("blue", 3)
    assert labels(OneItem(), frames, 3) == ["blue"]


def test_a_hard_shadow_on_a_patterned_pan_is_no_item():
    light = cv2.circle(np.ones(EMPTY.shape), (60, 60), 22, (0.55,) * 3, cv2.FILLED)
    assert labels(OneItem(), [EMPTY, *[drawn(GROUND, light=light)] * 4, EMPTY, *visit("blue", 3)], 3) == ["blue"]


def test_a_thing_that_fills_the_zone_is_an_item():
    assert labels(OneItem(), [EMPTY, *visit("red", 3, 200), *visit("blue", 3, 200)], 3) == ["red", "blue"]


def test_a_hand_that_comes_back_makes_no_second_item():
    resting = drawn(GROUND, [(80, 60, 25, "red")])
    reaching = cv2.line(resting.copy(), (80, 60), (200, 90), (205, 150, 120), 30)
    frames = [EMPTY, reaching, *[resting] * 3, *[reaching] * 6, resting, EMPTY, EMPTY]
    assert labels(OneItem(), frames, 3) == ["red"]


@pytest.mark.parametrize("empty", [None, "empty"])
def test_a_swap_with_no_empty_scene_is_a_new_item_but_each_class_counts_once(empty):
    frames = [drawn(GROUND, [(80, 60, 30, one)]) for one in ("red", "blue", FOREIGN, "red") for _ in range(4)]
    assert labels(OneItem(), [EMPTY, *frames], 3, empty) == ["red", "blue"]


def test_a_leaf_that_stays_behind_does_not_hide_the_next_thing():
    leaf = [(20, 20, 7, FOREIGN)]
    after = [drawn(GROUND, [*leaf, (80, 60, 30, "blue")])] * 3
    assert labels(OneItem(), [EMPTY, *visit("red", 3, others=leaf), *after], 3) == ["red", "blue"]


@pytest.mark.parametrize("empty, expected", [("empty", ["red", "blue"]), (None, ["blue"])])
def test_a_thing_at_the_start_needs_an_empty_class_to_count(empty, expected):
    assert labels(OneItem(), [*visit("red", 3, 40)[1:], EMPTY, *visit("blue", 3)], 3, empty) == expected


def test_things_that_never_rest_count_at_a_gate():
    passing = [(x, 60, 20, "red") for x in range(-120, 200, 25)]
    frames = [drawn(GROUND, [thing], 25 * index) for index, thing in enumerate(passing * 2)]
    assert labels(OneItem(), frames, 5) == ["red", "red"]


def test_one_bad_frame_is_dropped():
    results = steps(OneItem(), [EMPTY] * 4 + [drawn(GROUND, [(80, 60, 30, FOREIGN)])] + [EMPTY] * 6, 15)
    assert [(one.items, one.dropped[0].reason) for one in results if one.dropped or one.items] == [([], "brief")]


def test_pooling_outvotes_one_wrong_view_and_never_mixes_revisions():
    [answer] = by_colour([EMPTY])
    votes = [
        replace(answer, probabilities=np.array(one)) for one in ([0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.6, 0.3, 0.1])
    ]
    assert pool(votes).label == "red" and pool(votes).probabilities.sum() == pytest.approx(1)
    views = Views(1, 0)
    for one in (votes[0], replace(answer, names=["only"], probabilities=np.ones(1), revision=2)):
        views.add(View(EMPTY, (0, 0, 9, 9), 0, True, one))
    assert views.answer.label == "only"


def test_the_wide_framing_hides_the_neighbours():
    picture = drawn(GROUND, [(60, 60, 20, FOREIGN), (101, 60, 20, "red")])
    wide, _ = with_surroundings(picture, (40, 40, 81, 81), [(81, 40, 122, 81)])
    assert wide.shape == (66, 66, 3) and not (wide == COLOURS["red"]).all(-1).any()
    assert (wide == FOREIGN).all(-1).sum() == (picture == FOREIGN).all(-1).sum()
