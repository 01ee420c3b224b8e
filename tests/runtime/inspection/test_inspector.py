"""The method itself, on made-up patch features and drawn parts."""

import cmath
import math

import numpy as np
import pytest
from PIL import Image, ImageDraw

from edge_cil_runtime.inspection.alignment import Aligner, Picture, first_pose
from edge_cil_runtime.inspection.inspector import Inspector, fit_inspector
from edge_cil_runtime.inspection.memory import to_levels
from edge_cil_runtime.inspection.threshold import Scale, Threshold
from edge_cil_runtime.inspection.verdict import Heat, Verdict, heat_map
from edge_cil_runtime.inspection.window import MOST_TILES, Window, grid_for

SIDE, WIDTH, SIZE = 8, 32, (160, 80)
KINDS = np.random.default_rng(0).normal(size=(5, WIDTH))  # of patch
LAYOUT = np.arange(SIDE**2) % 3
LAYOUT[[18, 19]] = 3  # a screw
POSE = first_pose([Picture.of(Image.new("RGB", SIZE), 32)])


def features(seed, changes=()):
    layout = LAYOUT.copy()
    for patch, kind in changes:
        layout[patch] = kind
    return to_levels(KINDS[layout] + 0.3 * np.random.default_rng(seed).normal(size=(SIDE**2, WIDTH)), 1)[None]


def inspector_of(*photos):
    good = [POSE | {"levels": levels} for levels in photos]
    return Inspector("plate", good, fit_inspector(good), 0.03)


def inspect(inspector, levels):
    return inspector.inspect(levels, [Window.whole(SIZE)], SIZE)


@pytest.mark.parametrize("photos", [2, 4, 16, 40])
def test_good_parts_pass_and_a_stain_is_boxed(photos):
    inspector = inspector_of(*map(features, range(photos)))
    assert sum(inspect(inspector, features(seed)).is_defect for seed in range(100, 130)) <= 2
    verdict = inspect(inspector, features(100, [(5 * SIDE + 6, 4)]))
    [defect] = verdict.defects()
    assert defect.box == (120, 50, 140, 60) and defect.score == verdict.score > 1
    row, column = np.unravel_index(heat_map([verdict]).argmax(), SIZE[::-1])
    assert 50 <= row < 60 and 120 <= column < 140


def test_a_missing_screw_is_found_although_every_patch_is_a_good_one():
    verdict = inspect(inspector_of(*map(features, range(8))), features(100, [(18, 0), (19, 1)]))
    assert verdict.is_defect and verdict.defects()[0].box == (40, 20, 80, 30)


def test_a_defective_photo_among_the_good_is_named_and_leaves_the_threshold_alone():
    inspector = inspector_of(features(99, [(3, 4)]), *map(features, range(11)))
    assert (inspector.held_out_scores > 1).tolist() == [True] + [False] * 11
    assert inspect(inspector, features(100, [(18, 0), (19, 1)])).is_defect


@pytest.mark.parametrize("photos", [4, 16, 64])
@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_the_rate_of_false_rejects_is_about_the_one_asked_for(photos, rate):
    random, rejected = np.random.default_rng(0), []
    threshold = Threshold.of(photos, rate, np.empty(0))
    for _ in range(150):
        spreads = np.array([0.08, 0.05]) * np.exp(random.normal(0, 0.3))
        scores = np.exp(random.normal(size=(photos + 200, 2)) * spreads)
        rejected.append((Scale.of(scores[:photos]).deviation(scores[photos:]) > threshold.deviation).mean())
    assert np.mean(rejected) < 1.4 * rate
    assert np.mean(rejected) > rate / 4 or photos == 4  # few photos get a wider margin, because they may be alike
    assert threshold.reject_rate == pytest.approx(rate, rel=0.05)


def test_known_defects_move_the_threshold_within_bounds():
    plain = Threshold.of(16, 0.03, np.empty(0))
    lowered = Threshold.of(16, 0.03, np.array([plain.deviation - 0.1, 9]))
    raised = Threshold.of(16, 0.03, np.full(4, 9.0))
    assert lowered.deviation < plain.deviation - 0.1 and lowered.reject_rate <= 0.09
    assert raised.deviation > plain.deviation and raised.reject_rate >= 0.0099
    assert Threshold.of(16, 0.03, np.array([0.0])) == Threshold.of(16, 0.03, np.array([9.0])) == plain


