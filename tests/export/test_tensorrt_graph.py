"""The graph for TensorRT: through the real parser and builder of TensorRT-RTX, and computed in FP16."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from edge_cil_export.graph import trace_refittable
from edge_cil_export.portable import MOVES, open_session, rounded
from edge_cil_runtime.backends.tensorrt.build import build, parse
from edge_cil_runtime.backends.tensorrt.graphs import norm_names, with_norms_input
from edge_cil_runtime.backends.tensorrt.library import logger
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.vit import ViT
from edge_cil_runtime.probes import probe_pictures

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops in TensorRT-RTX")


@pytest.fixture
def rtx(tensorrt_parts, monkeypatch):
    monkeypatch.syspath_prepend(tensorrt_parts / "rtx")
    return importlib.import_module("tensorrt_rtx_bindings")


def read(folder):
    store = Store(folder)
    network = store.manifest().network
    return network, store.get(network.backbone.weights), store.get(network.backbone.norms)["norms"]


def variant(folder, kind):
    """Each way in which a network's graph can differ."""
    network, weights, norms = read(folder)
    if kind == "late adapters":
        network = network.model_copy(update={"blocks": 1})
    elif kind != "gelu":
        network = network.model_copy(update={"backbone": network.backbone.model_copy(update={"activation": kind})})
        weights |= {"stem.weight": norms[0], "stem.bias": norms[1]}
    return ViT(network, weights), norms


@pytest.mark.parametrize(
    ("kind", "half"),
    [("gelu", True), ("gelu", False), ("gelu_tanh", True), ("quick_gelu", True), ("late adapters", True)],
)
def test_the_real_builder_takes_both_forms_of_each_graph(rtx, trained, kind, half):
    vit, norms = variant(trained, kind)
    content, timings = trace_refittable(vit, norms, half).SerializeToString(), b""
    for form in (content, with_norms_input(content, vit.network)):
        plan, timings = build(rtx, form, [], timings)  # to refit, it would need a driver
        assert len(plan) > len(content) / 2


@pytest.mark.parametrize("kind", ["quick_gelu", "late adapters"])
def test_one_picture_fans_out_over_a_batch_of_adapters(trained, kind):
    vit, norms = variant(trained, kind)
    pixels = probe_pictures(224)[1:2]
    adapters = np.random.RandomState(0).normal(0, 0.2, (3, *vit.network.adapter_shape)).astype(np.float32)
    [found] = open_session(trace_refittable(vit, norms, half=True)).run(None, {"pixels": pixels, "adapter": adapters})
    expected = vit(*map(torch.tensor, (pixels.repeat(3, 0), norms, adapters))).numpy()
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    assert np.array_equal(found, found.astype(np.float16))


def test_all_50_layernorm_tensors_can_be_marked_even_when_equal(rtx, real):
    network, weights, norms = read(real)
    model = trace_refittable(ViT(network, weights), np.ones_like(norms), half=True)
    names = norm_names(network)
    used = [name for node in model.graph.node if node.op_type == "LayerNormalization" for name in node.input[1:]]
    assert used == names and len(set(names)) == 50
    builder, content = rtx.Builder(logger(rtx)), model.SerializeToString()
    parsed, _parser = parse(rtx, builder, content, names)
    assert all(parsed.are_weights_marked_refittable(name) for name in names)
    assert build(rtx, content, [], b"")[0]
    with pytest.raises(EdgeCilError, match=r"could not mark blocks\.12"):
        parse(rtx, builder, content, ["blocks.12.norm1.weight"])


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


def test_every_computed_value_of_the_exported_graph_is_fp16_and_is_rounded(trained):
    model = trace_refittable(*variant(trained, "gelu"), half=True)
    types = {one.name: one.type.tensor_type for one in onnx.shape_inference.infer_shapes(model).graph.value_info}
    wide = [one for one in types.values() if one.elem_type == TensorProto.FLOAT]
    assert all([axis.dim_value for axis in one.shape.dim] == [1] for one in wide)  # attention's constant scale
    computed = [node.output[0] for node in model.graph.node[:-1] if node.op_type not in MOVES]
    halves = [name for name in computed if types[name].elem_type == TensorProto.FLOAT16]
    source = {node.output[0]: node.input[0] for node in rounded(model).graph.node if node.op_type == "Cast"}
    assert len(halves) > 60 and all(source[source[name]] == f"{name}.exact" for name in halves)
