"""The graph for TensorRT: through the real parser and builder of TensorRT-RTX, and computed in FP16."""

import copy
import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from edge_cil.training.settings import TrainSettings
from edge_cil_export.graph import OUTPUTS, for_tensorrt, trace, trace_once
from edge_cil_export.simulation import MOVES, open_session, rounded
from edge_cil_runtime.backends.parity import relative_errors
from edge_cil_runtime.backends.tensorrt.build import build, parse
from edge_cil_runtime.backends.tensorrt.graphs import norm_names, with_norms_input
from edge_cil_runtime.backends.tensorrt.library import logger
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.vit import ViT
from edge_cil_runtime.probes import probe_pictures
from tests.conftest import import_backbone

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops in TensorRT-RTX")


@pytest.fixture
def rtx(tensorrt_parts, monkeypatch):
    monkeypatch.syspath_prepend(tensorrt_parts / "rtx")
    return importlib.import_module("tensorrt_rtx_bindings")


def traced(network, weights, norms):
    vit = ViT(network, weights)
    return vit, norms, trace_once(vit)


def read(folder):
    store = Store(folder)
    network = store.manifest().network
    return network, store.get(network.backbone.weights), store.get(network.backbone.norms)["norms"]


@pytest.fixture(scope="module", params=["gelu_tanh", "quick_gelu", "gelu"])
def variant(request, trained):
    """The ways in which graphs differ: the activation, CLIP's first LayerNorm, and blocks without adapters."""
    network, weights, norms = read(trained)
    if request.param != "gelu":
        weights |= {"stem.weight": norms[0], "stem.bias": norms[1]}
        backbone = network.backbone.model_copy(update={"activation": request.param})
        network = network.model_copy(update={"backbone": backbone, "blocks": 1})
    return traced(network, weights, norms)


def check_real_builder(rtx, vit, norms, graph, half):
    """All LayerNorm tensors are made equal, which is when an exporter or a parser might merge them."""
    content = for_tensorrt(graph, vit.network, np.ones_like(norms), half).SerializeToString()
    names, builder = norm_names(vit.network), rtx.Builder(logger(rtx))
    parsed, _parser = parse(rtx, builder, content, names)
    assert all(parsed.are_weights_marked_refittable(name) for name in names)
    with pytest.raises(EdgeCilError, match=r"could not mark blocks\.12"):
        parse(rtx, builder, content, ["blocks.12.norm1.weight"])
    for form in (content, with_norms_input(content, vit.network)):
        plan, _ = build(rtx, form, [], b"")  # a refittable build would need a driver
        assert len(plan) > len(content) / 2


@pytest.mark.parametrize("half", [True, False])
def test_the_real_builder_takes_each_graph_with_every_layernorm_tensor_refittable(rtx, variant, half):
    check_real_builder(rtx, *variant, half)


def worst_errors(model, vit, norms, pixels, adapters=None):
    """Simulate the graph, and return each output's largest relative error against torch."""
    adapters = np.zeros((len(pixels), *vit.network.adapter_shape), np.float32) if adapters is None else adapters
    found = open_session(model).run(OUTPUTS, {"pixels": pixels, "adapter": adapters})
    expected = vit.encode(*map(torch.tensor, (pixels, norms, adapters)), OUTPUTS)
    return [
        relative_errors(ours.reshape(len(pixels), -1), expected[name].flatten(1).numpy()).max()
        for name, ours in zip(OUTPUTS, found, strict=True)
    ]


@pytest.mark.parametrize(("half", "allowed"), [(True, 0.01), (False, 1e-4)])
def test_each_picture_of_a_batch_goes_through_its_own_adapter(variant, half, allowed):
    vit, norms, graph = variant
    adapters = np.random.RandomState(0).normal(0, 0.2, (3, *vit.network.adapter_shape)).astype(np.float32)
    model = for_tensorrt(graph, vit.network, norms, half)
    assert np.max(worst_errors(model, vit, norms, probe_pictures(224)[:3], adapters)) < allowed


def test_only_layernorm_is_fp32_and_everything_else_is_rounded(variant):
    vit, norms, graph = variant
    model = for_tensorrt(graph, vit.network, norms, half=True)
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*typed.value_info, *typed.output)}
    types |= {weight.name: weight.data_type for weight in typed.initializer}
    layers = [node for node in typed.node if node.op_type == "LayerNormalization"]
    in_fp32 = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    assert (
        in_fp32 - set(OUTPUTS)
        == {name for node in layers for name in (*node.input, *node.output)}
        >= set(norm_names(vit.network))
    )
    computed = [node.output[0] for node in typed.node if node.op_type not in MOVES]
    halves = [name for name in computed if types[name] == TensorProto.FLOAT16]
    source = {node.output[0]: node.input[0] for node in rounded(model).graph.node if node.op_type == "Cast"}
    assert len(halves) > 50 and all(source[source[name]] == f"{name}.exact" for name in halves)


