"""A frozen backbone whose LayerNorm values and adapter are arguments, so that both can change between calls."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil_runtime.model.manifest import Network

ADAPTER_SCALE = 0.1
ADAPTER_DROPOUT = 0.1

Norms = Tensor | Sequence[Tensor]  # each LayerNorm's scale and then its bias, in the order of use


class Midway(NamedTuple):
    """A pass that has stopped before a block."""

    blocks_done: int
    stream: Tensor  # the residual stream
    patches: tuple[Tensor, ...]  # [batch, patches, channels] from each of the patch blocks so far


def bottleneck(tokens: Tensor, adapter: Tensor, rank: int, training: bool) -> Tensor:
    """AdaptFormer's branch, for [batch, tokens, channels]. `adapter` is [batch or 1, 2 x rank + 2, width]."""
    down, up, up_bias, down_bias = adapter.split([rank, rank, 1, 1], dim=1)
    if (channels := tokens.shape[2]) < adapter.shape[2]:
        down, up, up_bias = down[..., :channels], up[..., :channels], up_bias[..., :channels]
    hidden = F.relu(tokens @ down.transpose(1, 2) + down_bias[..., :rank])
    return F.dropout(hidden, ADAPTER_DROPOUT, training) @ (ADAPTER_SCALE * up) + ADAPTER_SCALE * up_bias


class FrozenBackbone(nn.Module):
    """The order of a pass, which is the same for every architecture. A subclass supplies its four parts."""

    mean: Tensor
    scale: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, preprocessing = network, network.preprocessing
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(3, 1, 1)), persistent=False)

    def forward(self, pixels: Tensor, norms: Norms, adapter: Tensor | None = None) -> Tensor:
        """Return the pictures' embeddings. The arguments are those of `encode`."""
        return self.encode(pixels, norms, adapter)["embedding"]

    def encode(
        self, pixels: Tensor, norms: Norms, adapter: Tensor | None = None, outputs: Collection[str] = ("embedding",)
    ) -> dict[str, Tensor]:
        """Compute the named outputs, and nothing else.

        Args:
            pixels: [batch, size, size, 3], RGB from 0 to 255.
            norms: As `network.norms_shape`. A row may be longer than its LayerNorm needs.
            adapter: [batch or 1, *network.adapter_shape].
            outputs: "embedding" is [batch, network.embedding_width]. "patches" is the normalised features of the
                patch blocks side by side, as [batch, patches, network.patch_width].
        """
        network = self.network
        blocks = network.backbone.depth if "embedding" in outputs else network.patch_depths[-1]
        midway = self.run_until(blocks, pixels, norms, adapter)
        results = {"patches": torch.cat(midway.patches, dim=2)} if "patches" in outputs else {}
        return {"embedding": self.finish(midway, norms, adapter), **results} if "embedding" in outputs else results

    def run_until(self, blocks: int, pixels: Tensor, norms: Norms, adapter: Tensor | None = None) -> Midway:
        """Run the first blocks. Training keeps the result, to run only the adapted blocks again."""
        images = (pixels.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) * self.scale
        start = Midway(0, self.embed_patches(images, tuple(norms), self._by_block(adapter)[0]), ())
        return self.advance(start, blocks, norms, adapter)

    def advance(self, midway: Midway, blocks: int, norms: Norms, adapter: Tensor | None = None) -> Midway:
        """Go on with a pass, until this many blocks are done."""
        (done, stream, patches), rows, adapters = midway, tuple(norms), self._by_block(adapter)
        for index in range(done, blocks):
            stream = self.run_block(index, stream, rows, adapters[index])
            if index + 1 in self.network.patch_depths:
                patches = (*patches, self.patch_features(stream, rows))
        return Midway(blocks, stream, patches)

    def finish(self, midway: Midway, norms: Norms, adapter: Tensor | None = None) -> Tensor:
        """Run the rest of a pass, and return the embeddings."""
        network = self.network
        _, stream, patches = self.advance(midway, network.backbone.depth, norms, adapter)
        pooled = self.pool(stream, tuple(norms), self._by_block(adapter)[-1])
        if not network.mean_patch:
            return pooled
        # Each part is normalised, so that the ratio of their lengths is `mean_patch` for any backbone and picture.
        parts = [F.layer_norm(part, part.shape[1:]) for part in (pooled, torch.cat(patches, dim=2).mean(1))]
        weight = network.mean_patch * (network.backbone.width / network.patch_width) ** 0.5
        return torch.cat([parts[0], weight * parts[1]], dim=1)

    def _by_block(self, adapter: Tensor | None) -> tuple[Tensor | None, ...]:
        tuned = adapter.unbind(1) if adapter is not None and self.network.blocks else ()
        return (None,) * (self.network.backbone.depth - len(tuned)) + tuned

    def embed_patches(self, images: Tensor, norms: Sequence[Tensor], first_adapter: Tensor | None) -> Tensor:
        """Turn [batch, 3, size, size] into the residual stream."""
        raise NotImplementedError

    def run_block(self, index: int, stream: Tensor, norms: Sequence[Tensor], adapter: Tensor | None) -> Tensor:
        raise NotImplementedError

    def patch_features(self, stream: Tensor, norms: Sequence[Tensor]) -> Tensor:
        """Return [batch, patches, channels] from the stream after a patch block."""
        raise NotImplementedError

    def pool(self, stream: Tensor, norms: Sequence[Tensor], last_adapter: Tensor | None) -> Tensor:
        """Return [batch, width] from the stream after the last block."""
        raise NotImplementedError
