"""A TensorRT export as the first release wrote it: one picture for a batch of adapters, and LayerNorm in FP16.

released-tensorrt/ is that release's export of the stored format-1 model.
"""

import importlib
import shutil
from pathlib import Path

import onnx
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime.backends.gpu import MAX_BATCH
from edge_cil_runtime.backends.tensorrt.build import build, parse
from edge_cil_runtime.backends.tensorrt.graphs import engine_graph, norm_names
from edge_cil_runtime.backends.tensorrt.library import logger
from edge_cil_runtime.model.exports import read_exports
from tests.doubles import cuda, trt
from tests.runtime.backends.encoding import opened, random_calls, read_network, worst_error
from tests.stored import TRAINED, copy_stored, picture, pictures

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


@pytest.fixture
def folder(tmp_path):
    folder = copy_stored(tmp_path / "model")
    shutil.copytree(Path(__file__).with_name("released-tensorrt"), folder / "exports", dirs_exist_ok=True)
    return folder


@pytest.fixture(params=["fp16 refit", "fp16 input", "fp32 refit", "fp32 input"])
def derived(request, folder):
    """The network, the export record and the graph of each engine that a device may build."""
    store, network, _ = read_network(folder)
    options = dict(zip(("precision", "layernorm"), request.param.split(), strict=True))
    export = read_exports(store, network)["tensorrt"].model_copy(update=options)
    return network, export, engine_graph(export.path(store.exports, ".onnx").read_bytes(), network, export)


@pytest.mark.parametrize(
    ("fault", "engine"), [("none", "fp16 refit"), ("missing weights", "fp16 input"), ("blind in fp16", "fp32 refit")]
)
def test_it_computes_batches_of_different_pictures(doubles, folder, fault, engine):
    trt._faults.add(fault)
    _, network, norms = read_network(folder)
    with opened(folder, "tensorrt") as encoder, opened(folder, "onnxruntime") as reference:
        assert f"{encoder.precision} {encoder.layernorm}" == engine
        for call in random_calls(network, norms, [1, 3 * MAX_BATCH, 2]):
            assert worst_error(encoder.encode(*call)["embedding"], reference.encode(*call)["embedding"]) < 0.02


def test_one_pictures_adapters_share_a_launch_and_patches_need_a_new_export(doubles, folder):
    norms, (first, second) = read_network(folder)[2], pictures("red", 2)
    with opened(folder, "tensorrt") as encoder:
        cuda._calls.clear()
        encoder.encode([first, first, first, second], norms, [None] * 4)
        assert cuda._calls["execute"] == 2
        with pytest.raises(EdgeCilError, match=r"no patches output.*run: edge-cil export"):
            encoder.encode([first], norms, [None], ["patches"])
    with edge_cil.load(folder, backend="tensorrt") as model:
        assert [model.predict(picture(colour, 0)).label for colour in TRAINED] == TRAINED


def test_no_layernorm_is_left_in_fp16(derived):
    _, export, content = derived
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(content), check_type=True, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    layers = [node for node in graph.node if node.op_type == "LayerNormalization"]
    assert len(layers) == 5 and {types[name] for node in layers for name in (*node.input, *node.output)} == {FLOAT}
    assert (FLOAT16 in types.values()) == (export.precision == "fp16")


@pytest.mark.workstation
@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops in TensorRT-RTX")
def test_the_real_parser_and_builder_take_each_derived_graph(derived, tensorrt_parts, monkeypatch):
    monkeypatch.syspath_prepend(tensorrt_parts / "rtx")
    rtx, (network, export, content) = importlib.import_module("tensorrt_rtx_bindings"), derived
    if export.layernorm == "refit":
        builder = rtx.Builder(logger(rtx))
        parsed, _parser = parse(rtx, builder, content, norm_names(network))
        assert all(parsed.are_weights_marked_refittable(name) for name in norm_names(network))
    assert build(rtx, content, [], b"")[0]  # a refittable build would need a driver
