"""Backbones that run on timm's own definition: ConvNeXt with adapters and LayerNorm values, and any other as it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from edge_cil_runtime.errors import require
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.base import FrozenBackbone, bottleneck


def layer_norms(model: nn.Module) -> dict[str, nn.LayerNorm]:
    """Return the LayerNorms by name. In a ConvNeXt, this is their order of use."""
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)}


def _create_model(network: Network, weights: Mapping[str, np.ndarray]) -> Any:
    assert network.backbone.timm is not None
    described, timm = network.backbone.timm, require("timm", "train")
    model = timm.create_model(described.architecture, **{**described.arguments, "num_classes": 0})
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
    return model


class AnyTimmModel(FrozenBackbone):
    """The whole model counts as one block. It ignores LayerNorm values and adapters."""

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(network)
        self.model = _create_model(network, weights)
        self.requires_grad_(False).eval()

    def embed_patches(self, images: Tensor, norms: Sequence[Tensor], first_adapter: Tensor | None) -> Tensor:
        return images

    def run_block(self, index: int, stream: Tensor, norms: Sequence[Tensor], adapter: Tensor | None) -> Any:
        assert self.network.backbone.timm is not None
        return features_of(self.model, stream, self.network.backbone.timm.patch_level)

    def patch_features(self, stream: Any, norms: Sequence[Tensor]) -> Tensor:
        _, patches = stream
        return F.layer_norm(patches, patches.shape[2:])

    def pool(self, stream: Any, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        last, _ = stream
        return self.model.forward_head(last, pre_logits=True)


def features_of(model: Any, images: Tensor, level: int | None) -> tuple[Tensor, Tensor]:
    """Return a model's last features, and [batch, patches, channels] from this level, or for None from the last."""
    if level is not None:
        last, [middle] = model.forward_intermediates(images, indices=[level])
        return last, middle.flatten(2).transpose(1, 2)
    last = model.forward_features(images)
    if last.ndim == 3:
        return last, last[:, getattr(model, "num_prefix_tokens", 0) :]
    return last, (last if getattr(model, "output_fmt", "") == "NHWC" else last.movedim(1, 3)).flatten(1, 2)


class AdaptedMlp(nn.Module):
    """A ConvNeXt block's MLP, with an adapter beside it.

    Unlike in a ViT, the adapter reads the normalised features: ConvNeXt's residual stream is too large to train on.
    """

    adapter: Tensor | None

    def __init__(self, block: Any, rank: int) -> None:
        super().__init__()
        self.mlp, self.channel_axis, self.rank = block.mlp, 1 if block.use_conv_mlp else 3, rank
        self.register_buffer("adapter", None)

    def forward(self, features: Tensor) -> Tensor:
        if self.adapter is None:
            return self.mlp(features)
        tokens = features.movedim(self.channel_axis, 3)
        change = bottleneck(tokens.flatten(1, 2), self.adapter, self.rank, self.training)
        return self.mlp(features) + change.unflatten(1, tokens.shape[1:3]).movedim(3, self.channel_axis)


class ConvNeXt(FrozenBackbone):
    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(network)
        self.model = model = _create_model(network, weights)
        self._rows = {name: 2 * number for number, name in enumerate(layer_norms(model))}
        self._blocks = [(stage, block) for stage, one in enumerate(model.stages) for block in range(len(one.blocks))]
        for stage, block in self._blocks:
            module = model.stages[stage].blocks[block]
            module.mlp = AdaptedMlp(module, network.rank)
        self.requires_grad_(False).eval()

    def embed_patches(self, images: Tensor, norms: Sequence[Tensor], first_adapter: Tensor | None) -> Tensor:
        return self._call("stem", images, norms)

    def run_block(self, index: int, stream: Tensor, norms: Sequence[Tensor], adapter: Tensor | None) -> Tensor:
        stage, block = self._blocks[index]
        if block == 0:
            stream = self._call(f"stages.{stage}.downsample", stream, norms)
        return self._call(f"stages.{stage}.blocks.{block}", stream, norms, adapter)

    def patch_features(self, stream: Tensor, norms: Sequence[Tensor]) -> Tensor:
        """The last stage's first LayerNorm has learned to scale down the few huge channels of its input."""
        return self._call(f"stages.{len(self.model.stages) - 1}.downsample.0", stream, norms).flatten(2).transpose(1, 2)

    def pool(self, stream: Tensor, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        features = self._call("norm_pre", stream, norms)
        if spread := self.network.pooling_spread:
            features = features * _centre_weights(features.shape[-1], spread, features.device)
        return self._call("head", features, norms)

    def _call(self, name: str, stream: Tensor, norms: Sequence[Tensor], adapter: Tensor | None = None) -> Tensor:
        """Run one of timm's modules, with these values in the place of its own."""
        module, values = self.model.get_submodule(name), {} if adapter is None else {"mlp.adapter": adapter}
        for inner, norm in layer_norms(module).items():
            row = self._rows[f"{name}.{inner}".rstrip(".")]
            for part, given in zip(("weight", "bias"), norms[row : row + 2], strict=True):
                values[f"{inner}.{part}".lstrip(".")] = given[: norm.normalized_shape[0]]
        return functional_call(module, values, stream, tie_weights=False)


def _centre_weights(side: int, spread: float, device: torch.device) -> Tensor:
    """Return [side, side] Gaussian weights with a mean of 1."""
    offsets = (torch.arange(side, device=device) + 0.5) / side - 0.5
    weights = torch.exp(-((offsets / spread) ** 2) / 2)
    return torch.outer(weights, weights) / weights.mean() ** 2
