"""The network as one ONNX graph. LayerNorm values and the adapter are inputs, and no class is part of it."""

import io
import warnings

import numpy as np
import onnx
import torch

from edge_cil_runtime.network.vit import ViT

OPSET = 17  # the first with LayerNormalization, which keeps its statistics in fp32


def trace_graph(vit: ViT, norms: np.ndarray) -> onnx.ModelProto:
    """Inputs: pixels [batch, size, size, 3] uint8, norms, adapter [batch, ...]. Output: embedding [batch, width]."""
    size = vit.network.preprocessing.size
    example = (
        torch.zeros(1, size, size, 3, dtype=torch.uint8),
        torch.tensor(norms),
        torch.zeros(1, *vit.network.adapter_shape),
    )
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the sizes that we mean to be constants
        torch.onnx.export(
            vit,
            example,
            file,  # type: ignore[arg-type]
            dynamo=False,  # the tracer keeps the modules' names on the nodes, which quantisation selects by
            opset_version=OPSET,
            input_names=["pixels", "norms", "adapter"],
            output_names=["embedding"],
            dynamic_axes={name: {0: "batch"} for name in ("pixels", "adapter", "embedding")},
        )
    return onnx.load_from_string(file.getvalue())
