"""Convert a timm ViT's weights to our network's layout, and check that both compute the same embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.manifest import SSF_ROWS, Backbone, Network, Preprocessing
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.network.baselines import EXPAND
from edge_cil_runtime.network.vit import ACTIVATIONS, ViT
from edge_cil_runtime.probes import probe_pictures

TOLERANCE = 1e-3  # the largest error allowed, as a fraction of the embedding's length


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    preprocessing: Preprocessing  # as timm gives it
    weights: Arrays
    norms: np.ndarray

    def network(self, settings: TrainSettings) -> Network:
        backbone, preprocessing = self.backbone, self.preprocessing
        if settings.rank > backbone.width:
            raise EdgeCilError(f"rank must be at most the backbone's width, {backbone.width}, not {settings.rank}")
        if (
            settings.tuning == "ssf"
            and len(self.weights["blocks.0.expand.bias"]) > (SSF_ROWS - EXPAND) * backbone.width
        ):
            raise EdgeCilError(f"ssf needs an MLP of at most {SSF_ROWS - EXPAND} times the backbone's width")
        if settings.preprocessing == "papers":
            preprocessing = Preprocessing(size=preprocessing.size, mean=(0, 0, 0), std=(1, 1, 1), crop=0.875)
        blocks = min(settings.blocks or backbone.depth, backbone.depth)
        return Network(
            backbone=backbone, preprocessing=preprocessing, tuning=settings.tuning, rank=settings.rank, blocks=blocks
        )


def load_pretrained(name: str) -> Pretrained:
    """Load a backbone by its timm name, or from a folder in timm's format."""
    source, full_name = _load(name)
    refusal = f"backbone {name} is not a plain class-token ViT"
    if not isinstance(source, _timm().models.VisionTransformer) or source.cls_token is None:
        raise EdgeCilError(f"{refusal}; try {TrainSettings.backbone}")
    try:
        pretrained = _describe(source, full_name, *_convert(source))
        error = _relative_error(source, pretrained)
    except (AssertionError, AttributeError, RuntimeError, StopIteration, TypeError) as cause:
        raise EdgeCilError(f"{refusal}: it is built differently") from cause
    if not error < TOLERANCE:
        raise EdgeCilError(f"{refusal}: our forward pass differs from timm's by {error:.1%}")
    return pretrained


def _load(backbone: str) -> tuple[nn.Module, str]:
    local = Path(backbone).is_dir()
    create_model = _timm().create_model
    try:
        source: Any = create_model(f"local-dir:{backbone}" if local else backbone, pretrained=True, num_classes=0)
    except Exception as error:  # timm passes on whatever the hub client or a file reader raises
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise EdgeCilError(f"cannot load backbone {backbone}: {cause}") from error
    config = source.pretrained_cfg
    return source.eval(), ".".join(filter(None, (config.get("architecture"), config.get("tag"))))


def _convert(source: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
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


def _describe(source: Any, name: str, weights: Arrays, norms: np.ndarray) -> Pretrained:
    block, config, ramp = source.blocks[0], source.pretrained_cfg, torch.linspace(-4, 4, 33)
    activation = next(kind for kind, act in ACTIVATIONS.items() if act(ramp).allclose(block.mlp.act(ramp), atol=1e-6))
    backbone = Backbone.model_validate(
        {
            "name": name,
            "weights": Store.name_of(weights),
            "norms": Store.name_of({"norms": norms}),
            "width": source.embed_dim,
            "depth": len(source.blocks),
            "heads": block.attn.num_heads,
            "eps": block.norm1.eps,
            "activation": activation,
        }
    )
    preprocessing = Preprocessing(size=source.patch_embed.img_size[0], mean=config["mean"], std=config["std"])
    return Pretrained(backbone, preprocessing, weights, norms)


@torch.no_grad()
def _relative_error(source: nn.Module, pretrained: Pretrained) -> float:
    network = Network(
        backbone=pretrained.backbone, preprocessing=pretrained.preprocessing, tuning="adapter", rank=1, blocks=1
    )
    ours, pixels = ViT(network, pretrained.weights), torch.from_numpy(probe_pictures(network.preprocessing.size)[:2])
    expected = source((pixels.permute(0, 3, 1, 2) - ours.mean) * ours.scale)
    return float((ours(pixels, torch.from_numpy(pretrained.norms)) - expected).norm() / expected.norm())


def _timm() -> Any:
    """Only a new backbone needs timm. It needs torchvision, which NVIDIA's torch for Jetson comes without."""
    return require("timm", "train")
