import pytest

from edge_cil_runtime.sources.clock import StallFilter, StreamClock

PERIOD = 0.04


def receive(clock, stamp, arrived, waited=True):
    return clock.observe(stamp, arrived - PERIOD / 2 * waited, arrived)


def test_frames_that_were_buffered_while_opening_are_as_old_as_the_request():
    clock = StreamClock(requested=100)
    receive(clock, 0, 103, waited=False)
    assert clock.sent(0) == 100


def test_a_frame_that_a_stalled_network_held_back_keeps_its_time():
    clock = StreamClock(requested=99)
    for number in range(100):
        stamp = number * PERIOD
        receive(clock, stamp, 100 + stamp if number < 50 else 104, waited=number <= 50)
        assert clock.sent(stamp) == pytest.approx(100 + stamp)


def test_a_backlog_is_never_mistaken_for_clock_drift():
    clock = StreamClock(requested=99)
    lags = [receive(clock, n * PERIOD, 100 + 1.1 * n * PERIOD, waited=n == 0) for n in range(1501)]
    assert lags[-1] == pytest.approx(6) and clock.sent(60) == pytest.approx(160)


@pytest.mark.parametrize("speed", [0.999, 1.001])
def test_a_drifting_clock_is_followed(speed):
    clock = StreamClock(requested=99)
    for second in range(10_000):
        assert receive(clock, speed * second, 100 + second) == 0
        assert -0.02 < clock.sent(speed * second) - (100 + second) < 1e-9


def test_timestamps_may_start_again():
    clock = StreamClock(requested=99)
    receive(clock, 5000, 100)
    assert receive(clock, 0, 101, waited=False) == 0 and clock.sent(0) == 101


def kept(frames):
    """`frames` holds when each was captured, and when it arrived."""
    stalls = StallFilter()
    return [captured for captured, arrived in frames if not stalls.is_held_back(captured, arrived)]


def test_old_pictures_that_arrive_in_a_burst_after_a_stall_are_dropped():
    frames = [(0, 0.1), (0.2, 0.3), (0.4, 3.4), (1.6, 3.41), (3.2, 3.42), (3.4, 3.5)]
    assert kept(frames) == [0, 0.2, 3.2, 3.4]


@pytest.mark.parametrize(("period", "delay"), [(5, 10), (1.1, 1.2), (0.04, 3)])
def test_a_slow_or_late_camera_loses_no_picture(period, delay):
    times = [number * period for number in range(20)]
    assert kept((one, one + delay) for one in times) == times


def test_a_stream_that_stays_behind_after_a_stall_goes_on():
    assert kept((number / 4, number / 4 + 3 * (number > 1)) for number in range(8)) == [0, 0.25, 1.5, 1.75]
