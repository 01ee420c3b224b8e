"""Imports point downwards, and a device never pays for torch."""

import ast
import json
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from edge_cil_runtime.errors import how_to_install
from edge_cil_runtime.sources.opencv import opencv
from tests.stored import copy_stored, write_pictures

ROOT = Path(__file__).parents[1]
LAYERS = [ROOT / "edge_cil", ROOT / "export/edge_cil_export", ROOT / "runtime/edge_cil_runtime"]  # from the top
TRAINING = {"torch", "timm", "torchvision", "nncf"}
COMMAND = "from edge_cil.cli import main; assert not main(sys.argv[1:], standalone_mode=False)"


def imported_by(code, *arguments):
    script = f"import json, sys\n{code}\nprint(json.dumps([name.split('.')[0] for name in sys.modules]))"
    result = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout.splitlines()[-1]))


def packages_named(path):
    """By import statements anywhere in the file, and by strings such as `import_module` takes."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").split(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
            yield node.value.split(".")[0]


@pytest.mark.parametrize("level", [1, 2])
def test_imports_point_downwards(level):
    above, paths = {layer.name for layer in LAYERS[:level]}, list(LAYERS[level].rglob("*.py"))
    assert any(LAYERS[-1].name in packages_named(path) for path in paths)
    assert [path for path in paths if above & set(packages_named(path))] == []


RUNTIME_LAYERS = [  # from the bottom
    {"__init__", "errors", "limits", "settings", "threads", "probes", "bit_depth", "images", "events", "zones"},
    *({name} for name in ("sources", "model", "network", "backends", "inference", "inspection", "classify")),
    {"found", "detect", "inspecting"},
    {"snapshot", "results", "drawing"},
    {"items"},
    *(
        {name}
        for name in (
            "teach",
            "sync",
            "loaded",
            "adapt",
            "sinks",
            "pipeline",
            "mqtt",
            "serve",
            "running",
            "site_file",
            "site",
        )
    ),
]


def import_graph():
    """Each of our modules, with those of ours that it imports anywhere, also in functions or under TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(layer.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for layer in LAYERS
        for path in layer.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {module if module in paths else node.module for module in modules}
    return {name: imported & paths.keys() for name, imported in graph.items()}


def test_no_imports_go_in_a_circle():
    graph = import_graph()
    assert "edge_cil_runtime.loaded" in graph["edge_cil_runtime.pipeline.pipeline"]
    TopologicalSorter(graph).prepare()  # it raises an error that lists a circle


def test_the_runtimes_layers_import_only_downwards():
    def level(module):
        part = [*module.split("."), "__init__"][1]
        [found] = (number for number, names in enumerate(RUNTIME_LAYERS) if part in names)
        return found

    runtime = {name: imported for name, imported in import_graph().items() if name.startswith("edge_cil_runtime")}
    assert [(name, other) for name in runtime for other in runtime[name] if level(other) > level(name)] == []


def test_importing_the_package_and_every_help_load_nothing_heavy():
    code = """
import edge_cil
from edge_cil.cli import main
assert {"train", "teach", "run"} < set(main.commands)
for command in [[], *([name] for name in main.commands)]:
    assert main([*command, "--help"], standalone_mode=False) == 0
"""
    assert not imported_by(code) & {*TRAINING, "numpy", "cv2", "onnxruntime", "openvino"}


@pytest.mark.parametrize("command", ["predict", "teach", "teach --camera", "run folder", "run video"])
def test_an_exported_model_needs_no_torch(tmp_path, video, command):
    photos = write_pictures(tmp_path / "photos", "pink")
    arguments = {
        "predict": [photos],
        "teach": ["pink", photos],
        "teach --camera": ["gear", "--camera", video, "--seconds", 1],
        "run folder": ["--source", photos],
        "run video": ["--source", video, "--adapt", "off"],
    }[command]
    modules = imported_by(COMMAND, command.split()[0], copy_stored(tmp_path / "model"), *arguments)
    assert "onnxruntime" in modules and not modules & TRAINING


def test_without_torch_a_video_runs_and_a_mistyped_model_is_named(tmp_path, video):
    def run(*arguments):
        script = "import sys; sys.modules['torch'] = sys.modules['timm'] = None; from edge_cil.cli import main; main()"
        return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)

    result = run("run", copy_stored(tmp_path / "shop"), "--source", video, "--jsonl", "-")
    assert result.returncode == 0 and result.stdout.count('"frame"') == 48, result.stderr
    result = run("teach", tmp_path / "shpo", "pink", write_pictures(tmp_path / "photos", "pink"))
    assert result.returncode == 1 and "shpo is not a model, and to create one this needs the train" in result.stderr


def test_without_openvino_a_model_runs_on_onnxruntime_or_names_the_extra(model, photos):
    def predict(*options):
        script = "import sys; sys.modules.update(torch=None, openvino=None); from edge_cil.cli import main; main()"
        command = [sys.executable, "-c", script, "predict", model, photos / "first/gear/000.jpg", *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert "\tgear\t" in predict().stdout
    assert "-m pip install 'edge-cil[openvino]'" in predict("--backend", "openvino").stderr
    (model / "exports/onnxruntime.json").unlink()
    assert "-m pip install 'edge-cil[openvino]'" in predict().stderr


def test_a_jetson_is_never_told_to_replace_its_torch_or_opencv(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "5.15.148-tegra")
    assert ["pip" in how_to_install(extra) for extra in ("train", "camera", "serve")] == [False, False, True]


@pytest.mark.parametrize("missing, extra", [("av cv2", "camera"), ("cv2", "camera"), ("av", "video")])
def test_a_video_names_the_one_extra_that_makes_it_run(tmp_path, video, missing, extra):
    script = f"import sys; sys.modules.update(dict.fromkeys({missing.split()})); from edge_cil.cli import main; main()"
    command = [sys.executable, "-c", script, "run", copy_stored(tmp_path / "shop"), "--source", video]
    assert f"-m pip install 'edge-cil[{extra}]'" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_opencv_that_the_extras_leave_needs_no_desktop():
    assert re.search(r"GUI: +(\S+)", opencv().getBuildInformation())[1] == "NONE"


def test_running_on_tensorrt_and_the_doctor_do_not_import_onnxruntime():
    """It can abort the process on a Jetson."""
    modules = "running, exporting, teaching, evaluation, doctor.installation, doctor.model, profiling.profile"
    code = "".join(f"import edge_cil.{name}\n" for name in modules.split(", "))
    assert "onnxruntime" not in imported_by(code + "import edge_cil_runtime.backends.tensorrt")


def test_adaptation_and_training_run_on_nvidias_torch_for_jetson(tmp_path):
    code = """
import torch
sys.modules["torchvision"] = sys.modules["timm"] = None
import torch._dynamo  # it reads what this build of torch really has
for name in ("is_torchelastic_launched", "init_process_group", "all_reduce", "all_gather_object"):
    delattr(torch.distributed, name)
import edge_cil
model, data = sys.argv[1:]
edge_cil.train(model, data, epochs=1)
with edge_cil.load(model) as loaded:
    report = edge_cil.evaluate(loaded, data, adapt="plastic", plastic=edge_cil.PlasticSettings(views=2))
assert report["accuracy"] == 100, report
"""
    for name in ("pink", "yellow"):
        write_pictures(tmp_path / "data" / name, name)
    assert "torch" in imported_by(code, copy_stored(tmp_path / "model"), tmp_path / "data")
