"""Most tests use the first two blocks of a real pretrained ViT, and photos of the demo's belt."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from functools import wraps
from pathlib import Path

import pytest
from filelock import FileLock

import edge_cil
from edge_cil.demo.belt import belt_frames, write_photos, write_video

# A machine with no network can name a folder that holds the same backbone.
TINY = os.environ.get("EDGE_CIL_TEST_BACKBONE", "vit_tiny_patch16_224.augreg_in21k_ft_in1k")
FIRST_TASK, SECOND_TASK = ["bolt", "gear", "washer"], ["bracket", "fuse"]
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SOURCE_PATH = os.pathsep.join(str(Path(__file__).parents[1] / folder) for folder in (".", "export", "runtime"))
# Where there is no torch to train with, these fixtures' paths come from a run that has it.
PREBUILT = json.loads(os.environ.get("EDGE_CIL_TEST_PREBUILT", "{}"))
LONGEST_FILES = ("test_python310.py", "test_manual.py", "test_recipes.py", "test_continual.py", "test_page.py")


def once_for_all_workers(tmp_path_factory, name, make):
    """Return the result of `make`, which only the first of pytest's workers to ask for this name calls."""
    own = tmp_path_factory.getbasetemp()
    note = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"{name}.pickle"
    with FileLock(note.with_suffix(".lock")):
        if not note.exists():
            note.write_bytes(pickle.dumps(make()))
        return pickle.loads(note.read_bytes())


def built_once(build):
    """Let the first of pytest's workers build a fixture's folder for all of them.

    Each worker gets its own copy of a model, because even reading one fills its cache.
    """

    @wraps(build)
    def fixture(tmp_path_factory, **others):
        name = build.__name__
        if name in PREBUILT:
            return Path(PREBUILT[name])
        folder = once_for_all_workers(tmp_path_factory, name, lambda: build(tmp_path_factory, **others))
        if Path(folder, "model.json").exists():
            return shutil.copytree(folder, tmp_path_factory.mktemp(name) / "model")
        return folder

    return fixture


@pytest.fixture(scope="session", autouse=True)
def shared_traces(tmp_path_factory):
    """Trace each network once in the whole run. Tracing takes most of an export's time, and many tests export."""
    if graph := sys.modules.get("edge_cil_export.graph"):  # a run that has no tests of export need not import torch
        trace = graph.trace
        graph.trace = lambda one: once_for_all_workers(tmp_path_factory, one.network.digest(), lambda: trace(one))


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left running one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def save_backbone(network, folder, **model_args):
    """As a folder that timm loads."""
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    config = network.pretrained_cfg
    kept = {name: config[name] for name in ("tag", "input_size", "mean", "std") if name in config}
    described = {"architecture": config["architecture"], "model_args": model_args, "num_classes": 0}
    (folder / "config.json").write_text(json.dumps({**described, "pretrained_cfg": {**kept, "num_classes": 0}}))
    return str(folder)


def import_backbone(settings):
    """The network, its weights and its LayerNorm values."""
    from edge_cil.training.backbone import load_pretrained

    pretrained = load_pretrained(*settings.pretrained)
    return pretrained.network(settings), pretrained.weights, pretrained.norms


def cli(*arguments, status=0, timeout=300, **options):
    """Run the command as a user would, in a new process."""
    command = [sys.executable, "-m", "edge_cil", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="session")
@built_once
def backbone(tmp_path_factory):
    import timm

    network = timm.create_model(f"local-dir:{TINY}" if os.path.isdir(TINY) else TINY, pretrained=True, num_classes=0)
    network.blocks = network.blocks[:2]
    return save_backbone(network, tmp_path_factory.mktemp("backbone"), depth=2)


@pytest.fixture(scope="session")
@built_once
def photos(tmp_path_factory):
    """first/ and second/ are two tasks, extra/ holds classes of neither, and test/ has new photos of all."""
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder / "first", FIRST_TASK, 8)
    write_photos(folder / "second", SECOND_TASK, 8)
    write_photos(folder / "extra", ["key", "spring"], 6)
    write_photos(folder / "test", [*FIRST_TASK, *SECOND_TASK, "key", "spring"], 4, seed=1)
    return folder


@pytest.fixture(scope="session")
@built_once
def trained(tmp_path_factory, backbone, photos):
    """Two tasks with adapters, not exported. Read only."""
    folder = tmp_path_factory.mktemp("trained") / "model"
    edge_cil.train(folder, photos / "first", backbone=backbone, epochs=2, rank=4)
    edge_cil.train(folder, photos / "second", epochs=2)
    return folder


@pytest.fixture(scope="session")
@built_once
def exported(tmp_path_factory, trained):
    """The same, exported in fp32 for each CPU engine. Read only."""
    folder = tmp_path_factory.mktemp("exported") / "model"
    shutil.copytree(trained, folder)
    edge_cil.export(folder, precision="fp32")
    return folder


@pytest.fixture
def model(tmp_path, exported):
    """A copy of `exported` to change."""
    return Path(shutil.copytree(exported, tmp_path / "model"))


@pytest.fixture(scope="session")
@built_once
def real(tmp_path_factory, photos):
    """The whole ViT-Ti with no adapters, exported in int8, for tests that need good embeddings. Read only."""
    folder = tmp_path_factory.mktemp("real") / "model"
    edge_cil.train(folder, photos / "first", backbone=TINY, epochs=0)
    edge_cil.train(folder, photos / "second", epochs=0)
    edge_cil.export(folder, target="onnxruntime")
    return folder


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    """48 frames of the belt at 15 frames/s: a gear, then a fuse."""
    path = tmp_path_factory.mktemp("video") / "belt.avi"
    write_video(path, belt_frames(["gear", "fuse"]))
    return path


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real sample images are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
@built_once
def portable(tmp_path_factory, trained):
    """`trained`, exported for tensorrt alone, with no engine built. Read only."""
    folder = tmp_path_factory.mktemp("portable") / "model"
    edge_cil.export(trained, out=folder, target="tensorrt")
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return folder


@pytest.fixture
def jetson_model(tmp_path, portable):
    """A copy of `portable` to change."""
    return Path(shutil.copytree(portable, tmp_path / "jetson"))


@pytest.fixture
def doubles(portable, exported, monkeypatch):
    """TensorRT and pycuda are the test doubles. The shared models are made first, so that they never see them."""
    from tests import doubles

    doubles.install(monkeypatch)
    yield doubles
    doubles.uninstall()


@pytest.fixture(scope="session")
def tensorrt_parts():
    if "EDGE_CIL_TEST_TENSORRT" not in os.environ:
        pytest.skip("needs the real parts of TensorRT: source .ci/needs/tensorrt.sh")
    return Path(os.environ["EDGE_CIL_TEST_TENSORRT"])
