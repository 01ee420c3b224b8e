"""A frozen ViT whose LayerNorm values and adapter are arguments, so that both can change between calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil_runtime.model.manifest import Network

ADAPTER_SCALE = 0.1
ADAPTER_DROPOUT = 0.1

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
        return output if adapter is None else output + self.adapt(tokens, adapter)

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

    def adapt(self, tokens: Tensor, adapter: Tensor) -> Tensor:
        """AdaptFormer's bottleneck. It runs beside the MLP, on the residual stream before its LayerNorm."""
        down, up, up_bias, down_bias = adapter.split([self.rank, self.rank, 1, 1], dim=1)
        hidden = F.relu(tokens @ down.transpose(1, 2) + down_bias[..., : self.rank])
        return F.dropout(hidden, ADAPTER_DROPOUT, self.training) @ (ADAPTER_SCALE * up) + ADAPTER_SCALE * up_bias


class ViT(nn.Module):
    """The ViT with bottleneck adapters. `create_vit` chooses between it and the other tuning methods."""

    block_type = Block
    prefix: Tensor  # [1, class and register tokens, width], with their position embeddings added
    positions: Tensor  # [1, patches, width]
    mean: Tensor
    scale: Tensor

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.network = network
        backbone, preprocessing = network.backbone, network.preprocessing
        self.patches_depth = max(1, 2 * backbone.depth // 3)  # the "patches" output follows this many blocks
        state = {name: torch.tensor(array) for name, array in weights.items()}
        patch, hidden = state["patch.weight"].shape[-1], len(state["blocks.0.expand.bias"])
        with torch.device("meta"):
            self.patch = nn.Conv2d(3, backbone.width, patch, patch)
            # CLIP has a LayerNorm before the first block. It is not part of `norms`, and never adapts.
            self.stem = nn.LayerNorm(backbone.width, backbone.eps) if "stem.weight" in state else nn.Identity()
            self.blocks = nn.ModuleList(
                self.block_type(network, hidden, class_token_only=depth == backbone.depth > self.patches_depth)
                for depth in range(1, backbone.depth + 1)
            )
        self.register_buffer("prefix", state["prefix"])
        self.register_buffer("positions", state["positions"])
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(3, 1, 1)), persistent=False)
        self.load_state_dict(state, assign=True)
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor, norms: Tensor, adapter: Tensor | None = None) -> Tensor:
        """Return the pictures' embeddings, as [batch, width]. The arguments are those of `encode`."""
        return self.encode(pixels, norms, adapter)["embedding"]

    def encode(
        self,
        pixels: Tensor,
        norms: Tensor | Sequence[Tensor],
        adapter: Tensor | None = None,
        outputs: Collection[str] = ("embedding",),
    ) -> dict[str, Tensor]:
        """Compute the named outputs, and nothing else.

        Args:
            pixels: [batch, size, size, 3], RGB from 0 to 255.
            norms: [4 x depth + 2, width], each LayerNorm's scale and then its bias, in the order of use.
            adapter: [batch or 1, *network.adapter_shape].
            outputs: "embedding" is the class token, [batch, width]. "patches" is the patch tokens two thirds of the
                way through the network, [batch, patches, width]. Both pass through the final LayerNorm.
        """
        backbone, rows = self.network.backbone, tuple(norms)
        tuned: tuple[Tensor, ...] = () if adapter is None else adapter.unbind(1)
        adapters = (None,) * (backbone.depth - len(tuned)) + tuned
        images = (pixels.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) * self.scale
        patches = self.embed_patches(images, adapters[0]) + self.positions
        tokens = self.stem(torch.cat([self.prefix.expand(pixels.shape[0], -1, -1), patches], dim=1))
        results = {}
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, rows[4 * index : 4 * index + 4], adapters[index])
            if index + 1 == self.patches_depth and "patches" in outputs:
                results["patches"] = self.final_norm(tokens[:, self.prefix.shape[1] :], rows)
                if "embedding" not in outputs:
                    return results
        return {"embedding": self.pool(tokens, rows, adapters[-1]), **results}

    def embed_patches(self, images: Tensor, first_adapter: Tensor | None) -> Tensor:
        return self.patch(images).flatten(2).transpose(1, 2)

    def pool(self, tokens: Tensor, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        return self.final_norm(tokens[:, 0], norms)

    def final_norm(self, tokens: Tensor, norms: Sequence[Tensor]) -> Tensor:
        backbone = self.network.backbone
        return F.layer_norm(tokens, (backbone.width,), norms[-2], norms[-1], backbone.eps)