def test_attention_has_a_constant_scale_and_the_file_suits_jetpack_6(variant):
    *_, model = variant
    producer = {name: node for node in model.graph.node for name in node.output}
    constants = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    scores = [producer[node.input[0]] for node in model.graph.node if node.op_type == "Softmax"]
    assert [constants[producer[product.input[0]].input[1]] for product in scores] == [64**-0.5] * 2
    assert [(one.domain, one.version) for one in model.opset_import] == [("", 18)] and model.ir_version == 8
    assert b"vit.py" not in model.SerializeToString()  # the exporter's stack traces would reveal local paths


def with_fp16_layernorm(model):
    """Return the graph as the first release wrote it: LayerNorm takes FP16, and only the outputs are widened."""
    model, wide = copy.deepcopy(model), TensorProto.FLOAT
    graph = model.graph
    for weight in graph.initializer:
        if weight.data_type == wide:
            weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name))
    for node in list(graph.node):
        if node.op_type == "Cast":
            node.attribute[0].i = TensorProto.FLOAT16
        if (name := node.output[0]) in OUTPUTS:
            node.output[0] = f"{name}.narrow"
            graph.node.append(helper.make_node("Cast", node.output, [name], to=wide))
    return model


def check_fp16_needs_its_casts(vit, norms, graph, paths):
    pixels = np.stack([load_pixels(path, vit.network.preprocessing) for path in paths])
    model = for_tensorrt(graph, vit.network, norms, half=True)
    assert np.max(worst_errors(model, vit, norms, pixels)) < 0.02
    assert worst_errors(with_fp16_layernorm(model), vit, norms, pixels)[0] > 0.3


def test_activations_whose_squares_overflow_fp16_do_no_harm(trained, photos):
    network, weights, norms = read(trained)
    weights["blocks.0.reduce.bias"] = weights["blocks.0.reduce.bias"] + np.float32(345) * (np.arange(192) == 5)
    vit = ViT(network.model_copy(update={"mean_patch": 0}), weights)  # as the first release had it
    check_fp16_needs_its_casts(vit, norms, trace(vit), sorted(photos.glob("test/*/000.jpg"))[:2])


@pytest.fixture(scope="module")
def vit_small(shared_data):
    """ViT-S, whose activations reach 345 on real photos."""
    return traced(*import_backbone(TrainSettings(backbone="vit_small_patch16_224.augreg_in21k", method="dpta")))


def test_vit_small_survives_fp16_on_real_photos(vit_small, shared_data):
    paths = [min((shared_data / name / "train").glob("*/*")) for name in ("grocery", "trashnet", "eurosat")]
    check_fp16_needs_its_casts(*vit_small, paths)


def test_the_real_builder_takes_vit_small_with_its_50_layernorm_tensors(rtx, vit_small):
    assert len(vit_small[1]) == 50
    check_real_builder(rtx, *vit_small, half=True)


def test_the_real_parsers_refusal_is_passed_on(rtx):
    with pytest.raises(EdgeCilError, match=r"could not read the graph: .*Det"):
        parse(rtx, rtx.Builder(logger(rtx)), small_graph([("Det", ["x"])], [2, 2]).SerializeToString(), [])


def small_graph(steps, shape):
    """Each step is an operator and its inputs; the result of step N is named N."""
    nodes = [helper.make_node(operator, inputs, [str(index)]) for index, (operator, inputs) in enumerate(steps)]
    nodes.append(helper.make_node("Cast", nodes[-1].output, ["y"], to=TensorProto.FLOAT))
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT16, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_intermediates_round_and_overflow_exactly_as_fp16_does():
    model = small_graph([("Mul", ["x", "x"]), ("Add", ["0", "x"]), ("Sub", ["1", "0"])], [1000])
    values = np.random.RandomState(0).uniform(-300, 300, 1000).astype(np.float32)
    with np.errstate(all="ignore"):
        x = values.astype(np.float16)
        expected = (x * x + x) - x * x
    assert np.isnan(expected).any() and (expected != x).mean() > 0.9
    np.testing.assert_array_equal(open_session(model).run(None, {"x": values})[0], expected)
