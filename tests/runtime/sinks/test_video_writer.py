import resource
from contextlib import closing, contextmanager

import numpy as np
import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sinks.video_writer import FORMATS, VideoWriter
from tests.videos import ffprobe, first_picture_in_a_player, read_all, times_of

GREEN = np.full((48, 64, 3), (40, 200, 60), np.uint8)
NOISE = np.random.default_rng(0).integers(0, 255, (100, 48, 64, 3), np.uint8)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", FORMATS)
def test_times_and_colours_are_kept(tmp_path, suffix):
    path, times = tmp_path / f"out{suffix}", [0, 0.04, 0.08, 0.2, 2.6, 2.64, 3.2, 9, 9.04]
    with closing(VideoWriter(path, 25)) as writer:
        for time in times:
            writer.write(GREEN, time)
    assert times_of(path) == pytest.approx(times, abs=1e-3) and not read_all(path)[1]
    assert float(ffprobe(path, "format=duration")["format"]["duration"]) == pytest.approx(9.08, abs=1e-3)
    assert np.abs(first_picture_in_a_player(path) - GREEN).max() <= 4


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_full_disk_is_reported_at_once_and_writing_resumes_when_there_is_room(tmp_path, suffix):
    path, failed = tmp_path / f"out{suffix}", []
    with closing(VideoWriter(path, 25)) as writer:
        with files_limited_to(30_000):
            for number in range(80):
                try:
                    writer.write(NOISE[number], number / 25)
                except EdgeCilError as error:
                    assert f"cannot write {path}: File too large" == str(error)
                    failed.append(number)
        assert failed == list(range(failed[0], 80)) and failed[0] < 50
        assert len(read_all(path)[0]) >= 5  # as a crash would leave it
        for number in range(80, 100):
            writer.write(NOISE[number], number / 25)
    frames, events = read_all(path)
    assert not events and [round(frame.time * 25) for frame in frames] == [*range(failed[0] + 1), *range(80, 100)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_camera_that_was_lost_for_days_does_not_break_the_file(tmp_path, suffix):
    with closing(VideoWriter(tmp_path / f"out{suffix}", 29.97)) as writer:
        for time in (0, 0, 500_000, 500_001):
            writer.write(GREEN, time)
    frames, _ = read_all(tmp_path / f"out{suffix}")
    assert len(frames) == 4 and frames[3].time - frames[2].time == pytest.approx(1, abs=0.04)
