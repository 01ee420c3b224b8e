"""The runtime's tests again, as on JetPack 6: Python 3.10 and numpy 1.26. Those marked `workstation` are left out."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.conftest import SOURCE_PATH

PYTHON = os.environ.get("EDGE_CIL_TEST_PYTHON310")
FIXTURES = ("backbone", "photos", "trained", "exported", "real", "portable")
# These files cannot even be imported on a device. Any other failure for want of torch is a fault.
WORKSTATION_FILES = ("classify/test_ranpac.py", "network/test_tunings.py", "serve/test_page.py")
# Slow tests, by the start of their names, that run further seeds or longer simulations on code which quicker tests
# already run on this Python. The main run has them all.
REPEATS = {
    "adapt/test_continual.py": (
        "test_a_clean_stream",
        "test_compression",
        "test_one_class_with_no_evidence",
        "test_a_run_of_defects",
        "test_unknown_things",
        "test_a_thing_of_an_unknown_colour",
        "test_freeze_keeps",
        "test_a_live_stream_recovers_its_labels_even_with_no_time_to_spare[1]",
        "test_without_torch_it_runs_and_says_so[continual",
    ),
    "backends/test_tensorrt.py": (
        "test_a_wrong_engine_never_serves",
        "test_fp32_takes_over",
        "test_a_damaged_or_refused_cache",
        "test_layernorm_as_an_input_takes_over",
    ),
    "classify/test_unknowns.py": ("test_about_the_stated_rate",),
    "detect/test_objects.py": ("test_another_backbone", "test_a_class_that_old_photos_show"),
    "inspection/test_products.py": ("test_sync_packs_and_rebuild", "test_a_wide_picture"),
    "items/test_breaks.py": ("test_things_on_a_belt_count_once",),
    "items/test_many.py": ("test_like_things_cross_once", "test_a_belt_may_start_late", "test_exposure_jumps"),
    "model/test_store.py": (
        "test_killed_and_racing_writers_lose_nothing[kill",
        "test_a_disk_that_fills",
        "test_a_grown_model",
    ),
    "pipeline/test_counting.py": ("test_two_like_things_on_a_scale", "test_zones_count_apart"),
    "pipeline/test_pipeline.py": (
        "test_a_video_is_read_whole",
        "test_a_part_that_is_briefly_in_view",
        "test_a_running_stream_takes_up",
    ),
    "serve/test_api.py": ("test_the_review_queue_is_bounded", "test_sixteen_clients"),
    "sources/test_rtsp.py": ("test_a_stream_gets_only", "test_frames_that_a_stalled", "test_a_stream_that_is_joined"),
    "sync/test_sync.py": tuple(
        f"test_three_devices_with_skewed_clocks_and_kills_converge_and_lose_nothing[{seed}]" for seed in (1, 2, 3)
    ),
    "teach/test_editor.py": ("test_random_changes", "test_any_order_of_teaching"),
    "teach/test_teach_report.py": (
        "test_from_one_photo_upward",
        "test_with_one_or_two_classes",
        "test_a_photo_of_another_class",
        "test_varied_photos",
    ),
    "test_images.py": ("test_large_images_that_arrive_together",),
    "test_site.py": ("test_a_site_shares_an_engine",),
}


@pytest.mark.skipif(not PYTHON, reason="needs Python 3.10: source .ci/needs/python310.sh")
def test_the_runtime_passes_on_jetpack_6s_python(request, tmp_path):
    # Without these variables, the tests that only start other Pythons are not run twice.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EDGE_CIL_TEST_")}
    environment["EDGE_CIL_TEST_PREBUILT"] = json.dumps({name: str(request.getfixturevalue(name)) for name in FIXTURES})
    environment["PYTHONPATH"] = SOURCE_PATH

    def run(*arguments):
        options = {"cwd": Path(__file__).parents[2], "env": environment, "timeout": 1200}
        # It gets one core, because this old ONNX Runtime's second thread would spin on another worker's.
        pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
        return subprocess.run([*pinned, PYTHON, *arguments], capture_output=True, text=True, **options)

    assert run("-c", "import sys, numpy; print(sys.version_info[:2], numpy.__version__)").stdout == "(3, 10) 1.26.4\n"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-m", "not workstation"]
    options += [f"--ignore=tests/runtime/{name}" for name in WORKSTATION_FILES]
    options += [f"--deselect=tests/runtime/{file}::{name}" for file, names in REPEATS.items() for name in names]
    result = run("-m", "pytest", *options, "tests/runtime")
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
    passed, skipped = (int(re.findall(rf"(\d+) {word}", result.stdout)[-1]) for word in ("passed", "skipped"))
    assert passed > 2 * skipped
