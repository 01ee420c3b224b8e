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


@pytest.mark.skipif(not PYTHON, reason="needs Python 3.10: source .ci/needs/python310.sh")
def test_the_runtime_passes_on_jetpack_6s_python(request, tmp_path):
    # Without these variables, the tests that only start other Pythons are not run twice.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EDGE_CIL_TEST_")}
    environment["EDGE_CIL_TEST_PREBUILT"] = json.dumps({name: str(request.getfixturevalue(name)) for name in FIXTURES})
    environment["PYTHONPATH"] = SOURCE_PATH

    def run(*arguments):
        options = {"cwd": Path(__file__).parents[2], "env": environment, "timeout": 1200}
        return subprocess.run([PYTHON, *arguments], capture_output=True, text=True, **options)

    assert run("-c", "import sys, numpy; print(sys.version_info[:2], numpy.__version__)").stdout == "(3, 10) 1.26.4\n"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-m", "not workstation"]
    options += [f"--ignore=tests/runtime/{name}" for name in WORKSTATION_FILES]
    result = run("-m", "pytest", *options, "tests/runtime")
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
    passed, skipped = (int(re.findall(rf"(\d+) {word}", result.stdout)[-1]) for word in ("passed", "skipped"))
    assert passed > 2 * skipped
