"""A frozen ViT whose LayerNorm values and adapter are arguments, so that both can change between calls."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil_runtime.model.manifest import SSF_ROWS, Network
from edge_cil_runtime.model.store import Store

ADAPTER_SCALE = 0.1
ADAPTER_DROPOUT = 0.1
UNSEEN = -1e4  # added to an attention logit; fp16 holds it
# SSF's rows in a block. Only the first block's PATCH is used, and only the last one's FINAL.
PATCH, NORM1, QUERY, KEY, VALUE, PROJECT, NORM2, REDUCE, FINAL, EXPAND = range(10)  # EXPAND has all the rest

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def modulate(tokens: Tensor, ssf: Tensor | None, row: int) -> Tensor:
    """SSF: a scale, stored as its difference from 1, and a shift for each channel of [batch, tokens, channels]."""
    if ssf is None:
        return tokens
    scale, shift = (half[:, row:].flatten(1)[:, None, : int(tokens.shape[2])] for half in ssf.split(SSF_ROWS, dim=1))
    return tokens * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, network: Network, hidden: int, class_token_only: bool) -> None:
        super().__init__()
        backbone = network.backbone
        self.width, self.heads, self.eps, self.rank = backbone.width, backbone.heads, backbone.eps, network.rank
        self.activation = ACTIVATIONS[backbone.activation]
        self.class_token_only, self.tuning = class_token_only, network.tuning
        self.query, self.key, self.value, self.project = (nn.Linear(self.width, self.width) for _ in range(4))
        self.expand, self.reduce = nn.Linear(self.width, hidden), nn.Linear(hidden, self.width)

    def forward(self, tokens: Tensor, norms: tuple[Tensor, ...], adapter: Tensor | None) -> Tensor:
        bottleneck, prompts, ssf = (adapter if self.tuning == form else None for form in ("adapter", "vpt", "ssf"))
        normed = modulate(F.layer_norm(tokens, (self.width,), norms[0], norms[1], self.eps), ssf, NORM1)
        asking, mask = normed, None
        if self.class_token_only:
            tokens, asking = tokens[:, :1], normed[:, :1]
        if prompts is not None:
            normed, mask = self.prompt(normed, norms, prompts)
        query = modulate(self.query(asking), ssf, QUERY)
        key, value = modulate(self.key(normed), ssf, KEY), modulate(self.value(normed), ssf, VALUE)
        tokens = tokens + modulate(self.project(self.attend(query, key, value, mask=mask)), ssf, PROJECT)
        normed = modulate(F.layer_norm(tokens, (self.width,), norms[2], norms[3], self.eps), ssf, NORM2)
        output = tokens + modulate(
            self.reduce(self.activation(modulate(self.expand(normed), ssf, EXPAND))), ssf, REDUCE
        )
        return output if bottleneck is None else output + self.adapt(tokens, bottleneck)

    def prompt(self, normed: Tensor, norms: tuple[Tensor, ...], prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Deep VPT drops its tokens after each block, so they are only keys and values. One of zeros is hidden."""
        prompts = prompts.expand(normed.shape[0], -1, -1)
        hidden = UNSEEN * (prompts.abs().sum(2) == 0).to(normed.dtype)
        mask = F.pad(hidden, (int(normed.shape[1]), 0))[:, None, None]
        return torch.cat([normed, F.layer_norm(prompts, (self.width,), norms[0], norms[1], self.eps)], dim=1), mask

    def attend(self, *query_key_value: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (
            x.reshape(-1, int(x.shape[1]), self.heads, self.width // self.heads).transpose(1, 2)
            for x in query_key_value
        )
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        return attended.transpose(1, 2).reshape(-1, int(query.shape[2]), self.width)

    def adapt(self, tokens: Tensor, adapter: Tensor) -> Tensor:
        """AdaptFormer's bottleneck: beside the MLP, on the residual stream before its LayerNorm."""
        down, up, up_bias, down_bias = adapter.split([self.rank, self.rank, 1, 1], dim=1)
        hidden = F.relu(tokens @ down.transpose(1, 2) + down_bias[..., : self.rank])
        return F.dropout(hidden, ADAPTER_DROPOUT, self.training) @ (ADAPTER_SCALE * up) + ADAPTER_SCALE * up_bias


class ViT(nn.Module):
    prefix: Tensor  # [1, class and register tokens, width], their positions added
    positions: Tensor  # [1, patches, width]
    mean: Tensor
    scale: Tensor

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.network = network
        backbone, preprocessing = network.backbone, network.preprocessing
        state = {name: torch.tensor(array) for name, array in weights.items()}
        patch, hidden = state["patch.weight"].shape[-1], len(state["blocks.0.expand.bias"])
        with torch.device("meta"):
            self.patch = nn.Conv2d(3, backbone.width, patch, patch)
            # CLIP's LayerNorm before the first block. It is no part of `norms`, and never adapts.
            self.stem = nn.LayerNorm(backbone.width, backbone.eps) if "stem.weight" in state else nn.Identity()
            self.blocks = nn.ModuleList(
                Block(network, hidden, class_token_only=index == backbone.depth - 1) for index in range(backbone.depth)
            )
        self.register_buffer("prefix", state["prefix"])
        self.register_buffer("positions", state["positions"])
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(3, 1, 1)), persistent=False)
        self.load_state_dict(state, assign=True)
        self.requires_grad_(False).eval()

    @classmethod
    def load(cls, store: Store, network: Network) -> "ViT":
        return cls(network, store.get(network.backbone.weights)).to(best_device())

    def forward(self, pixels: Tensor, norms: Tensor, adapter: Tensor | None = None) -> Tensor:
        """Embed pictures as [batch, width].

        pixels: [batch, size, size, 3], RGB from 0 to 255.
        norms: [4 x depth + 2, width], each LayerNorm's scale and then its bias, in the order of use.
        adapter: [batch or 1, *network.adapter_shape].
        """
        backbone = self.network.backbone
        images = (pixels.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) * self.scale
        rows = norms.unbind()
        tuned: tuple[Tensor, ...] = () if adapter is None else adapter.unbind(1)
        adapters = (None,) * (backbone.depth - len(tuned)) + tuned
        first, last = (adapters[0], adapters[-1]) if self.network.tuning == "ssf" else (None, None)
        patches = modulate(self.patch(images).flatten(2).transpose(1, 2), first, PATCH) + self.positions
        tokens = self.stem(torch.cat([self.prefix.expand(pixels.shape[0], -1, -1), patches], dim=1))
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, rows[4 * index : 4 * index + 4], adapters[index])
        embedding = F.layer_norm(tokens[:, 0], (backbone.width,), rows[-2], rows[-1], backbone.eps)
        return embedding if last is None else modulate(embedding[:, None], last, FINAL)[:, 0]
