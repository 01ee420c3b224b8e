"""The install script, on a made-up board. All of it is real but pip, whose arguments are recorded."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from edge_cil.cli import main
from tests.boards import write_board, write_files

DEPLOY = Path(__file__).parents[2] / "runtime" / "deploy"


def install(root, **files):
    packages = root / "packages"
    write_files(
        packages, {"pip/__init__.py": "", "pip/__main__.py": "import sys; print('pip', *sys.argv[1:])", **files}
    )
    environment = {**os.environ, "DESTDIR": str(root), "PYTHONPATH": str(packages)}
    return subprocess.run([DEPLOY / "install.sh"], capture_output=True, text=True, timeout=200, env=environment)


@pytest.mark.parametrize(
    ("module", "cause"),
    [(None, "not a Jetson"), ("AGX Xavier", "L4T 35.6.0 has no TensorRT 10.3"), ("AGX Thor", "sudo apt install")],
)
def test_it_refuses_before_it_changes_anything(tmp_path, module, cause):
    result = install(write_board(tmp_path, module) if module else tmp_path, **{"tensorrt.py": "raise ImportError"})
    assert result.returncode == 1 and cause in result.stderr and not (tmp_path / "opt").exists()


@pytest.mark.parametrize(
    ("library", "package"),
    [("libnvdla_compiler.so", "nvidia-l4t-dla-compiler"), ("libnvinfer.so.10", "nvidia-jetpack")],
)
def test_it_shows_why_tensorrt_cannot_be_imported(tmp_path, library, package):
    write_files(write_board(tmp_path, "Orin Nano"), {"usr/local/cuda/bin/nvcc": ""})
    (tmp_path / "usr/local/cuda/bin/nvcc").chmod(0o755)
    result = install(tmp_path, **{"tensorrt.py": f"raise ImportError('{library}: cannot open')"})
    assert result.returncode == 1 and not (tmp_path / "opt").exists()
    assert result.stderr.endswith(f"ImportError: {library}: cannot open\nTo fix it, run: sudo apt install {package}\n")


@pytest.mark.parametrize(("numpy", "held"), [("1.21.5", "1.26.4"), ("1.26.2", "1.26.2")])
def test_pip_is_held_to_the_systems_packages(tmp_path, numpy, held):
    if "EDGE_CIL_TEST_GSTREAMER" not in os.environ:
        pytest.skip("needs the system's Python with venv: source .ci/needs/gstreamer.sh")
    root = write_board(tmp_path / "a board", "Orin Nano")
    write_files(root, {"usr/local/cuda/bin/nvcc": "", "etc/default/edge-cil": "MODEL=mine"})
    (root / "usr/local/cuda/bin/nvcc").chmod(0o755)
    system = {"tensorrt.py": "", "cv2.py": "", "numpy.py": f"__version__ = {numpy!r}"}
    system["torch-2.5.0a0+nv24.dist-info/METADATA"] = "Name: torch\nVersion: 2.5.0a0+nv24"
    result = install(root, **system)
    venv = root / "opt/edge-cil"
    assert result.returncode == 0, result.stderr
    assert (
        f"pip install --constraint {venv}/constraints.txt {DEPLOY.parents[1]}[tensorrt,serve,video]\n" in result.stdout
    )
    assert (venv / "constraints.txt").read_text().split() == [f"numpy=={held}", "torch==2.5.0a0+nv24"]
    assert "include-system-site-packages = true" in (venv / "pyvenv.cfg").read_text()
    assert (root / "etc/default/edge-cil").read_text() == "MODEL=mine\n"
    assert (root / "etc/systemd/system/edge-cil@.service").exists()


def options_of_the_service(settings):
    """Start the unit's command with these settings, and return the options that `run` reads from its arguments."""
    variables = dict(line.split("=", 1) for line in shlex.split(settings, comments=True))
    [line] = re.findall(r"(?m)^ExecStart=(.*)", (DEPLOY / "edge-cil@.service").read_text())
    line = line.replace("$$", "$").replace("$OPTIONS", variables["OPTIONS"])  # as systemd does
    command = shlex.split(line.replace("/opt/edge-cil/bin/edge-cil", 'printf "%s\\n"'))
    name, *arguments = subprocess.check_output(command, env=variables | {"PATH": os.defpath}, text=True).splitlines()
    options = main.commands[name].make_context(name, arguments).params
    return [options[key] for key in ("config", "model", "camera", "budget_ms")]


def test_the_service_runs_a_site_file_or_one_camera():
    assert options_of_the_service((DEPLOY / "edge-cil.env").read_text()) == ["site.toml", None, None, None]
    one_camera = 'MODEL="my model"\nCAMERA="rtsp://a:$b*@camera/1?x;y"\nOPTIONS="--budget-ms 33 --web 8080"'
    assert options_of_the_service(one_camera) == [None, "my model", "rtsp://a:$b*@camera/1?x;y", 33]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "edge-cil@.service"
    unit.write_text((DEPLOY / unit.name).read_text())
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0 and "edge-cil" not in result.stderr
