"""VPT and SSF: two tuning methods that the benchmark compares with adapters. They run on torch only."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_cil_runtime.model.manifest import SSF_ROWS
from edge_cil_runtime.network.vit import Block, ViT

MASKED = -1e4  # added to an attention logit to hide a token; it fits in FP16
# The rows of a block's SSF array. Only the first block's PATCH is used, and only the last block's FINAL.
# The MLP's hidden layer is wider than a row, so it takes every row from EXPAND on.
PATCH, NORM1, QUERY, KEY, VALUE, PROJECT, NORM2, REDUCE, FINAL, EXPAND = range(10)


class VptBlock(Block):
    """Deep VPT (Jia et al., 2022). It drops the prompts after each block, so they serve only as keys and values."""

    def forward(self, tokens: Tensor, norms: Sequence[Tensor], prompts: Tensor | None) -> Tensor:
        if prompts is None:
            return super().forward(tokens, norms, None)
        normed, prompts = self.normalise(tokens, *norms[:2]), prompts.expand(len(tokens), -1, -1)
        context = torch.cat([normed, self.normalise(prompts, *norms[:2])], dim=1)
        # An array of zeros must leave the backbone unchanged, so a prompt of zeros is hidden.
        mask = F.pad(MASKED * (prompts.abs().sum(2) == 0).to(normed.dtype), (tokens.shape[1], 0))[:, None, None]
        attended = self.attend(self.query(self.outputs_of(normed)), self.key(context), self.value(context), mask)
        tokens = self.outputs_of(tokens) + self.project(attended)
        return tokens + self.mlp(self.normalise(tokens, *norms[2:]))


class VptViT(ViT):
    block_type = VptBlock


def modulate(tokens: Tensor, ssf: Tensor | None, row: int) -> Tensor:
    """Scale and shift each channel of [batch, tokens, channels]. The scale is stored as its difference from 1."""
    if ssf is None:
        return tokens
    scale, shift = (half[:, row:].flatten(1)[:, None, : tokens.shape[2]] for half in ssf.split(SSF_ROWS, dim=1))
    return tokens * (1 + scale) + shift


class SsfBlock(Block):
    """SSF (Lian et al., 2022) scales and shifts the output of every layer."""

    def forward(self, tokens: Tensor, norms: Sequence[Tensor], ssf: Tensor | None) -> Tensor:
        normed = modulate(self.normalise(tokens, *norms[:2]), ssf, NORM1)
        query = modulate(self.query(self.outputs_of(normed)), ssf, QUERY)
        key, value = modulate(self.key(normed), ssf, KEY), modulate(self.value(normed), ssf, VALUE)
        tokens = self.outputs_of(tokens) + modulate(self.project(self.attend(query, key, value)), ssf, PROJECT)
        normed = modulate(self.normalise(tokens, *norms[2:]), ssf, NORM2)
        hidden = self.activation(modulate(self.expand(normed), ssf, EXPAND))
        return tokens + modulate(self.reduce(hidden), ssf, REDUCE)


class SsfViT(ViT):
    block_type = SsfBlock

    def project_patches(self, images: Tensor, first_adapter: Tensor | None) -> Tensor:
        return modulate(super().project_patches(images, None), first_adapter, PATCH)

    def pool(self, stream: Tensor, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        return modulate(super().pool(stream, norms, None)[:, None], last_adapter, FINAL)[:, 0]
