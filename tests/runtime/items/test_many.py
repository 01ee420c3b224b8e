import gc
import sys
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.item import MAX_OBJECTS
from edge_cil_runtime.items.line import Crossings, Line
from edge_cil_runtime.items.many import ManyItems
from tests.runtime.items.scenes import FOREIGN, HEIGHT, WIDTH, belt, by_colour, drawn, items, labels, steps, texture
from tools.item_videos import Belt, Scene, read_video, write_video

MIDDLE = Line(WIDTH / 2, 0, WIDTH / 2, HEIGHT)
GROUND = texture()
RED = drawn(GROUND, [(0, 0, 300, "red")])


def detected(counter, boxes_by_frame, fps):
    found = ([FoundObject(tuple(map(round, box)), None, 1.0) for box in boxes] for boxes in boxes_by_frame)
    results = [counter.update(RED, index / fps, by_colour, None, one) for index, one in enumerate(found)]
    return [*results, counter.finish(by_colour)]


def square(x, y, side=20):
    return x - side / 2, y - side / 2, x + side / 2, y + side / 2


@pytest.mark.parametrize("fps, step", [(15, 6), (2, 30)])
def test_things_on_a_rough_belt_are_each_counted_once_with_few_passes(fps, step):
    colours = ["red", "red", "red", "blue", FOREIGN, "red"]
    results = steps(ManyItems(), belt(colours, range(0, 420, step)), fps)
    counted = [item for one in results for item in one.items]
    assert [item.label for item in counted] == ["red", "red", "red", "blue", None, "red"]
    assert {item.id for item in counted} == {thing.id for one in results for thing in one.objects}
    assert sum(one.passes for one in results) <= 5 + 4  # the unknown one gets two views, in two framings
    assert all(item.views[0].whole and item.started < item.ended and 22 <= len(item.crop) <= 30 for item in counted)


def test_exposure_jumps_and_a_drifting_shadow_are_no_objects():
    def light(index):
        shadow = np.clip((40 - np.abs(np.arange(WIDTH) - 200 + 5 * index)) / 15, 0, 1)[:, None]
        return (1, 0.5, 1.4)[index // 9 % 3] * (1 - 0.4 * shadow)

    for ground in (GROUND, texture(roughness=2)):
        assert labels(ManyItems(), belt(["red", "blue"] * 2, range(0, 340, 8), light, ground), 8) == ["red", "blue"] * 2


def test_a_shadow_with_hard_edges_neither_counts_nor_joins_things():
    def light(index):
        return 1 - 0.45 * (np.abs(np.arange(WIDTH) - 200 + 7 * index) < 25)[:, None]

    frames = belt(["red", "blue"] * 2, range(0, 340, 8), light, texture(roughness=2))
    assert labels(ManyItems(), frames, 8) == ["red", "blue"] * 2


def test_grey_things_are_found_on_a_grey_belt():
    frames = belt([(70, 70, 70), (190, 190, 190), (25, 25, 25)], range(0, 300, 10), ground=texture(roughness=5))
    assert len(items(ManyItems(MIDDLE), frames, 5)) == 3


@pytest.mark.parametrize("line", [None, MIDDLE])
def test_a_belt_may_start_late_and_stop_with_a_thing_on_the_line(line):
    travels = [0] * 4 + [*range(0, 110, 22)] + [110] * 40 + [*range(110, 330, 22)]
    results = steps(ManyItems(line), belt(["red", "blue", "red"], travels), 2)
    assert [item.label for one in results for item in one.items] == ["red", "blue", "red"]
    assert [thing.label for thing in results[48].objects] == ["red", "blue"]  # after 20 s at rest


@pytest.mark.parametrize("roughness", [2, 25])
def test_things_that_are_there_at_the_start_count_once_and_leave_no_ghosts(roughness):
    frames = belt(["red", "blue", "red", "blue"], range(0, 200, 5), ground=texture(roughness=roughness), first=120)
    results = steps(ManyItems(), frames, 8)
    assert [item.label for one in results for item in one.items] == ["red", "blue"] * 2
    assert not results[-2].objects


@pytest.mark.parametrize("fps, step", [(2, 30), (10, 4)])
def test_things_that_leave_a_patterned_table_leave_no_ghosts(fps, step):
    frames = (drawn(GROUND, [(x, 35, 12, "red"), (x - 30, 85, 12, "blue")]) for x in range(50, 260, step))
    results = steps(ManyItems(), frames, fps)
    assert [item.label for one in results for item in one.items] == ["red", "blue"] and not results[-2].objects


def test_counting_goes_on_after_the_camera_is_turned():
    other = np.ascontiguousarray(texture(1)[..., ::-1] * np.float32([0.3, 0.9, 1.5])).clip(0, 255).astype(np.uint8)
    frames = [drawn(GROUND)] * 3 + [drawn(other)] * 12 + [drawn(other, [(x, 60, 12, "red")]) for x in range(0, 200, 30)]
    assert labels(ManyItems(MIDDLE), frames, 2) == ["red"]


def test_things_that_pass_each_other_keep_their_ids_and_directions():
    frames = (drawn(GROUND, [(x, 52, 12, "red"), (WIDTH - x, 70, 12, "blue")]) for x in range(-30, 190, 6))
    crossed = {item.label: item.direction for item in items(ManyItems(Line(120, 0, 120, HEIGHT)), frames, 10)}
    assert crossed == {"red": "right", "blue": "left"}


def test_two_things_that_just_touch_are_two():
    frames = (drawn(GROUND, [(x, 45, 15, "red"), (x, 76, 15, "blue")]) for x in range(-30, 200, 15))
    assert sorted(labels(ManyItems(), frames, 4)) == ["blue", "red"]


def test_a_thing_of_the_empty_class_is_dropped():
    results = steps(ManyItems(), belt([(230, 230, 230), "red"], range(0, 260, 20), ground=texture(0, 3)), 3, "empty")
    assert [item.label for one in results for item in one.items] == ["red"]
    assert [item.reason for one in results for item in one.dropped] == ["empty"]
    assert {thing.label for one in results for thing in one.objects} <= {"red", None}


def test_a_belt_is_counted_through_h264(tmp_path):
    photos = [("red", RED), ("blue", RED[..., ::-1])]
    scene = Scene(3, fps=4, size=(320, 240), count=8, speed=0.4, heading=90, exposure=True, shadows=True, rails=True)
    truth = Belt(scene, photos, GROUND)
    write_video(tmp_path / "belt.mp4", truth.frames(), scene)
    counted = items(ManyItems(Line(*truth.line)), read_video(tmp_path / "belt.mp4"), scene.fps)
    score = truth.score([(item.views[0].time, item.box) for item in counted], with_line=True)
    assert score == {"things": 8, "once": 8, "missed": 0, "extra": 0}
    assert {item.direction for item in counted} == {"down"}


def test_a_box_that_flickers_on_the_line_counts_once_each_way():
    path = [*range(20, 80, 5), *[78, 82] * 10, *range(80, 120, 5), *range(120, 40, -5)]
    results = detected(ManyItems(MIDDLE), [[square(x, 60)] for x in path], 15)
    assert [(item.id, item.direction) for one in results for item in one.items] == [(1, "right"), (1, "left")]


def test_a_thing_that_misses_the_line_is_dropped():
    results = detected(ManyItems(Line(80, 0, 80, 50)), [[square(x, 90)] for x in range(10, 160, 10)], 10)
    assert [(one.items, [item.reason for item in one.dropped]) for one in results if one.dropped] == [
        ([], ["no crossing"])
    ]


def test_a_detectors_answers_cost_no_passes():
    [answer], counter = by_colour([RED]), ManyItems(ids=count(7))
    for index in range(5):
        found = [FoundObject((20 + index, 20, 50 + index, 50), "red", 0.9, answer=answer)]
        assert counter.update(RED, index / 10, None, None, found).passes == 0
    assert [(item.id, item.label) for item in counter.finish(None).items] == [(7, "red")]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(4, 28), st.sampled_from([2, 5, 30]), st.booleans())
