"""A small ConvNeXt and a small ResNet with random weights, through every backend."""

import importlib
import shutil

import numpy as np
import pytest
import timm
import torch

import edge_cil
from edge_cil.backbone_choice import BackboneScore, recommend
from edge_cil_runtime.backends.tensorrt.build import build, parse
from edge_cil_runtime.backends.tensorrt.graphs import norm_names, with_norms_input
from edge_cil_runtime.backends.tensorrt.library import logger
from edge_cil_runtime.model.exports import read_exports
from edge_cil_runtime.model.store import Store
from tests.conftest import FIRST_TASK, save_backbone
from tests.runtime.backends.encoding import opened, random_calls, read_network, worst_error

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops in TensorRT-RTX")
OUTPUTS = ("embedding", "patches")
MODELS = {"test_convnext": {"ls_init_value": 0.5}, "test_resnet": {}}


def small_backbone(folder, name):
    torch.manual_seed(0)
    return save_backbone(timm.create_model(name, num_classes=0, **MODELS[name]), folder, **MODELS[name])


@pytest.fixture(scope="module", params=MODELS)
def other(request, tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp(request.param)
    backbone = small_backbone(folder / "backbone", request.param)
    edge_cil.train(folder / "model", photos / "first", backbone=backbone, size=64, epochs=1, rank=4)
    edge_cil.export(folder / "model", precision="fp32")
    edge_cil.export(folder / "model", target="tensorrt")
    return folder / "model"


def check_against_torch(folder, backend, allowed):
    _, network, stored = read_network(folder)
    with opened(folder, backend) as encoder, opened(folder, "torch") as reference:
        for call in random_calls(network, stored, [1, 3, 2, 2]):
            found, expected = encoder.encode(*call, OUTPUTS), reference.encode(*call, OUTPUTS)
            assert max(worst_error(found[name], expected[name]) for name in OUTPUTS) < allowed
        return encoder.layernorm


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_cpu_engines_follow_torch(other, backend):
    check_against_torch(other, backend, 0.02)


@pytest.mark.parametrize("layernorm", ["refit", "input"])
def test_tensorrt_gets_layernorm_values_of_every_length(tmp_path, other, doubles, layernorm):
    folder = shutil.copytree(other, tmp_path / "model")
    edge_cil.export(folder, target="tensorrt", layernorm=layernorm)
    assert check_against_torch(folder, "tensorrt", 0.02) == layernorm


def test_the_real_builder_takes_the_graph(other, tensorrt_parts, monkeypatch):
    monkeypatch.syspath_prepend(tensorrt_parts / "rtx")
    rtx, (store, network, _) = importlib.import_module("tensorrt_rtx_bindings"), read_network(other)
    content = read_exports(store, network)["tensorrt"].path(store.exports, ".onnx").read_bytes()
    parsed, _parser = parse(rtx, builder := rtx.Builder(logger(rtx)), content, norm_names(network))
    assert builder and all(map(parsed.are_weights_marked_refittable, norm_names(network)))
    assert len(build(rtx, with_norms_input(content, network), [], b"")[0]) > len(content) / 4


def test_layernorm_adapts_or_the_stream_says_why_not(other, photos, caplog):
    folder, network = photos / "test" / "gear", Store(other).manifest().network
    plastic = edge_cil.PlasticSettings(views=2, lr=1.0, temperature=10)
    with edge_cil.load(other) as model:
        frozen, adapted = (
            np.stack([one.answer.embedding for one in model.stream(folder, adapt=adapt, plastic=plastic)])
            for adapt in ("off", "plastic")
        )
        assert model.teach("key", photos / "extra" / "key").images == 6
    tunable = network.backbone.name == "test_convnext.r160_in1k"
    assert len(Store(other).manifest().tasks) == tunable
    assert np.array_equal(frozen, adapted) != tunable
    assert ("has no adapters and no LayerNorm step" in caplog.text) != tunable


def test_backbones_scores_each_candidate_and_rebuild_moves_to_one(tmp_path, photos, trained):
    backbone, folder = small_backbone(tmp_path / "resnet", "test_resnet"), shutil.copytree(trained, tmp_path / "model")
    [score] = edge_cil.backbones(photos / "first", [(backbone, 48)])
    assert (score.size, score.tunable, score.recommended) == (48, False, True)
    assert score.accuracy > 100 / len(FIRST_TASK) and score.latency_ms > 0
    network = edge_cil.rebuild(folder, score.backbone, size=score.size).network
    assert (network.preprocessing.size, network.blocks) == (48, 0)
    with pytest.raises(edge_cil.EdgeCilError, match="has no adapters"):
        edge_cil.train(folder)
    with pytest.raises(edge_cil.EdgeCilError, match="at least two classes"):
        edge_cil.backbones(shutil.copytree(photos / "first/gear", tmp_path / "one/gear").parent)


def test_the_fastest_of_the_most_accurate_is_recommended():
    scores = [BackboneScore("", 0, accuracy, ms, "", 0, True) for accuracy, ms in [(80, 1), (90.6, 20), (91, 60)]]
    assert recommend(scores) is scores[1]
