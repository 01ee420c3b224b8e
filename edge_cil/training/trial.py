"""Find out cheaply whether an adapter would help a task: train only its last blocks, on activations that are kept."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edge_cil.training import ranks
from edge_cil.training.adapter import mixed_precision, optimise
from edge_cil.training.judging import NEGLIGIBLE_LOSS, cross_validated_loss, held_out_loss, hold_out, loss_ratio
from edge_cil.training.loader import Step, shuffled_batches
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.classify.fitting import class_means
from edge_cil_runtime.network.base import FrozenBackbone, Midway

TRIAL_EPOCHS = 2
LEAST_GAIN = 0.03  # in held-out log-loss; it is about one point of accuracy
# Above this cross-validated loss, which is about 4% of errors, an adapter is trained without a trial. Photos that are
# unlike the backbone's own need its early blocks adapted, which the trial would miss.
LARGE_LOSS = 0.17
BATCH = 16


class Trial(NamedTuple):
    first: np.ndarray  # the photos' first-pass embeddings, which come at no extra cost
    is_promising: bool


def try_adapter(
    backbone: FrozenBackbone,
    norms: np.ndarray,
    batches: Iterable[np.ndarray],
    labels: np.ndarray,
    seed: int,
    advance: Callable[[int], None],
) -> Trial:
    """`batches` are the network inputs of the photos, in the order of their labels. It runs on this rank alone."""
    network, device = backbone.network, backbone.mean.device
    stored, depth = torch.tensor(norms, device=device), network.backbone.depth
    frozen, kept = max(2 * depth // 3, depth - network.blocks), list[list[Tensor]]()
    with torch.no_grad(), mixed_precision(device):
        for pixels in batches:
            midway = backbone.run_until(frozen, torch.from_numpy(pixels).to(device), stored)
            kept += map(list, zip(midway.stream, *midway.patches, strict=True))
            advance(len(pixels))

    def embed(rows: Tensor, adapter: Tensor | None) -> Tensor:
        stream, *patches = map(torch.stack, zip(*(kept[row] for row in rows.tolist()), strict=True))
        return backbone.finish(Midway(frozen, stream, tuple(patches)), stored, adapter)

    def embed_all(adapter: Tensor | None) -> np.ndarray:
        with torch.no_grad(), mixed_precision(device):
            return (
                torch.cat([embed(rows, adapter) for rows in torch.arange(len(kept)).split(BATCH)]).float().cpu().numpy()
            )

    first = embed_all(None)
    if cross_validated_loss(first, labels) >= LARGE_LOSS:
        return Trial(first, True)
    held = hold_out(first, labels)
    loss = held_out_loss([first], labels, held)
    if loss <= NEGLIGIBLE_LOSS + LEAST_GAIN:
        return Trial(first, False)
    rows, settings = np.flatnonzero(~held), TrainSettings(epochs=TRIAL_EPOCHS)
    steps = [
        Step(epoch, len(batch), torch.from_numpy(rows[batch]), torch.from_numpy(labels[rows[batch]]))
        for epoch, batch in shuffled_batches(len(rows), settings, seed)
    ]
    means = class_means(first[rows], labels[rows], labels[-1] + 1)
    with ranks.alone():
        adapter = optimise(backbone, embed, steps, labels[rows].tolist(), means, settings, seed, lambda _: None)
    adapted = embed_all(torch.tensor(adapter[None], device=device))
    return Trial(first, loss * (1 - loss_ratio(first, adapted, labels, held)) > LEAST_GAIN)
