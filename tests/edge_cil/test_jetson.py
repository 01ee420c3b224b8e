import pytest

from edge_cil.jetson import Jetson, Reading
from tests.boards import write_board, write_files


@pytest.mark.parametrize(
    ("module", "l4t", "watts"),
    [
        ("Orin Nano", "36.4.3", 8),
        ("Orin NX", "39.2.0", 8),
        ("AGX Orin", "36.4.0", 16),
        ("AGX Thor", "38.2.0", 28),
        ("AGX Xavier", "35.6.0", 12),
    ],
)
def test_each_module_is_read_and_no_rail_counts_twice(tmp_path, module, l4t, watts):
    jetson = Jetson.find(write_board(tmp_path, module))
    assert (jetson.module, jetson.l4t) == (f"NVIDIA Jetson {module} Developer Kit", l4t)
    assert (jetson.power_mode, jetson.clocks_pinned) == ("MAXN_SUPER", False)
    assert jetson.read() == Reading(pytest.approx(watts), 51.25, 612, 1728, 2000, too_hot=False, overcurrents=7)


def test_pinned_clocks_and_throttling_are_seen(tmp_path):
    jetson = Jetson.find(write_board(tmp_path, "Orin Nano"))
    changes = {"devfreq/17000000.gpu/min_freq": 1020 * 10**6, "thermal/cooling_device1/cur_state": 3}
    write_files(tmp_path / "sys/class", changes)
    assert jetson.clocks_pinned and jetson.read().too_hot


def test_an_unreadable_sensor_is_left_out_and_never_guessed(tmp_path):
    jetson = Jetson.find(write_board(tmp_path, "AGX Orin"))
    for path in (next(tmp_path.rglob("hwmon3/curr2_input")), tmp_path / "sys/class/thermal/thermal_zone1/temp"):
        path.unlink()
        path.mkdir()  # which not even root can read
    assert (jetson.read().watts, jetson.read().celsius) == (None, 48.5)


def test_a_container_may_show_only_the_release(tmp_path):
    write_files(tmp_path, {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.7, GCID: 1"})
    jetson = Jetson.find(tmp_path)
    assert (jetson.l4t, jetson.power_mode, jetson.clocks_pinned) == ("36.4.7", None, None)
    assert jetson.read() == Reading(None, None, None, None, None, False, 0)


def test_other_boards_are_no_jetson(tmp_path):
    assert Jetson.find(tmp_path) is None
    write_files(tmp_path, {"proc/device-tree/model": "Raspberry Pi 5 Model B\0"})
    assert Jetson.find(tmp_path) is None
