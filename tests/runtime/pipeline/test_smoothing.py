from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.pipeline.smoothing import DEBOUNCE, Smoother

SCENES = dict(zip("abx?", np.eye(4), strict=True))


def answer(letter):
    """A small letter is a sure answer in a scene of its own. A capital narrowly beats the others in a's scene."""
    if letter == "?":
        return Answer("abx", 1, np.array([0.98, 0.01, 0.01]), 0.0, SCENES["?"], 1)
    best = np.eye(3)["abx".index(letter.lower())]
    probabilities, scene = (0.1 * best + 0.3, "a") if letter.isupper() else (0.97 * best + 0.01, letter)
    return Answer("abx", 1, probabilities, 1.0, SCENES[scene], 1)


def shown(letters, fps=10):
    smoother = Smoother()
    return "".join(smoother.smooth(answer(letter), n / fps).label or "?" for n, letter in enumerate(letters))


@pytest.mark.parametrize("fps", [1, 10, 30])
@pytest.mark.parametrize("raw", ["aaabbxbbbbb", "a" * 30 + "b" + "a" * 30, "a" * 30 + "??" + "a" * 30])
def test_a_clear_change_shows_at_once_however_brief(raw, fps):
    assert shown(raw, fps) == raw


@pytest.mark.parametrize("fps", [1, 4, 30])
def test_a_near_tie_is_hidden_for_the_same_time_at_any_frame_rate(fps):
    labels = shown("a" * 2 * fps + "B" * 2 * fps, fps)
    assert DEBOUNCE <= (labels.index("b") - 2 * fps + 1) / fps <= DEBOUNCE + 1 / fps


def test_near_ties_do_not_make_a_steady_label_flicker():
    assert shown("a" * 10 + "BBaBaBBBBXa") == "a" * 21


def test_a_brief_error_is_never_lengthened_and_no_label_is_invented():
    random = np.random.default_rng(0)
    for _ in range(300):
        raw = "".join(random.choice(list("abx?ABX"), 10).repeat(random.integers(1, 12, 10)))
        labels, start = shown(raw), 0
        for label, run in groupby(labels):
            length = len(list(run))
            own = raw[start : start + length].lower()
            assert own[0] == label
            assert own == label * length or own.startswith(label * 6)  # only a label that has lasted is held
            start += length


def test_a_sure_class_in_the_same_scene_shows_at_once():
    smoother = Smoother()
    smoother.smooth(answer("a"), 0), smoother.smooth(answer("a"), 1)
    small_part = replace(answer("a"), probabilities=np.array([0.001, 0.998, 0.001]))
    assert smoother.smooth(small_part, 1.1).label == "b"
