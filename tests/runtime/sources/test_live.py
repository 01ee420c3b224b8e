import threading
from dataclasses import replace

import numpy as np
import pytest

import edge_cil
from edge_cil_runtime.sources import live
from edge_cil_runtime.sources.frames import Frame
from tests.rig import crowded_pictures, played

PICTURE = np.zeros((10, 10, 3), np.uint8)


def answered(seconds_for, bridges_stalls=True, fps=30, length=30):
    """Return each answered frame's time and lag, on a clock that only the answers and the camera move."""
    backlog, now, seen = live.Backlog(lambda: bridges_stalls), 0, []
    coming = [Frame("camera", index, index / fps, PICTURE) for index in range(length * fps)]
    while coming:
        now = now if backlog.items else max(now, coming[0].time)
        while coming and coming[0].time <= now:
            backlog.add(coming.pop(0))
        frame = backlog.take()
        seen.append((frame.time, now - frame.time))
        backlog.note_answer(seconds := seconds_for(len(seen)))
        now += seconds
    times, lags = np.transpose(seen)
    return np.diff(times), lags


def stalling(seconds):
    return lambda number: seconds if number == 100 else 0.05


def test_a_stall_leaves_a_counter_no_gap_and_it_catches_up():
    gaps, lags = answered(stalling(3))
    assert gaps.max() <= live.LONGEST_GAP and lags.max() > 2 and lags[130:].max() < 0.04
    gaps, lags = answered(stalling(3), bridges_stalls=False)
    assert gaps.max() > 2.9 and lags.max() < 0.04


@pytest.mark.parametrize("seconds", [0.01, 0.2, 1])
@pytest.mark.parametrize("fps", [5, 30])
def test_a_machine_that_is_always_slow_does_not_fall_behind(seconds, fps):
    assert answered(lambda _: seconds, fps=fps)[1].max() <= 1.01 / fps


def test_the_backlog_is_bounded_in_time_and_in_bytes(monkeypatch):
    assert 4 < answered(stalling(15))[1].max() < live.LONGEST_LAG + 0.04
    monkeypatch.setattr(live, "MOST_BYTES", 3 * PICTURE.nbytes)
    assert answered(stalling(3))[1].max() < 3 * live.LONGEST_GAP


def test_parts_that_pass_during_a_stall_are_counted(real, monkeypatch):
    monkeypatch.setattr(live, "LONGEST_LAG", 60)
    monkeypatch.setattr(live, "fmean", lambda _: 0)  # as on a fast machine
    source, taken, passed = played(crowded_pictures(), 7.5, "camera"), threading.Semaphore(0), threading.Event()

    def read(stop):
        for frame in source.read(stop):
            yield frame
            if frame.index < 2:
                taken.acquire()
        passed.set()

    with edge_cil.load(real) as model:
        stream = model.stream(replace(source, read=read), line=(0.5, 0, 0.5, 1), adapt="off")
        for result in stream:
            taken.release()
            if result.frame == 1:
                passed.wait()
    assert (stream.totals.of().counts, stream.totals.of().unknown) == ({"fuse": 1, "gear": 2}, 1)