def test_like_things_cross_once_at_any_speed_and_despite_misses(seed, step, fps, backwards):
    random = np.random.default_rng(seed)
    starts, lanes = -20 - np.cumsum(random.uniform(30, 60, 5)), random.uniform(15, 105, 5)
    step, frames = min(step, 200 // fps), []
    for travel in range(0, 200 - int(starts[-1]), step):
        places = [(WIDTH - x if backwards else x, y) for x, y in zip(starts + travel, lanes, strict=True)]
        frames.append(
            [square(x, y) + random.normal(0, 0.5, 4) for x, y in places if 0 < x < WIDTH and random.random() > 0.03]
        )
    directions = [item.direction for one in detected(ManyItems(MIDDLE), frames, fps) for item in one.items]
    assert directions == ["left" if backwards else "right"] * 5


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, WIDTH), max_size=30))
def test_crossings_alternate_and_add_up_to_the_net_movement(path):
    crossings = Crossings(MIDDLE, np.array([0, 60]))
    directions = [one for x in [*path, WIDTH] if (one := crossings.move(np.array([x, 60]), 5))]
    assert directions == ["right", "left"] * (len(directions) // 2) + ["right"]


def test_a_line_needs_a_length():
    with pytest.raises(EdgeCilError, match="two different end points"):
        Line(5, 5, 5, 5)


def test_too_many_objects_get_one_warning_and_the_largest_are_followed():
    boxes = [square(x, y, 6) for x in range(8, 160, 12) for y in range(8, 60, 9)] + [square(80, 90, 30)]
    results = detected(ManyItems(), [boxes] * 3, 5)
    [warning] = (one.warning for one in results if one.warning)
    assert f"{len(boxes)} objects" in warning and str(MAX_OBJECTS) in warning
    assert len(results[-2].objects) == MAX_OBJECTS and results[-2].objects[0].box == (65, 75, 95, 105)


def test_a_new_size_or_a_step_back_in_time_finishes_what_is_in_view():
    counter, found = ManyItems(), [FoundObject((20, 20, 50, 50), None, 1.0)]
    frames = [(RED, 0), (RED, 1), (RED, 0), (RED, 1), (RED[:90], 2)]
    assert [len(counter.update(*frame, by_colour, None, found).items) for frame in frames] == [0, 0, 1, 0, 1]


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 3), (17, 23), (1080, 1920)])
def test_any_size_of_noise_or_darkness_is_survived(shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    with np.errstate(divide="raise", invalid="raise"):
        results = steps(ManyItems(), [noise * 0, noise, noise[::-1, ::-1], noise | 255, noise * 0, noise], 2)
    assert all(item.crop.size for one in results for item in one.items + one.dropped)


def test_nothing_is_kept_of_items_that_have_passed():
    counter, blocks, counted = ManyItems(), [], 0
    for index in range(300):
        found = [FoundObject((40 * (index % 3) + 5, y, 40 * (index % 3) + 35, y + 15), None, 1.0) for y in (10, 50, 90)]
        counted += len(counter.update(RED, index / 2, by_colour, None, found * (index % 8 < 3)).items)
        if index in (103, 295):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert counted > 100 and blocks[1] - blocks[0] < counted
