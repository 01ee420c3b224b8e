"""One task's adapter, trained with DPTA's centre-adapt loss."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil.training.loader import augmented_batches
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.vit import ViT

COSINE_SCALE = 16


def new_adapter(network: Network) -> Tensor:
    """The identity: random down weights, and all else zero."""
    adapter = torch.zeros(network.adapter_shape)
    bound = network.backbone.width**-0.5
    adapter[:, : network.rank].uniform_(-bound, bound)
    return adapter


def train_adapter(
    vit: ViT,
    norms: np.ndarray,
    paths: Sequence[Path],
    labels: Sequence[int],
    settings: TrainSettings,
    seed: int,
    advance: Callable[[int], None],
) -> np.ndarray:
    device, width, classes = vit.mean.device, vit.network.backbone.width, max(labels) + 1
    torch.manual_seed(seed)
    adapter = nn.Parameter(new_adapter(vit.network).to(device))
    head = nn.Linear(width, classes).to(device)
    # The centres are random codes that move slowly, not the class means. They are thrown away with the head.
    centres = nn.Parameter(torch.randn(classes, width).to(device))
    optimizer = _optimizer([adapter, *head.parameters()], settings)
    centre_optimizer = torch.optim.RAdam([centres], settings.centre_lr)
    stored = torch.tensor(norms, device=device)
    vit.train()
    try:
        for epoch in range(settings.epochs):
            optimizer.param_groups[0]["lr"] = settings.lr * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
            for pixels, targets in augmented_batches(paths, labels, vit.network.preprocessing, settings, (seed, epoch)):
                with mixed_precision(device):
                    features = vit(pixels.to(device), stored, adapter[None]).float()
                targets = targets.to(device)
                pull = (features - centres.detach()[targets]).square().sum(1).mean()
                follow = (features.detach() - centres[targets]).square().sum(1).mean()
                logits = (
                    head(features) if settings.head == "linear" else COSINE_SCALE * unit(features) @ unit(head.weight).T
                )
                loss = F.cross_entropy(logits, targets) + settings.centre_weight * pull
                (loss + follow).backward()
                for step in (optimizer, centre_optimizer):
                    step.step()
                    step.zero_grad()
                advance(len(targets))
    finally:
        vit.eval()
    if not adapter.isfinite().all():
        raise EdgeCilError(f"training diverged; try a learning rate below {settings.lr}")
    return adapter.detach().cpu().numpy()


@torch.inference_mode()
def embed_batches(
    vit: ViT, norms: np.ndarray, batches: Iterable[np.ndarray], adapter: np.ndarray | None
) -> Iterator[np.ndarray]:
    device = vit.mean.device
    stored, tuned = (
        torch.tensor(norms, device=device),
        None if adapter is None else torch.tensor(adapter[None], device=device),
    )
    for pixels in batches:
        with mixed_precision(device):
            embeddings = vit(torch.from_numpy(pixels).to(device), stored, tuned)
        yield embeddings.float().cpu().numpy()


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """bf16 has fp32's range, so it needs no loss scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=_bf16_is_faster(device.type))


@cache
def _bf16_is_faster(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def seconds(dtype: torch.dtype) -> float:
        matrix, times = torch.ones(384, 384, dtype=dtype), []
        for _ in range(5):
            started = time.perf_counter()
            F.linear(matrix, matrix)
            times.append(time.perf_counter() - started)
        return min(times)

    return 1.4 * seconds(torch.bfloat16) < seconds(torch.float32)


def _optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, momentum=0.9, weight_decay=settings.weight_decay)
    return torch.optim.RAdam(parameters, settings.lr, weight_decay=settings.weight_decay, decoupled_weight_decay=True)
