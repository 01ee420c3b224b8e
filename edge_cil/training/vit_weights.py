"""Convert a timm ViT's weights to the layout of our own ViT."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_cil_runtime.network.vit import ACTIVATIONS


def describe_vit(source: Any) -> dict[str, Any]:
    """Return the fields of a `Backbone` that only a ViT has."""
    block, ramp = source.blocks[0], torch.linspace(-4, 4, 33)
    activation = next(kind for kind, act in ACTIVATIONS.items() if act(ramp).allclose(block.mlp.act(ramp), atol=1e-6))
    return {"heads": block.attn.num_heads, "eps": block.norm1.eps, "activation": activation}


def convert_vit(source: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the weights by our names, and the LayerNorm values as one array."""
    prefix = torch.cat([tokens for tokens in (source.cls_token, source.reg_token) if tokens is not None], dim=1)
    positions = source.pos_embed
    if not source.no_embed_class:
        prefix, positions = prefix + positions[:, : prefix.shape[1]], positions[:, prefix.shape[1] :]
    weights = {"prefix": prefix, "positions": positions, **_affine("patch", source.patch_embed.proj)}
    if isinstance(source.norm_pre, nn.LayerNorm):
        weights |= _affine("stem", source.norm_pre)
    layer_norms = []
    for index, block in enumerate(source.blocks):
        scope = f"blocks.{index}"
        for kind, fused in _affine("", block.attn.qkv).items():
            weights |= {
                f"{scope}.{name}{kind}": x for name, x in zip(("query", "key", "value"), fused.chunk(3), strict=True)
            }
        weights |= _affine(f"{scope}.project", block.attn.proj, getattr(block.ls1, "gamma", None))
        weights |= _affine(f"{scope}.expand", block.mlp.fc1)
        weights |= _affine(f"{scope}.reduce", block.mlp.fc2, getattr(block.ls2, "gamma", None))
        layer_norms += [block.norm1, block.norm2]
    norms = torch.stack([row for norm in (*layer_norms, source.norm) for row in (norm.weight, norm.bias)])
    return {name: x.detach().contiguous().numpy() for name, x in weights.items()}, norms.detach().numpy()


def _affine(name: str, layer: Any, layer_scale: Tensor | None = None) -> Mapping[str, Tensor]:
    """Return a layer's weight and bias, with a following LayerScale folded into them."""
    weight = layer.weight
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias
    if layer_scale is not None:
        weight, bias = weight * layer_scale[:, None], bias * layer_scale
    return {f"{name}.weight": weight, f"{name}.bias": bias}
