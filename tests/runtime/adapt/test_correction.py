"""The parts of continual adaptation that need no network."""

from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageFilter

from edge_cil.corruptions import parse_corruption
from edge_cil.demo.belt import belt_frames
from edge_cil_runtime.adapt.correction import Correction, matching_gains
from edge_cil_runtime.adapt.drift import DriftDetector
from edge_cil_runtime.adapt.evidence import background_gains, shows_several_classes
from edge_cil_runtime.classify.looks import LOOK_SIZE, fit_looks, look_of


@pytest.fixture(scope="module")
def belt():
    frames = islice(belt_frames(["gear", "bolt", "fuse", "washer"]), 0, None, 5)
    return [np.asarray(Image.fromarray(frame.picture).resize((224, 224))) for frame in frames]


def scaled(pixels, gains):
    return (pixels * gains).round().clip(0, 255).astype(np.uint8)


def test_a_picture_that_matches_its_target_is_left_as_it_is(belt):
    target = look_of(belt[2])
    correction = Correction(belt[2:3], matching_gains(belt[2:3], target, colour=True, even=True), target, "sharpen")
    assert np.array_equal(correction(belt[2]), belt[2])


@pytest.mark.parametrize(
    ("shift", "remaining_error"),
    [
        (parse_corruption("dark:3"), 0.05),
        (parse_corruption("colour_cast:3"), 0.05),
        (parse_corruption("contrast:3"), 0.1),
        (parse_corruption("uneven_light:4"), 0.1),
        (parse_corruption("gaussian_noise:2"), 0.3),
        (parse_corruption("colour_cast:3+dark:2+gaussian_noise:1"), 0.15),
        (lambda pixels, _: np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(1.2))), 0.6),
    ],
)
def test_a_correction_measured_on_some_pictures_restores_another(belt, shift, remaining_error):
    others, original = belt[5:], belt[2]
    shifted, target = (
        [shift(one, seed) for seed, one in enumerate(others)],
        np.mean([look_of(one) for one in others], 0),
    )
    correction = Correction(shifted, matching_gains(shifted, target, colour=True, even=True), target, "sharpen")
    damaged = shift(original, 99)
    before, after = (np.square(pixels - original.astype(float)).mean() for pixels in (damaged, correction(damaged)))
    assert after < remaining_error * before


@pytest.mark.parametrize("seed", range(5))
def test_a_shift_too_mild_for_one_frame_is_seen_in_several_classes_but_not_in_one(seed):
    random, labels = np.random.default_rng(seed), np.repeat(range(16), 30)
    contrast = np.r_[np.zeros(3), np.ones(10), 0, np.ones(11)]
    usual = 4 + random.normal(0, 0.1, (len(labels), LOOK_SIZE)) + random.normal(0, 0.5, (len(labels), 1)) * contrast
    photos = fit_looks(usual, labels)

    def drifted(rows, shift):
        detector = DriftDetector(photos)
        return sum([detector.has_drifted(usual[row] + shift * contrast, labels[row], True) for row in rows][-8:])

    one_of_each, one_class = range(0, len(labels), 30), range(16)
    assert drifted(one_of_each, np.log(0.4)) == 8
    assert drifted(one_of_each, 0) <= 1
    assert drifted(one_class, np.log(0.4)) <= 4


@pytest.mark.parametrize("seed", range(5))
def test_scattered_labels_are_no_evidence_of_several_classes(seed):
    random = np.random.default_rng(seed)
    noisy = random.normal(0, 0.6, (32, 6)) + 0.7 * np.eye(6)[0]
    look_alikes = np.c_[random.normal(25, 3, (32, 4)), random.normal(0, 3, (32, 40))]
    runner_up = 12 * np.eye(10)[np.arange(32) % 4 * 3] + 5 * np.eye(10)[0]  # class 0 is second wherever it is not first
    runner_up[::4] = 12 * np.eye(10)[0]
    runner_up[1::8] = runner_up[0]
    for logits in (noisy, look_alikes, runner_up):
        assert len(set(logits.argmax(1))) >= 3
        assert not shows_several_classes(logits)
    for classes in (2, 6):
        assert shows_several_classes(random.normal(0, 0.6, (32, 6)) + 5 * np.eye(6)[np.arange(32) % classes])


def test_the_background_gives_the_light_whatever_the_objects_do(belt):
    light, middle = np.array([0.5, 0.4, 0.25]), np.pad(np.full((140, 140, 1), -0.7), ((42, 42), (42, 42), (0, 0))) + 1
    for objects in (1, middle):
        gains = background_gains(belt[:10], [scaled(pixels, light * objects) for pixels in belt[10:]])
        assert np.allclose(gains.ravel() * light, 1, atol=0.05)
    assert background_gains(belt[:10], [scaled(pixels, middle) for pixels in belt[10:]]) is None


def test_a_thing_that_fills_the_picture_has_no_background(belt):
    label = belt[2]  # it is placed exactly alike each time, so its border keeps its pattern
    assert background_gains([label] * 8, [scaled(label, 0.3)] * 8) is None
    surfaces = [np.random.default_rng(seed).integers(60, 200, (8, 8, 3), np.uint8) for seed in range(16)]
    pictures = [np.asarray(Image.fromarray(surface).resize((224, 224))) for surface in surfaces]
    assert background_gains(pictures[:8], [scaled(pixels, 0.3) for pixels in pictures[8:]]) is None
