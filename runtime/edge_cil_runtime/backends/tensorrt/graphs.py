"""The two forms of the graph: LayerNorm values as named weights to refit, which is the exported one, or as an input."""

from edge_cil_runtime.backends.tensorrt.library import import_part
from edge_cil_runtime.model.manifest import Network


def norm_names(network: Network) -> list[str]:
    """A weight's name for each row of `norms`."""
    layers = [f"blocks.{block}.norm{number}" for block in range(network.backbone.depth) for number in (1, 2)]
    return [f"{layer}.{part}" for layer in (*layers, "norm") for part in ("weight", "bias")]


def with_norms_input(content: bytes, network: Network) -> bytes:
    onnx = import_part("onnx")
    model, names = onnx.load_from_string(content), norm_names(network)
    graph, helper = model.graph, onnx.helper
    for weight in [weight for weight in graph.initializer if weight.name in names]:
        row, kind = names.index(weight.name), weight.data_type
        graph.node.insert(0, helper.make_node("Gather", ["norms", f"row.{row}"], [weight.name], f"/norms/{row}"))
        weight.CopyFrom(helper.make_tensor(f"row.{row}", onnx.TensorProto.INT32, [], [row]))
    graph.input.append(helper.make_tensor_value_info("norms", kind, [len(names), network.backbone.width]))
    return model.SerializeToString()
