"""Beside a detector that finds only red things."""

import cv2
import numpy as np

from edge_cil_runtime.found import FoundObject
from edge_cil_runtime.items.foreign import ForeignParts
from edge_cil_runtime.items.many import ManyItems
from tests.runtime.items.scenes import COLOURS, FOREIGN, HEIGHT, WIDTH, belt, by_colour, drawn

FPS = 4


def labels(frames):
    foreign, counter, items = ForeignParts(), ManyItems(), []
    for index, frame in enumerate(frames):
        stats = cv2.connectedComponentsWithStats(cv2.inRange(frame, COLOURS["red"], COLOURS["red"]))[2]
        found = [FoundObject((x, y, x + width, y + height), None, 1.0) for x, y, width, height, _ in stats[1:].tolist()]
        found += foreign.beside(found, frame, index / FPS)
        items += counter.update(frame, index / FPS, by_colour, None, found).items
    return [item.label for item in items + counter.finish(by_colour).items]


def test_a_foreign_part_before_a_fixed_camera_is_an_unknown_item():
    assert labels(belt(["red", "red", FOREIGN, "red"], range(0, 340, 15))) == ["red", "red", None, "red"]


def test_a_moving_camera_adds_no_items():
    tiles = np.random.default_rng(0).integers(60, 190, (HEIGHT // 20, WIDTH // 5, 3), np.uint8)
    floor = cv2.resize(tiles, (4 * WIDTH, HEIGHT), interpolation=cv2.INTER_NEAREST)
    frames = (drawn(floor, [(one + 40 - 110 * n, 60, 12, "red") for n in range(3)], one) for one in range(0, 380, 15))
    assert labels(frames) == ["red"] * 3