def scene(angle, place, side):
    part = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(part).polygon([(40, 30), (90, 30), (90, 120), (165, 120), (165, 170), (40, 170)], "#d08030")
    part, image = part.rotate(-angle).resize((side, side)), Image.new("RGB", (800, 600), (40, 50, 60))
    image.paste(part, place, part)
    return Picture.of(image, 96)


@pytest.mark.parametrize("side", [110, 480])
def test_a_part_anywhere_and_turned_is_seen_as_it_was_taught(side):
    taught, random = scene(0, (150, 60), side), np.random.default_rng(side)
    aligner = Aligner([first_pose([taught])])
    [window] = aligner.windows(taught)
    assert (taught.view(window) is taught.pixels) == (side == 480)  # only a small part costs a second pass
    for angle in random.uniform(20, 340, 6):
        picture = scene(angle, tuple(random.integers(5, 595 - side, 2).tolist()), side)
        [turned] = aligner.windows(picture)
        assert abs(cmath.phase(turned.across / cmath.rect(1, math.radians(angle)))) < math.radians(8)
        assert np.abs(picture.view(turned).astype(int) - taught.view(window)).mean() < 8


@pytest.mark.parametrize("stray", [(0, 280, 30, 330), (740, 500, 765, 525)], ids=["next part", "crumb"])
def test_what_else_is_on_the_belt_does_not_move_the_window(stray):
    alone = scene(0, (250, 100), 360)
    image = alone.image.copy()
    ImageDraw.Draw(image).rectangle(stray, "#d08030")
    aligner, picture = Aligner([first_pose([alone])]), Picture.of(image, 96)
    [expected], [found] = aligner.windows(alone), aligner.windows(picture)
    assert np.abs(picture.view(found).astype(int) - alone.view(expected)).mean() < 1


def test_a_crop_of_another_shape_is_stretched_as_the_good_photos_were():
    taught = scene(0, (130, 40), 520)
    [window] = Aligner([first_pose([taught])]).windows(Picture.of(taught.image.crop((85, 0, 715, 600)), 96))
    assert window.size == pytest.approx(taught.size, rel=0.05)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_picture_with_no_plain_background_is_turned_back_by_quarters(quarters):
    pixels = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8).repeat(30, 0).repeat(30, 1)
    taught, turned = (Picture.of(Image.fromarray(np.rot90(pixels, -turn)), 96) for turn in (0, quarters))
    [window] = Aligner([first_pose([taught])]).windows(turned)
    assert np.array_equal(turned.view(window), taught.pixels)


def test_tiles_cover_large_and_wide_pictures():
    assert [grid_for(size) for size in ((1024, 1024), (356, 896), (1920, 1080), (256, 2048))] == [
        (1, 1),
        (1, 1),
        (2, 1),
        (1, 4),
    ]
    for size in np.exp(np.random.default_rng(0).uniform(2, 9, (50, 2))):
        tiles = Window.whole(size).tiles(grid_for(size))
        heats = [Heat(tile, np.ones((2, 2))) for tile in tiles]
        assert len(tiles) <= MOST_TILES
        assert heat_map([Verdict("", 1, (0, 0, *size), tuple(size), heats)], (40, 40)).min() == 1


def test_a_defect_in_a_turned_window_of_a_zone_is_boxed_in_the_frames_pixels():
    scores = np.full((4, 4), 0.5)
    scores[0, 0] = 2  # the top left of a picture that was turned clockwise is at its top right
    verdict = Verdict("", 2, (0, 0, 80, 40), (80, 40), [Heat(Window.whole((80, 40), 1), scores)]).moved(
        100, 10, (200, 60)
    )
    heat = heat_map([verdict])
    assert verdict.defects()[0].box == (160, 10, 180, 20)
    assert heat.shape == (60, 200) and heat[12, 175] == 2 and not heat[:, :100].any()
