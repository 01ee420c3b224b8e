"""A ViT with a class token. Unlike timm's, it skips unused work in its last block, and needs only torch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.base import FrozenBackbone, bottleneck

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Block(nn.Module):
    """A transformer block with an optional adapter. With `class_token_only`, it computes no other token's output."""

    def __init__(self, network: Network, hidden: int, class_token_only: bool) -> None:
        super().__init__()
        backbone = network.backbone
        self.width, self.heads, self.eps, self.rank = backbone.width, backbone.heads, backbone.eps, network.rank
        self.activation = ACTIVATIONS[backbone.activation]
        self.class_token_only = class_token_only
        self.query, self.key, self.value, self.project = (nn.Linear(self.width, self.width) for _ in range(4))
        self.expand, self.reduce = nn.Linear(self.width, hidden), nn.Linear(hidden, self.width)

    def forward(self, tokens: Tensor, norms: Sequence[Tensor], adapter: Tensor | None) -> Tensor:
        """`tokens` is [batch, tokens, width]. `norms` is the scale and the bias of each of the two LayerNorms."""
        normed = self.normalise(tokens, *norms[:2])
        attended = self.attend(self.query(self.outputs_of(normed)), self.key(normed), self.value(normed))
        tokens = self.outputs_of(tokens) + self.project(attended)
        output = tokens + self.mlp(self.normalise(tokens, *norms[2:]))
        # The adapter runs beside the MLP, on the residual stream before its LayerNorm.
        return output if adapter is None else output + bottleneck(tokens, adapter, self.rank, self.training)

    def outputs_of(self, tokens: Tensor) -> Tensor:
        """Select the tokens that this block computes an output for."""
        return tokens[:, :1] if self.class_token_only else tokens

    def normalise(self, tokens: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(tokens, (self.width,), scale, bias, self.eps)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        head_shape = (self.heads, self.width // self.heads)
        query, key, value = (x.reshape(-1, x.shape[1], *head_shape).transpose(1, 2) for x in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return attended.transpose(1, 2).reshape(-1, query.shape[2], self.width)

    def mlp(self, normed: Tensor) -> Tensor:
        return self.reduce(self.activation(self.expand(normed)))


class ViT(FrozenBackbone):
    """The ViT with bottleneck adapters. `create_backbone` chooses between it and the other tuning methods."""

    block_type = Block
    prefix: Tensor  # [1, class and register tokens, width], with their position embeddings added
    positions: Tensor  # [1, patches, width]

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(network)
        backbone = network.backbone
        state = {name: torch.tensor(array) for name, array in weights.items()}
        patch, hidden = state["patch.weight"].shape[-1], len(state["blocks.0.expand.bias"])
        with torch.device("meta"):
            self.patch = nn.Conv2d(3, backbone.width, patch, patch)
            # CLIP has a LayerNorm before the first block. It is not part of `norms`, and never adapts.
            self.stem = nn.LayerNorm(backbone.width, backbone.eps) if "stem.weight" in state else nn.Identity()
            self.blocks = nn.ModuleList(
                self.block_type(network, hidden, class_token_only=depth == backbone.depth > network.patch_depths[-1])
                for depth in range(1, backbone.depth + 1)
            )
        self.register_buffer("prefix", state["prefix"])
        self.register_buffer("positions", state["positions"])
        self.load_state_dict(state, assign=True)
        self.requires_grad_(False).eval()

    def embed_patches(self, images: Tensor, norms: Sequence[Tensor], first_adapter: Tensor | None) -> Tensor:
        patches = self.project_patches(images, first_adapter) + self.positions
        return self.stem(torch.cat([self.prefix.expand(images.shape[0], -1, -1), patches], dim=1))

    def project_patches(self, images: Tensor, first_adapter: Tensor | None) -> Tensor:
        return self.patch(images).flatten(2).transpose(1, 2)

    def run_block(self, index: int, stream: Tensor, norms: Sequence[Tensor], adapter: Tensor | None) -> Tensor:
        return self.blocks[index](stream, norms[4 * index : 4 * index + 4], adapter)

    def patch_features(self, stream: Tensor, norms: Sequence[Tensor]) -> Tensor:
        return self.final_norm(stream[:, self.prefix.shape[1] :], norms)

    def pool(self, stream: Tensor, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        return self.final_norm(stream[:, 0], norms)

    def final_norm(self, tokens: Tensor, norms: Sequence[Tensor]) -> Tensor:
        backbone = self.network.backbone
        return F.layer_norm(tokens, (backbone.width,), norms[-2], norms[-1], backbone.eps)
