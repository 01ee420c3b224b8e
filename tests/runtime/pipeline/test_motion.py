import numpy as np
import pytest

import edge_cil
from edge_cil.demo.belt import EMPTY, belt_frames
from edge_cil_runtime.pipeline.motion import MotionGate
from edge_cil_runtime.sources.frames import Frame, Source


def scene(height, width):
    return np.random.default_rng(0).integers(60, 160, (height, width, 3)).astype(np.uint8)


def noisy(picture, random, deviation=4):
    return (picture + deviation * random.standard_normal(picture.shape, np.float32)).round().astype(np.uint8)


@pytest.mark.parametrize("height, width", [(64, 64), (127, 231), (359, 647), (1080, 1920)])
def test_a_16_pixel_patch_counts_anywhere_and_sensor_noise_does_not(height, width):
    random = np.random.default_rng(1)
    first, second = (noisy(scene(height, width), random) for _ in range(2))
    corners = [(y, x) for y in (0, height - 16) for x in (0, width - 16)]
    for y, x in [*corners, *random.integers(0, (height - 15, width - 15), (12, 2))]:
        gate, changed = MotionGate(), second.copy()
        changed[y : y + 16, x : x + 16, random.integers(3)] += 40
        assert [gate.unchanged(picture, 0) for picture in (first, second, changed)] == [False, True, False]


def test_slow_changes_add_up():
    gate, picture = MotionGate(), scene(120, 160)
    assert [gate.unchanged(picture + step, 0) for step in range(7)] == [False, True, True] * 2 + [False]


@pytest.mark.parametrize("reuse, computed", [(True, [0, 4, 8]), (False, list(range(10)))])
def test_an_answer_is_reused_for_half_a_second_at_most_unless_switched_off(exported, reuse, computed):
    frames = [Frame("still", index, index / 8, scene(120, 160)) for index in range(10)]
    with edge_cil.load(exported) as model:
        predictions = list(model.stream(Source("still", "video", 8, lambda _: iter(frames)), reuse=reuse, adapt="off"))
    assert [prediction.frame for prediction in predictions if prediction.passes] == computed
    assert [prediction.top for prediction in predictions] == [predictions[0].top] * 10


def test_a_part_counts_in_the_dark_too():
    empty, *_ = belt_frames([EMPTY], lambda _: 0.07)
    for part in ("nut", "bolt", "spring", "bracket", "key"):
        gate, with_part = MotionGate(), list(belt_frames([part], lambda _: 0.07))[12]
        gate.unchanged(empty.picture, 0)
        assert not gate.unchanged(with_part.picture, 0.1), part
