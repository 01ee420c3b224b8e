from dataclasses import replace

import numpy as np
import pytest

from edge_cil_runtime.classify.prediction import Candidate, Prediction
from edge_cil_runtime.stream.smoothing import Smoother

SCENES = dict(zip("ab?", np.eye(3), strict=True))


def said(letter, confidence=0.99):
    """Class a, class b, or ? for unknown."""
    best, other = "ba" if letter == "b" else "ab"
    top = [Candidate(best, confidence), Candidate(other, 1 - confidence)]
    return Prediction("", None if letter == "?" else letter, confidence, top, float(letter != "?"), 1, 1.0, 1)


def settled(letters, faint=False):
    smoother = Smoother()
    frames = [(said(letter, 0.55), SCENES["a"]) if faint else (said(letter), SCENES[letter]) for letter in letters]
    return "".join(smoother.settle(*frame).label or "?" for frame in frames)


@pytest.mark.parametrize(
    "raw, shown", [("aabbbb", "aaaabb"), ("aabbab?a", "aaaaaaaa"), ("a???aaa", "aaa???a"), ("a??bbb", "aaabbb")]
)
def test_the_label_holds_through_two_frames_and_follows_the_third(raw, shown):
    assert settled(raw) == shown


def test_three_like_frames_always_show_and_the_label_never_changes_sooner():
    random = np.random.default_rng(0)
    for _ in range(200):
        raw = "".join(random.choice(list("ab?"), 10).repeat(random.integers(1, 5, 10)))
        shown = settled(raw)
        assert all(shown[n] == raw[n] for n in range(2, len(raw)) if len(set(raw[n - 2 : n + 1])) == 1)
        assert np.all(np.diff([n for n in range(1, len(raw)) if shown[n] != shown[n - 1]]) >= 3)


def test_a_near_tie_in_one_scene_does_not_flicker_but_a_lasting_one_is_followed():
    assert settled("abbbbabbbbba", faint=True) == "a" * 12
    assert settled("a" + "b" * 20, faint=True).endswith("b")


def test_a_held_label_keeps_the_frames_own_timing_and_never_outlives_its_revision():
    smoother = Smoother()
    smoother.settle(said("a"), SCENES["a"])
    assert smoother.settle(replace(said("b"), latency_ms=7), SCENES["b"]) == replace(said("a"), latency_ms=7)
    assert smoother.settle(replace(said("b"), revision=2), SCENES["b"]).label == "b"
